"""One model on one split of labelled images."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from branchify.data.images import Images
from branchify.data.labelled import LabelledData
from branchify.data.masks import NAMES_FILE
from branchify.data.sources import Sources
from branchify.engines.onnx_files import OnnxModel
from branchify.errors import BranchifyError
from branchify.metrics.evaluation import Evaluation
from branchify.metrics.observation import Answer, observed
from branchify.nn.predictor import Predictor
from branchify.nn.stack import Stack
from branchify.workflows.evaluate.novelty import NoveltyTest
from branchify.workflows.image_model import Trained

_MOST_OUTPUTS_IN_A_BATCH = 2**25  # a batch of masks has millions for each image


class Examination:
    """Making one checks that the model and the labels suit each other."""

    def __init__(self, trained: Trained, dataset: LabelledData, split: str, batch_size: int) -> None:
        if not trained.knows_its_task:
            trained.assume(dataset.task.kind)
        _require_the_same_kind(trained, dataset)
        _warn_of_renumbered_masks(trained, dataset)
        self.trained, self.split, self.samples = trained, split, dataset.splits[split]
        self.classes = _classes(trained, dataset)
        self.task = replace(trained.task, ignore_index=dataset.task.ignore_index)
        self.images = Images(self.samples, self.classes, trained.preprocessing, reused=False)
        affordable = _MOST_OUTPUTS_IN_A_BATCH // trained.example.members[:, 0].numel()
        self.batch_size = max(min(batch_size, affordable), 1)

    def run(self, novel: Sources | None) -> Evaluation:
        novelty = None if novel is None else NoveltyTest(self.trained, novel, self.batch_size)
        parts = []
        for _, labels, answer in self.answers(range(len(self.samples))):
            parts.append(observed(answer, labels, self.task))
            if novelty:
                novelty.add_known(answer)
        names = [sample.name for sample in self.samples]
        return replace(
            Evaluation.of(self.split, self.classes, names, self.task, parts),
            weights=self._stack_weights(),
            calibration=self.trained.info.calibration,
            is_scaled=isinstance(self.trained.network, OnnxModel) and self.trained.network.is_calibrated,
            novelty=novelty.scores() if novelty else None,
        )

    def answers(self, indices: Sequence[int]) -> Iterator[tuple[Tensor, Tensor, Answer]]:
        """For each batch of these images: their bytes, their labels, and what the model says."""
        batches = torch.tensor(indices).split(self.batch_size)
        for batch, (pixels, labels) in zip(batches, self.images.batches(batches), strict=True):
            answer = self.trained.answer(pixels)
            if not (are_sound := self.trained.is_sound(answer).transpose(0, 1).flatten(1).all(1)).all():
                name = self.samples[batch[~are_sound.cpu()][0]].name
                raise BranchifyError(
                    f"{self.trained.title} gives NaN or infinity for {name}. Check its weights."
                )
            yield pixels, labels, answer

    def _stack_weights(self) -> Tensor | None:
        network = self.trained.network
        inner = network.model if isinstance(network, Predictor) else network
        return inner.weights.float().cpu() if isinstance(inner, Stack) else None


def _require_the_same_kind(trained: Trained, dataset: LabelledData) -> None:
    def described(is_regression: bool, has_pixels: bool) -> str:
        return ("numbers" if is_regression else "classes") + (" for each pixel" if has_pixels else "")

    given = described(trained.task.kind == "regression", trained.example.logits.ndim > 2)
    wanted = described(dataset.task.kind == "regression", dataset.has_masks)
    if given != wanted:
        raise BranchifyError(
            f"{trained.title} gives {given}, and the data has {wanted}. "
            "Give data of the kind that the model was trained on."
        )


def _warn_of_renumbered_masks(trained: Trained, dataset: LabelledData) -> None:
    """Masks that lack a class can make the lines of classes.txt fall on other values than in training."""
    learned = dict(zip(trained.info.class_names or (), trained.info.mask_values or (), strict=False))
    for name, value in zip(dataset.classes, dataset.mask_values or (), strict=False):
        if learned.get(name, value) != value:
            warnings.warn(
                f"The value {value} of these masks is read as {name!r}, which was {learned[name]} in "
                "training. If they are numbered as in training, the scores are wrong. Give each value a line "
                f"in {NAMES_FILE}, starting from 0.",
                stacklevel=4,
            )
            return


def _classes(trained: Trained, dataset: LabelledData) -> tuple[str, ...]:
    if trained.info.class_names:
        return trained.names
    if not trained.has_an_output_for(len(dataset.classes)):
        raise BranchifyError(
            f"The model has {trained.outputs} outputs and no class names, and the data "
            f"{len(dataset.classes)} classes. Give data with every class."
        )
    return dataset.classes
