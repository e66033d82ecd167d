"""`branchify.predict` and `branchify.preprocess`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Unpack, overload

import torch
from torch import Tensor, nn

from branchify._utils.checks import check_path
from branchify._utils.introspect import unwrap
from branchify.core.task import TaskKind
from branchify.data.sources import Input, Sources, no_images
from branchify.data.streaming import ImageReader
from branchify.errors import BranchifyError
from branchify.files.results import check_result, drafting_result
from branchify.report.rows import SUFFIXES, write_rows
from branchify.workflows.image_model import RunOrModel, required_preprocessing
from branchify.workflows.predict.job import PredictionJob
from branchify.workflows.predict.mask_files import MaskFiles
from branchify.workflows.predict.results import Prediction, Summary
from branchify.workflows.preprocessing import PreprocessingKeywords, StatedPreprocessing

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
    overwrite: bool = ...,
    **preprocessing: Unpack[PreprocessingKeywords],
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
    overwrite: bool = ...,
    **preprocessing: Unpack[PreprocessingKeywords],
) -> Summary: ...
def predict(
    run: RunOrModel,
    *images: Input | Iterable[Input],
    out: str | os.PathLike[str] | None = None,
    top_k: int = 3,
    batch_size: int | None = None,
    model: nn.Module | None = None,
    task: TaskKind | None = None,
    overwrite: bool = False,
    **preprocessing: Unpack[PreprocessingKeywords],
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
        overwrite: Replace files at `out` even if predict did not write them, or they have been changed.
        preprocessing: `input_size`, `mean` and so on, as for `train`, where the model records none or others.

    Returns:
        An iterator that computes each image's `Prediction` as it is read. With `out`, the results are
        written under a progress bar instead, and this is their `Summary`.
    """
    job = PredictionJob(run, images, top_k, batch_size, model, task, StatedPreprocessing(**preprocessing))
    return iter(job) if out is None else write_predictions(job, check_path(out), overwrite)


def write_predictions(job: PredictionJob, out: Path, overwrite: bool) -> Summary:
    is_folder = out.is_dir() or not out.suffix
    table, folder = (out / _TABLE_IN_A_FOLDER, out) if is_folder else (out, out.with_suffix(""))
    if table.suffix.lower() in SUFFIXES:
        with suppress(OSError):  # the check gives the message
            table.parent.mkdir(parents=True, exist_ok=True)
    check_result(table, SUFFIXES, overwrite, job.sources.lists)
    mask_files = MaskFiles(folder, job.masks, overwrite) if job.masks else None
    if mask_files:
        table.unlink(missing_ok=True)  # after an interruption it would describe masks that are gone
    with drafting_result(table) as file:
        write_rows(file, table.suffix, job.rows(mask_files, show_progress=True), job.example_row)
    job.summary.file = table
    return job.summary


def preprocess(model: nn.Module, *images: Input | Iterable[Input]) -> Tensor:
    """Images as one batch of the model's inputs, (B, C, H, W), exactly as `predict` would give them to it.

    Args:
        model: A module that records its preprocessing, as those from `train` do.
        images: As for `predict`. One that cannot be read is an error here.
    """
    preprocessing = required_preprocessing(unwrap(model), "The model", StatedPreprocessing())
    reader, batch = ImageReader(preprocessing), []
    for image in map(reader.read, Sources(images)):
        if image.pixels is None:
            raise BranchifyError(image.error)
        batch.append(image.pixels)
    if not batch:
        raise no_images()
    return preprocessing.normalise(torch.stack(batch).contiguous())
