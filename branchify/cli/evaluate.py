"""`branchify evaluate`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from branchify.cli.model_files import own_layers, refuse_checkpoints
from branchify.cli.parsing import DATA_HELP, LABEL_COLUMN_HELP, RUN_HELP, TASK_HELP
from branchify.cli.scores import print_summary
from branchify.core.task import TaskKind
from branchify.errors import BranchifyError
from branchify.workflows.evaluate import exports
from branchify.workflows.evaluate.evaluate import evaluate as run_evaluation
from branchify.workflows.train.run_folder import RunFolder


def evaluate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help=RUN_HELP)],
    data: Annotated[str, typer.Option(metavar="DIR", help=DATA_HELP)],
    split: Annotated[
        str | None, typer.Option(help="train, val or test.", show_default="test, else val")
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="Compare with this model, on the same images.")
    ] = None,
    novel: Annotated[Path | None, typer.Option(metavar="DIR", help="Images of no known class.")] = None,
    risk: Annotated[
        float | None,
        typer.Option(
            help="Give the share accepted at this error rate.", show_default="as calibrated, or 0.05"
        ),
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page with plots and mistakes.")] = None,
    task: Annotated[TaskKind | None, typer.Option(help=TASK_HELP, metavar="TASK")] = None,
    label_column: Annotated[list[str] | None, typer.Option(help=LABEL_COLUMN_HELP)] = None,
    batch_size: Annotated[int, typer.Option(help="Images at a time.")] = 64,
    model: Annotated[str | None, typer.Option(help="package.module:factory, for layers of your own.")] = None,
    predictions: Annotated[Path | None, typer.Option(help="Write each image's prediction as CSV.")] = None,
    reliability: Annotated[Path | None, typer.Option(help="Draw the reliability diagram.")] = None,
    diversity: Annotated[
        Path | None, typer.Option(help="Draw the branches' diversity over training.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Score a trained model: overall and by class, what abstaining gains, and its worst mistakes."""
    refuse_checkpoints(run, against)
    _check_output(predictions, (".csv",))
    if predictions and predictions.exists() and Path(data).is_file() and predictions.samefile(data):
        raise BranchifyError(f"{predictions} holds the labels, which would be lost. Choose another name.")
    _check_output(reliability, exports.PLOT_SUFFIXES)
    _check_output(diversity, exports.PLOT_SUFFIXES)
    if diversity:
        folder = RunFolder(run if run.is_dir() else run.parent)
        exports.draw_diversity(folder.read_checkpoint().history, diversity)
    with redirect_stdout(sys.stderr):
        source = own_layers(model)
        evaluation = run_evaluation(
            run,
            data,
            split=split,  # type: ignore[arg-type]
            batch_size=batch_size,
            model=source,
            against=against,
            novel=novel,
            risk=risk,
            report=report,
            task=task,
            label_columns=label_column,
        )
    if as_json:
        print(json.dumps(evaluation.to_dict(), indent=2))
    else:
        print_summary(evaluation)
    if predictions:
        exports.write_predictions(evaluation, predictions)
    if reliability:
        exports.draw_reliability(evaluation, reliability)
    for file in filter(None, (report, predictions, reliability, diversity)):
        print(f"Wrote {file}", file=sys.stderr)


def _check_output(path: Path | None, suffixes: tuple[str, ...]) -> None:
    if path is None:
        return
    if path.suffix.lower() not in suffixes or not path.parent.is_dir():
        raise BranchifyError(f"{path} must end in {' or '.join(suffixes)}, in a folder that exists.")
    run = RunFolder(path.parent)
    if path == run.metrics_file and run.settings_file.exists():
        raise BranchifyError(f"{path} is the run's own record. Choose another name.")
