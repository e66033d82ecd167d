"""Each checkpoint's predictions, made once, and the weights that can be fitted to them."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from branchify._utils.checks import check_count
from branchify._utils.rows import row_slices
from branchify.core.answer import Answer
from branchify.core.batches import Batches, first_and_all, repeatable
from branchify.core.running import answers
from branchify.core.task import Task, TaskKind
from branchify.errors import BranchifyError
from branchify.metrics.evaluation import Evaluation
from branchify.metrics.observation import checked_labels, observe
from branchify.stacking.checkpoints import Checkpoints
from branchify.stacking.comparison import Scores
from branchify.stacking.fitting import MixedLoss, mixed_loss
from branchify.stacking.listing import MAX_CHECKPOINTS, Paths, list_files
from branchify.stacking.members_task import members_task
from branchify.stacking.weighting import Numbers, normalised
from branchify.stacking.weighting import weights as weights_by_rule

_TAUS: list[float] = torch.logspace(-3, 3, 61, dtype=torch.float64).tolist()
_PIXELS_KEPT = 1024  # of each input: whole masks from every checkpoint would not fit in memory
_RULED_OUT = -1e4  # in place of minus infinity
_MOST_BYTES_IN_MEMORY = 2**30


@dataclass(frozen=True, eq=False, repr=False)
class Outputs:
    """`log_probs` is (checkpoints, samples, classes), in the order of `paths`. Make one with `run`.

    For tags it holds log-odds, and for regression the numbers. Masks add an axis, with a sample of pixels.
    """

    paths: tuple[Path, ...]
    log_probs: Tensor
    labels: Tensor
    task: Task = Task()  # noqa: RUF009

    def subset(self, samples: Tensor | slice) -> "Outputs":
        """Some of the samples, by their indices or a mask."""
        return replace(self, log_probs=self.log_probs[:, samples], labels=self.labels[samples])

    def losses(self) -> Tensor:
        """Each checkpoint's mean NLL, or for numbers its mean squared error."""
        losses = [scores_of(self, alone).loss for alone in torch.eye(len(self.paths))]
        return torch.tensor(losses, dtype=torch.float64)

    def probs(self, weights: Numbers) -> Tensor:
        """The probabilities, or the numbers, that `stack` would give with these weights."""
        shares = normalised(weights)
        if len(shares) != len(self.paths):
            raise BranchifyError(f"There are {len(shares)} weights for {len(self.paths)} checkpoints.")
        return torch.cat([self.task.probabilities(mixed) for mixed, _ in _in_parts(self, shares)])

    def fit_tau(self, losses: Numbers) -> float:
        """The tau from 0.001 to 1000 at which the temperature rule on `losses` has the lowest loss here."""
        if len(weights_by_rule(losses)) != len(self.paths):
            raise BranchifyError(f"Give a loss for each of the {len(self.paths)} checkpoints.")
        return min(_TAUS[::-1], key=lambda tau: self._loss.at(weights_by_rule(losses, "temperature", tau)))

    def fit_weights(self, budget: int | None = None) -> Tensor:
        """The weights with the lowest loss here. With `budget`, up to so many are added greedily."""
        if budget is None:
            return self._loss.best_weights()
        check_count("budget", budget, MAX_CHECKPOINTS)
        chosen: list[int] = []
        for _ in range(min(budget, len(self.paths))):
            trials = ([*chosen, index] for index in range(len(self.paths)) if index not in chosen)
            chosen = min(trials, key=lambda trial: self._loss.of_members(trial).least())
        weights = torch.zeros(len(self.paths), dtype=torch.float64)
        weights[chosen] = self._loss.of_members(chosen).best_weights()
        return weights

    @cached_property
    def _loss(self) -> MixedLoss:
        return mixed_loss(self.log_probs, self.labels, self.task)


def scores_of(outputs: Outputs, shares: Tensor) -> Scores:
    """Of a mix of the checkpoints. Without samples, every score is None."""
    if not (labelled := outputs.task.is_labelled(outputs.labels)).any():
        return Scores(None, None, None)
    if labelled.ndim == 1 and not labelled.all():
        outputs = outputs.subset(labelled)
    parts = [observe(Answer(mixed), labels, outputs.task) for mixed, labels in _in_parts(outputs, shares)]
    classes = list(map(str, range(outputs.log_probs.shape[2])))
    return Scores.of(Evaluation.of("val", classes, (), outputs.task, parts))


def _in_parts(outputs: Outputs, shares: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The mixed predictions in float64 and their labels, some samples at a time."""
    members = shares.nonzero()[:, 0]
    weights = normalised(shares[members])
    for rows in row_slices(len(outputs.labels), len(members) * prod(outputs.log_probs.shape[2:])):
        yield (
            outputs.task.mix(outputs.log_probs[:, rows][members].double(), weights),
            outputs.labels[rows],
        )


def run(
    model: nn.Module,
    paths: Paths,
    data: Batches,
    *,
    task: TaskKind | None = None,
    ignore_index: int | None = None,
    ema: bool | None = None,
    key: str | None = None,
) -> Outputs:
    """Run each distinct checkpoint over `data`, which must give (inputs, labels) in the same order each time.

    `ignore_index` is the label of pixels or tags that do not count. The other arguments are those of `stack`.
    """
    checkpoints, data = Checkpoints(model, ema, key), repeatable(data)
    files = checkpoints.distinct_files(list_files(paths))
    shown = members_task(checkpoints, files, first_and_all(data)[0].inputs, task, "multiclass", ignore_index)
    return outputs_of(checkpoints.in_turn(files), files, data, shown)


def outputs_of(
    models: Iterable[nn.Module], paths: Sequence[Path], data: Batches, task: Task, first: Tensor | None = None
) -> Outputs:
    """The models answer in turn. `first` marks the samples to put first, from the start of the data."""
    outputs = None
    for index, (model, path) in enumerate(zip(models, paths, strict=True)):
        predicted, labels = map(torch.cat, zip(*_predictions(model, data, task, str(path)), strict=True))
        order = torch.arange(len(labels))
        if first is not None and len(first) <= len(labels):
            order[: len(first)] = (~first).byte().argsort(stable=True)
        if outputs is None:
            room = _room_for((len(paths), *predicted.shape))
            outputs = Outputs(tuple(paths), room, labels[order], Task(task.kind, task.ignore_index))
        require_same_order(labels[order], outputs.labels)
        torch.index_select(predicted, 0, order, out=outputs.log_probs[index])
    assert outputs is not None
    return outputs


def require_same_order(labels: Tensor, earlier: Tensor) -> None:
    if not torch.equal(labels, earlier):
        raise BranchifyError("The data came in another order on the second pass. Turn shuffling off.")


def _predictions(model: nn.Module, data: Batches, task: Task, title: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch as `Outputs` holds it. Other pixels are kept of each input, and the same on every pass."""
    generator, kept = torch.Generator().manual_seed(0), None
    for batch, answer in answers(model, data, task, title):
        logits = answer.logits.float().cpu()
        labels = _checked(batch.required_labels(), logits.shape, task)
        if answer.has_pixels:
            are_classes, logits = labels.ndim < logits.ndim, logits.flatten(2)
            labels = labels.reshape(len(logits), -1, logits.shape[2])
            if logits.shape[2] != (kept := kept or min(logits.shape[2], _PIXELS_KEPT)):
                chosen = torch.randint(logits.shape[2], (len(logits), 1, kept), generator=generator)
                logits, labels = logits.take_along_dim(chosen, 2), labels.take_along_dim(chosen, 2)
            labels = labels[:, 0] if are_classes else labels
        if task.kind != "regression":
            logits = (logits.log_softmax(1) if task.kind == "multiclass" else logits).clamp_min(_RULED_OUT)
        yield logits, labels


def _checked(labels: Tensor, shape: torch.Size, task: Task) -> Tensor:
    """Tags must be 0 or 1. A single logit for each input is scored as two classes."""
    labels = checked_labels(labels.float(), shape, task)
    if task.kind != "multilabel" or not labels.is_floating_point():
        return labels
    if not ((labels == 0) | (labels == 1) | ~task.is_labelled(labels)).all():
        raise BranchifyError(
            "The labels of tags, and of a single logit, must be 0 or 1. For numbers, pass task='regression'."
        )
    return labels[:, 0].long() if shape[1:] == (1,) else labels


def _room_for(shape: tuple[int, ...]) -> Tensor:
    """Many checkpoints of many classes go to a temporary file, which the system pages in as it is read."""
    if 4 * prod(shape) <= _MOST_BYTES_IN_MEMORY:
        return torch.empty(shape, dtype=torch.float32)
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))
