"""`branchify predict`."""

import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from branchify.cli.model_files import own_layers, refuse_checkpoints
from branchify.cli.parsing import RUN_HELP, TASK_HELP
from branchify.cli.status import CHECK_FAILED
from branchify.core.task import TaskKind
from branchify.workflows.predict.job import PredictionJob
from branchify.workflows.predict.predict import predict as write_predictions
from branchify.workflows.predict.results import Summary
from branchify.workflows.predict.row_files import as_json, write_csv


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help=RUN_HELP)],
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Folders, images, or CSV files of file names.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="A .csv or .jsonl file, or a folder.", show_default="CSV on standard output"),
    ] = None,
    top_k: Annotated[int, typer.Option(help="How many of the likeliest classes or tags to list.")] = 3,
    batch_size: Annotated[
        int | None, typer.Option(help="Images at a time.", show_default="32, or 4 for masks")
    ] = None,
    model: Annotated[str | None, typer.Option(help="package.module:factory, for layers of your own.")] = None,
    task: Annotated[TaskKind | None, typer.Option(help=TASK_HELP, metavar="TASK")] = None,
    wants_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Label new images. The exit status is 1 if some could not be read."""
    refuse_checkpoints(run)
    with redirect_stdout(sys.stderr):
        source = own_layers(model)
    if out is None:
        summary = _print_predictions(PredictionJob(run, paths, top_k, batch_size, source, task), wants_json)
    else:
        summary = write_predictions(
            run, *paths, out=out, top_k=top_k, batch_size=batch_size, model=source, task=task
        )
        if wants_json:
            print(json.dumps(vars(summary), indent=2, default=str))
    print(_in_words(summary), file=sys.stderr)
    if summary.errors:
        raise typer.Exit(CHECK_FAILED)


def _print_predictions(job: PredictionJob, wants_json: bool) -> Summary:
    rows = job.rows(None, show_progress=not sys.stdout.isatty())
    if wants_json:
        print('{"predictions": [', end="")
        for index, row in enumerate(rows):
            print("," * bool(index), as_json(row), sep="\n", end="")
        print("\n],", json.dumps(vars(job.summary)).removeprefix("{"))
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a file name need not be valid text
        write_csv(sys.stdout, rows, job.example_row)
    return job.summary


def _in_words(summary: Summary) -> str:
    parts = [f"{summary.images:,} image{'s' * (summary.images != 1)}"]
    if summary.accepted is not None:
        parts.append(f"{summary.accepted:,} accepted")
    if summary.errors:
        parts.append(f"{summary.errors:,} without a prediction (see the error column)")
    return ", ".join(parts) + (f"; wrote {summary.file}" if summary.file else "")
