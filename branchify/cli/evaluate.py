"""`branchify evaluate`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from branchify.cli import flags
from branchify.cli.output import print_json, print_text


def evaluate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help=flags.RUN_HELP)],
    data: flags.Data,
    split: Annotated[
        str | None, typer.Option(help="train, val, test or all.", show_default="test, else val, else all")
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
    predictions: Annotated[Path | None, typer.Option(help="Write each image's prediction as CSV.")] = None,
    reliability: Annotated[Path | None, typer.Option(help="Draw the reliability diagram.")] = None,
    diversity: Annotated[
        Path | None, typer.Option(help="Draw the branches' diversity over training.")
    ] = None,
    overwrite: flags.Overwrite = False,
    batch_size: flags.BatchSize = 64,
    model: flags.OwnLayers = None,
    as_json: flags.Json = False,
    task: flags.Task = None,
    class_order: flags.ClassOrder = None,
    label_columns: flags.LabelColumns = None,
    images: flags.Images = None,
    masks: flags.Masks = None,
    ignore_index: flags.IgnoreIndex = None,
    input_size: flags.InputSize = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    crop_pct: flags.CropPct = None,
    crop_mode: flags.CropMode = None,
    interpolation: flags.Interpolation = None,
) -> None:
    """Score a trained model: overall and by class, what abstaining gains, and its worst mistakes."""
    from branchify.report.summary import summary_of
    from branchify.workflows.evaluate.evaluate import evaluate as run_evaluation
    from branchify.workflows.evaluate.further_files import FurtherFiles
    from branchify.zoo.by_name import own_layers

    files = FurtherFiles(run, data, predictions, reliability, diversity, overwrite)
    with redirect_stdout(sys.stderr):
        evaluation = run_evaluation(
            run,
            data,
            split=split,  # type: ignore[arg-type]
            batch_size=batch_size,
            model=own_layers(model),
            against=against,
            novel=novel,
            risk=risk,
            report=report,
            overwrite=overwrite,
            task=task,  # type: ignore[arg-type]
            class_order=class_order,  # type: ignore[arg-type]
            label_columns=label_columns,
            images=images,
            masks=masks,
            ignore_index=ignore_index,
            **flags.preprocessing(input_size, mean, std, crop_pct, crop_mode, interpolation),
        )
    if as_json:
        print_json(evaluation.to_dict())
    else:
        print_text(summary_of(evaluation))
    files.write(evaluation)
    with redirect_stdout(sys.stderr):
        for file in filter(None, (report, predictions, reliability, diversity)):
            print_text(f"Wrote {file}")
