"""`branchify predict`."""

import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from branchify._utils.text import counted, visible
from branchify.cli import flags
from branchify.cli.output import CHECK_FAILED, print_json

if TYPE_CHECKING:
    from branchify.workflows.predict.job import PredictionJob
    from branchify.workflows.predict.results import Summary


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help=flags.RUN_HELP)],
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Folders, images, or CSV files of file names.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="A .csv or .jsonl file, or a folder.", show_default="CSV on standard output"),
    ] = None,
    overwrite: flags.Overwrite = False,
    top_k: Annotated[int, typer.Option(help="How many of the likeliest classes or tags to list.")] = 3,
    batch_size: Annotated[
        int | None, typer.Option(help="Images at a time.", show_default="32, or 4 for masks")
    ] = None,
    model: flags.OwnLayers = None,
    as_json: flags.Json = False,
    task: flags.Task = None,
    input_size: flags.InputSize = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    crop_pct: flags.CropPct = None,
    crop_mode: flags.CropMode = None,
    interpolation: flags.Interpolation = None,
) -> None:
    """Label new images. The exit status is 1 if some could not be read."""
    from branchify.workflows.predict.job import PredictionJob
    from branchify.workflows.predict.predict import write_predictions
    from branchify.workflows.preprocessing import StatedPreprocessing
    from branchify.zoo.by_name import own_layers

    stated = StatedPreprocessing(
        **flags.preprocessing(input_size, mean, std, crop_pct, crop_mode, interpolation)
    )
    with redirect_stdout(sys.stderr):
        job = PredictionJob(run, paths, top_k, batch_size, own_layers(model), task, stated)  # type: ignore[arg-type]
    if out is None:
        _print_predictions(job, as_json)
    else:
        write_predictions(job, out, overwrite)
        if as_json:
            print_json(vars(job.summary))
    print(visible(_in_words(job.summary)), file=sys.stderr)
    if job.summary.errors:
        raise typer.Exit(CHECK_FAILED)


def _print_predictions(job: "PredictionJob", as_json: bool) -> None:
    from branchify.report.rows import json_line, write_csv

    rows = job.rows(None, show_progress=not sys.stdout.isatty())
    if as_json:
        print('{"predictions": [', end="")
        for index, row in enumerate(rows):
            print("," * bool(index), json_line(row), sep="\n", end="")
        print("\n],", json.dumps(vars(job.summary)).removeprefix("{"))
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a file name need not be valid text
        write_csv(sys.stdout, rows, job.example_row)


def _in_words(summary: "Summary") -> str:
    parts = [counted(summary.images, "image")]
    if summary.accepted is not None:
        parts.append(f"{summary.accepted:,} accepted")
    if summary.unknown:
        parts.append(f"{summary.unknown:,} unknown")
    if summary.errors:
        parts.append(f"{summary.errors:,} without a prediction (see the error column)")
    return ", ".join(parts) + (f"; wrote {summary.file}" if summary.file else "")
