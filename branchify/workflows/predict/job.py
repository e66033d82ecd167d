"""One pass of a model over a stream of images."""

import warnings
from collections.abc import Iterable, Iterator, Sequence

import torch
from rich import progress
from rich.console import Console
from torch import nn

from branchify._utils.checks import MAX_BATCH, MAX_CLASSES, check_count
from branchify.core.answer import Answer
from branchify.core.running import run_batch, sound_rows
from branchify.core.task import TaskKind
from branchify.data.sources import Input, NamedImage, Sources, no_images
from branchify.data.streaming import Decoded, ImageReader
from branchify.errors import BranchifyError
from branchify.report.rows import Row
from branchify.workflows.image_model import ImageModel, RunOrModel, open_model, title_of
from branchify.workflows.predict.interpreters import interpreter_for
from branchify.workflows.predict.mask_files import MaskFiles
from branchify.workflows.predict.masks import Masks
from branchify.workflows.predict.results import Prediction, Summary
from branchify.workflows.preprocessing import StatedPreprocessing

_BATCH, _BATCH_OF_MASKS = 32, 4
_MOST_WARNINGS = 10


class PredictionJob:
    """Making one checks the arguments, the paths and the model. No image is read until it is iterated."""

    def __init__(
        self,
        run: RunOrModel,
        inputs: Sequence[Input | Iterable[Input]],
        top_k: int,
        batch_size: int | None,
        source: nn.Module | None,
        task: TaskKind | None,
        preprocessing: StatedPreprocessing,
    ) -> None:
        top_k = check_count("top_k", top_k, MAX_CLASSES, least=0)
        batch_size = None if batch_size is None else check_count("batch_size", batch_size, MAX_BATCH)
        self.sources = Sources(inputs)
        self.model = ImageModel.of(open_model(run, source), title_of(run), preprocessing, task)
        self.interpret = interpreter_for(self.model, top_k)
        self.batch_size = batch_size or (_BATCH_OF_MASKS if self.masks else _BATCH)
        self.summary = Summary()
        # The fields that this model fills, with values that mean nothing.
        fields = next(iter(self.interpret(_without_nan(self.model.example), [(1, 1)])))
        self.example_row: Row = {"image": "", **fields, "error": None}

    def __iter__(self) -> Iterator[Prediction]:
        return (prediction for _, prediction in self._results())

    @property
    def masks(self) -> Masks | None:
        return self.interpret if isinstance(self.interpret, Masks) else None

    def rows(self, mask_files: MaskFiles | None, show_progress: bool) -> Iterator[Row]:
        """Plain values for a table. Masks are written to their files, which their rows name."""
        if self.masks and mask_files is None:
            raise BranchifyError("This model gives masks, which are files. Name a folder for them with out=.")
        return self._rows(mask_files, show_progress)

    def _rows(self, mask_files: MaskFiles | None, show_progress: bool) -> Iterator[Row]:
        results = self._results()
        for source, prediction in _with_bar(results, self.sources) if show_progress else results:
            row = {field: getattr(prediction, field) for field in self.example_row}
            if mask_files and prediction.error is None:
                paths = mask_files.write(source.short_name, row["prediction"], row["uncertainty"])
                row["prediction"], row["uncertainty"] = map(str, paths)
            yield row

    def _results(self) -> Iterator[tuple[NamedImage, Prediction]]:
        for batch in ImageReader(self.model.preprocessing).batches(self.sources, self.batch_size):
            predicted = self._predict([image for image in batch if image.error is None])
            for image in batch:
                prediction = next(predicted) if image.error is None else self._failed(image, image.error)
                self.summary.count(prediction)
                yield image.source, prediction
        if not self.summary.images:
            raise no_images()
        if self.summary.errors > _MOST_WARNINGS:
            warnings.warn(f"In all, {self.summary.errors:,} images have no prediction.", stacklevel=3)

    def _predict(self, images: list[Decoded]) -> Iterator[Prediction]:
        model, pixels = self.model, torch.stack([each.pixels for each in images if each.pixels is not None])
        answer = run_batch(model.network, model.inputs(pixels), model.task)
        if not all(are_sound := sound_rows(answer, model.task).tolist()):
            answer = _without_nan(answer)
        fields = self.interpret(answer, [image.size for image in images])
        for image, own, sound in zip(images, fields, are_sound, strict=True):
            if sound:
                yield Prediction(image.source.name, **own)
            else:
                yield self._failed(image, f"The model gives NaN or infinity for {image.source.name}.")

    def _failed(self, image: Decoded, error: str) -> Prediction:
        if self.summary.errors < _MOST_WARNINGS:
            warnings.warn(error, stacklevel=2)
        # Not accepted, so that it reaches a person with the doubtful ones.
        return Prediction(
            image.source.name, accept=False if "accept" in self.example_row else None, error=error
        )


def _without_nan(answer: Answer) -> Answer:
    """So that the batch can be interpreted. The rows that held NaN are then dropped."""
    members = None if answer.members is None else answer.members.nan_to_num(posinf=0)
    return answer._replace(logits=answer.logits.nan_to_num(posinf=0), members=members)


def _with_bar(
    results: Iterator[tuple[NamedImage, Prediction]], sources: Sources
) -> Iterator[tuple[NamedImage, Prediction]]:
    console = Console(stderr=True, markup=False, highlight=False)
    if not console.is_terminal:
        yield from results
        return
    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        yield from bar.track(results, sources.total(), description="Predicting")
