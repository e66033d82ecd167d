"""Score models on some images: by their labels, or without any by agreement with one model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil

from torch import Tensor, nn

from branchify.core.batches import Batch
from branchify.core.running import answers
from branchify.core.task import Task
from branchify.core.task_finding import task_of
from branchify.data.images import Images
from branchify.data.samples import Sample
from branchify.engines.int8_change import agreement_in, as_labels
from branchify.metrics.evaluation import Evaluation, evaluation_of, headline
from branchify.workflows.image_model import ImageModel

AGREEMENT = "agreement"
_BATCH, _BATCH_OF_MASKS = 16, 4


class ImageBatches:
    """Images that are decoded once, and read many times."""

    def __init__(self, samples: Sequence[Sample], model: ImageModel, classes: Sequence[str] | None) -> None:
        """Without `classes` they have no labels."""
        self._size, self.has_labels = _BATCH_OF_MASKS if model.example.has_pixels else _BATCH, bool(classes)
        self._images = Images(samples, classes or [samples[0].class_name], model.preprocessing, reused=True)

    def __iter__(self) -> Iterator[Batch]:
        for inputs, labels in self._images.normalised(self._size):
            yield Batch(inputs.contiguous(), labels if self.has_labels else None)

    def inputs(self, most: int | None = None) -> Iterator[Tensor]:
        count = None if most is None else ceil(most / self._size)
        return (batch.inputs for batch in islice(self, count))


@dataclass(frozen=True)
class Judge:
    batches: ImageBatches
    task: Task
    stand_ins: list[Tensor] | None = None  # for labels

    def following(self, model: nn.Module) -> "Judge":
        """For images without labels."""
        task = self.task_of(model)
        labels = (as_labels(answer, task).cpu() for _, answer in answers(model, self.batches, task))
        return replace(self, stand_ins=[each if each.is_floating_point() else each.int() for each in labels])

    def evaluation(self, model: nn.Module) -> Evaluation:
        labelled = (
            self.batches
            if self.stand_ins is None
            else zip(self.batches.inputs(), self.stand_ins, strict=True)
        )
        return evaluation_of(model, labelled, self.task_of(model))

    def scores(self, evaluation: Evaluation) -> dict[str, float]:
        """The main one comes first."""
        scores = evaluation.scores()
        if self.stand_ins is not None:
            return {AGREEMENT: agreement_in(scores)}
        return {headline(scores): scores[headline(scores)]} | scores

    def task_of(self, model: nn.Module) -> Task:
        """A stack gives logits, even of members that end in a softmax."""
        own = task_of(model, next(self.batches.inputs())[:2], assumed=self.task.kind)
        return replace(own, ignore_index=self.task.ignore_index)
