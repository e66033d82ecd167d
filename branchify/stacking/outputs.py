"""Each checkpoint's predictions, made once, and the weights that can be fitted to them."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from branchify._utils.checks import check_count
from branchify._utils.rows import row_slices
from branchify.core.batches import Batches, first_and_all, repeatable
from branchify.core.task import Task, TaskKind
from branchify.errors import BranchifyError
from branchify.stacking.checkpoints import Checkpoints, put
from branchify.stacking.fitting import MixedLoss, MixedNLL, MixedSquaredError
from branchify.stacking.listing import MAX_CHECKPOINTS, Paths, list_files
from branchify.stacking.predicting import predictions
from branchify.stacking.scores import RunningScores, label_terms
from branchify.stacking.tasks import task_shown
from branchify.stacking.weighting import Numbers, normalised
from branchify.stacking.weighting import weights as weights_by_rule

_TAUS: list[float] = torch.logspace(-3, 3, 61, dtype=torch.float64).tolist()
_MOST_LABELS_FITTED = 2**18  # pixels and tags come in millions, and a few weights need far fewer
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

    def subset(self, samples: Tensor) -> "Outputs":
        """Some of the samples, by their indices or a mask."""
        return replace(self, log_probs=self.log_probs[:, samples], labels=self.labels[samples])

    def losses(self) -> Tensor:
        """Each checkpoint's mean NLL, or for numbers its mean squared error."""
        members = (RunningScores(self.task, in_parts(self, alone)) for alone in torch.eye(len(self.paths)))
        return torch.tensor([tally.scores().loss for tally in members], dtype=torch.float64)

    def probs(self, weights: Numbers) -> Tensor:
        """The probabilities, or the numbers, that `stack` would give with these weights."""
        shares = normalised(weights)
        if len(shares) != len(self.paths):
            raise BranchifyError(f"There are {len(shares)} weights for {len(self.paths)} checkpoints.")
        return torch.cat([self.task.probabilities(mixed) for mixed, _ in in_parts(self, shares)])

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
        def some(terms: Tensor) -> Tensor:
            if len(terms) <= _MOST_LABELS_FITTED:
                return terms
            generator = torch.Generator().manual_seed(0)
            return terms[torch.randint(len(terms), (_MOST_LABELS_FITTED,), generator=generator)]

        values = torch.stack([some(label_terms(member, self.labels, self.task)) for member in self.log_probs])
        return MixedSquaredError(values) if self.task.kind == "regression" else MixedNLL(values)


def in_parts(outputs: Outputs, shares: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The mixed predictions in float64 and their labels, some samples at a time."""
    members = shares.nonzero()[:, 0]
    weights = normalised(shares[members])
    for rows in row_slices(len(outputs.labels), len(members) * prod(outputs.log_probs.shape[2:])):
        yield (
            outputs.task.mix(outputs.log_probs[:, rows][members].double(), weights),
            outputs.labels[rows],
        )


def halved(outputs: Outputs, is_first: Tensor) -> tuple[Outputs, Outputs]:
    """The marked samples and the others. It sorts `outputs` in place, since a copy may not fit in memory."""
    order, count = (~is_first).byte().argsort(stable=True), int(is_first.sum())
    for member in outputs.log_probs:
        member.copy_(member[order])
    labels = outputs.labels[order]
    first, second = (
        replace(outputs, log_probs=outputs.log_probs[:, rows], labels=labels[rows])
        for rows in (slice(count), slice(count, None))
    )
    return first, second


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
    files = [checkpoint.path for checkpoint in checkpoints.distinct(list_files(paths))]
    return run_checked(checkpoints, files, data, task_on(checkpoints, files[0], data, task, ignore_index))


def task_on(
    checkpoints: Checkpoints, file: Path, data: Batches, kind: TaskKind | None, ignore_index: int | None
) -> Task:
    first_batch, _ = first_and_all(data)
    checkpoints.wake_lazy_layers(first_batch.inputs)
    return task_shown(checkpoints.load(file), first_batch.inputs, kind, ignore_index)


def run_checked(checkpoints: Checkpoints, files: list[Path], data: Batches, task: Task) -> Outputs:
    model, outputs = checkpoints.blank(), None
    for index, file in enumerate(files):
        parts = list(predictions(put(model, checkpoints.read(file).state), data, task))
        if not all(predicted.isfinite().all() for predicted, _ in parts):
            raise BranchifyError(f"{file} predicts NaN or infinity. Leave it out, or check the data.")
        labels = torch.cat([labels for _, labels in parts])
        if outputs is None:
            room = _room_for((len(files), len(labels), *parts[0][0].shape[1:]))
            outputs = Outputs(tuple(files), room, labels, Task(task.kind, task.ignore_index))
        if not torch.equal(labels, outputs.labels):
            raise BranchifyError("The data came in another order on the second pass. Turn shuffling off.")
        torch.cat([predicted for predicted, _ in parts], out=outputs.log_probs[index])
        parts.clear()
    assert outputs is not None
    return outputs


def _room_for(shape: tuple[int, ...]) -> Tensor:
    """Many checkpoints of many classes go to a temporary file, which the system pages in as it is read."""
    if 4 * prod(shape) <= _MOST_BYTES_IN_MEMORY:
        return torch.empty(shape, dtype=torch.float32)
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))
