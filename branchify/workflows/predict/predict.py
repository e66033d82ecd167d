"""`branchify.predict` and `branchify.preprocess`."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import overload

import torch
from torch import Tensor, nn

from branchify._utils.atomic import drafting
from branchify._utils.checks import check_path
from branchify._utils.introspect import unwrap
from branchify.core.task import TaskKind
from branchify.data.sources import Input, Sources, no_images
from branchify.data.streaming import ImageReader
from branchify.errors import BranchifyError
from branchify.files.run_files import RunFiles
from branchify.workflows.image_model import RunOrModel, preprocessing_of
from branchify.workflows.predict.job import PredictionJob
from branchify.workflows.predict.results import Prediction, Summary
from branchify.workflows.predict.row_files import WRITERS

_TABLE_IN_A_FOLDER = "predictions.csv"


@overload
def predict(
    run: RunOrModel,
    *images: Input | Iterable[Input],
    out: None = None,
    top_k: int = ...,
    batch_size: int | None = ...,
    model: nn.Module | None = ...,
    task: TaskKind | None = ...,
) -> Iterator[Prediction]: ...
@overload
def predict(
    run: RunOrModel,
    *images: Input | Iterable[Input],
    out: str | os.PathLike[str],
    top_k: int = ...,
    batch_size: int | None = ...,
    model: nn.Module | None = ...,
    task: TaskKind | None = ...,
) -> Summary: ...
def predict(
    run: RunOrModel,
    *images: Input | Iterable[Input],
    out: str | os.PathLike[str] | None = None,
    top_k: int = 3,
    batch_size: int | None = None,
    model: nn.Module | None = None,
    task: TaskKind | None = None,
) -> Iterator[Prediction] | Summary:
    """Apply a trained model to images, with the preprocessing that it was trained with.

    An image that cannot be read gives a warning and a result with an `error`, and does not stop the rest.

    Args:
        run: A run's folder, a saved model, an ONNX file, or a module.
        images: Any mix of folders, image files, CSV files of file names, PIL images, and iterables of these.
        out: A .csv or .jsonl file to write, or a folder for predictions.csv and any masks.
        top_k: How many of the likeliest classes or tags to list.
        batch_size: By default 32, or 4 for masks.
        model: As for `load`: the source, if the file holds layers of your own.
        task: What the outputs mean, for a model from your own loop. One from `train` records it.

    Returns:
        An iterator that computes each image's `Prediction` as it is read. With `out`, the results are
        written under a progress bar instead, and this is their `Summary`.
    """
    if out is None:
        return iter(PredictionJob(run, images, top_k, batch_size, model, task))
    table, folder = _destination(check_path(out))
    job = PredictionJob(run, images, top_k, batch_size, model, task)
    if table.resolve() in (listing.resolve() for listing in job.sources.lists):
        raise BranchifyError(f"{table} is also an input, and would be lost. Choose another name.")
    rows = job.rows(folder, show_progress=True)
    with suppress(OSError):  # writing the table gives the message
        table.parent.mkdir(parents=True, exist_ok=True)
    with drafting(table) as draft:
        # A file name need not be valid text.
        file = io.TextIOWrapper(draft, "utf-8", "backslashreplace", newline="")
        WRITERS[table.suffix.lower()](file, rows, job.example_row)
        file.detach()
    return replace(job.summary, file=table)


def _destination(out: Path) -> tuple[Path, Path]:
    """The table, and the folder for masks."""
    if out.is_dir() or not out.suffix:
        return out / _TABLE_IN_A_FOLDER, out
    if out.suffix.lower() not in WRITERS:
        raise BranchifyError(f"{out} must end in .csv or .jsonl, or be a folder.")
    run = RunFiles(out.parent)
    if out == run.metrics_file and run.settings_file.exists():
        raise BranchifyError(f"{out} is the run's own record. Choose another name.")
    return out, out.with_suffix("")


def preprocess(model: nn.Module, *images: Input | Iterable[Input]) -> Tensor:
    """Images as one batch of the model's inputs, (B, C, H, W), exactly as `predict` would give them to it.

    Args:
        model: A module that records its preprocessing, as those from `train` do.
        images: As for `predict`. One that cannot be read is an error here.
    """
    preprocessing = preprocessing_of(unwrap(model), model)
    reader, batch = ImageReader(preprocessing), []
    for image in map(reader.read, Sources(images)):
        if image.pixels is None:
            raise BranchifyError(image.error)
        batch.append(image.pixels)
    if not batch:
        raise no_images()
    return preprocessing.normalise(torch.stack(batch).contiguous())
