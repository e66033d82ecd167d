"""`branchify.early_exit`: choose the order of the branches, and when an input may leave."""

from dataclasses import dataclass
from itertools import accumulate, product
from math import inf

import torch
from torch import Tensor, nn

from branchify._utils.checks import check_number
from branchify._utils.introspect import first_weight, private_copy, unwrap
from branchify.core.answer import wrong_kind
from branchify.core.batches import Batches, class_indices, first_and_all
from branchify.core.info import ModelInfo
from branchify.core.running import AS_GIVEN, answer_to, answers
from branchify.core.seen import SeenImages, digests_of_inputs
from branchify.core.task import Task
from branchify.core.task_finding import task_of
from branchify.decide.calibrate import require_classifier
from branchify.errors import BranchifyError
from branchify.metrics.classification import calibrating_temperature
from branchify.nn.early_exit import EarlyExit, as_tuple, margin
from branchify.nn.ensemble import Ensemble
from branchify.nn.plan import Plan
from branchify.nn.predictor import class_logits

_STEPS = 40  # thresholds to try, as quantiles of the margins


def early_exit(model: nn.Module, data: Batches, max_drop: float = 0.002) -> EarlyExit:
    """A module that runs the trunk and one branch, and further branches only on inputs still in doubt.

    Args:
        model: A trained ensemble that gives one class for each input. It is left untouched.
        data: Batches of (inputs, labels) that it was not trained on. They are read once.
        max_drop: The accuracy that may be lost, as a fraction: 0.002 is 0.2 points. The cheapest order and
            thresholds are chosen that keep within it, both by the labels and by the ensemble's probabilities.
    """
    max_drop = check_number("max_drop", max_drop, most=0.5)
    source = unwrap(model)
    ensemble = private_copy(_checked(source.model if isinstance(source, EarlyExit) else source)).eval()
    first, batches = first_and_all(data)
    task = task_of(ensemble, first.inputs, assumed="multiclass")
    require_classifier("early_exit", task, answer_to(ensemble, first.inputs[:2], task))
    result = EarlyExit(ensemble, task.gives_probabilities, _batch_sizes_at(ensemble, first.inputs))
    validation = _Validation(ensemble, task, batches)
    routes = (route for order in validation.orders() for route in validation.routes(order))
    best = min((route for route in routes if route.drop <= max_drop + 1e-9), key=lambda route: route.macs)
    result.order, result.thresholds = best.order, best.thresholds
    result.fitted = {
        "inputs": len(validation.labels),
        "max_drop": max_drop,
        "ensemble_accuracy": validation.accuracy,
        "accuracy": best.accuracy,
        "exits": best.exits,
        "macs": best.macs,
        "worst_macs": _macs_so_far(ensemble.plan, best.order)[-1],
    }
    info = ModelInfo.of(source).having_seen(ModelInfo(chosen_by=validation.images))
    return info.with_changes(task=task).attach_to(result.eval())


@dataclass(frozen=True)
class _Route:
    order: tuple[int, ...]
    thresholds: tuple[float, ...]
    exits: list[float]  # the share of inputs that each branch settles
    macs: float
    accuracy: float
    drop: float


class _Validation:
    """Every branch's answer to every input, from which any route can be scored without running it."""

    def __init__(self, ensemble: Ensemble, task: Task, batches: Batches) -> None:
        self.plan, self.task = ensemble.plan, task
        members, combined, labels, digests = [], [], [], []
        for batch, answer in answers(ensemble, batches, AS_GIVEN):  # the branches' own outputs are averaged
            members.append(answer.member_logits.cpu())
            combined.append(answer.logits.cpu())
            labels.append(batch.required_labels())
            digests += digests_of_inputs(batch.inputs)
        self.members, logits = torch.cat(members, 1), self._logits(torch.cat(combined))
        self.images = SeenImages.of(digests)
        self.labels, self.predicted = class_indices(torch.cat(labels), *logits.shape), logits.argmax(1)
        self.accuracy = (self.predicted == self.labels).double().mean().item()
        self.probs = (logits / calibrating_temperature(logits, self.labels)).softmax(1)

    def _logits(self, outputs: Tensor) -> Tensor:
        return class_logits(self.task.logits(outputs))

    def orders(self) -> list[tuple[int, ...]]:
        """Each branch first, then the others from the most accurate down."""
        hits = (self._logits(self.members).argmax(-1) == self.labels).sum(1)
        ranked = hits.argsort(descending=True, stable=True).tolist()
        return [(first, *(branch for branch in ranked if branch != first)) for first in ranked]

    def routes(self, order: tuple[int, ...]) -> list[_Route]:
        """One for each pair of a first threshold and one that the later branches share."""
        counts = torch.arange(1, len(order)).view(-1, 1, 1)
        early = self._logits(self.members[list(order[:-1])].cumsum(0) / counts)
        margins, predicted = margin(early), torch.cat([early.argmax(-1), self.predicted[None]])
        right = (predicted == self.labels).double()
        # Luck on a few labels can hide a loss. The ensemble's own probabilities give a steadier figure.
        expected_loss = self.probs.amax(1) - self.probs.gather(1, predicted.T).T
        macs = torch.tensor(_macs_so_far(self.plan, order))

        routes = []
        later_ones = _candidates(margins[1]) if len(order) > 2 else [inf]
        for first, later in product(_candidates(margins[0]), later_ones):
            thresholds = (first, *[later] * (len(order) - 2))
            in_doubt = margins < torch.tensor(thresholds)[:, None]
            exit_at = in_doubt.cumprod(0).sum(0, keepdim=True)
            accuracy = right.gather(0, exit_at).mean().item()
            drop = max(self.accuracy - accuracy, expected_loss.gather(0, exit_at).mean().item())
            exits = exit_at[0].bincount(minlength=len(order)) / len(self.labels)
            routes.append(_Route(order, thresholds, exits.tolist(), float(exits @ macs), accuracy, drop))
        return routes


def _candidates(margins: Tensor) -> list[float]:
    return [*margins.quantile(torch.arange(_STEPS) / _STEPS).unique().tolist(), inf]


def _macs_so_far(plan: Plan, order: tuple[int, ...]) -> list[float]:
    """After each branch, as a multiple of the source's."""
    totals = accumulate(plan.branches[branch].cost.macs for branch in order)
    return [(plan.trunk.cost.macs + total) / plan.source.macs for total in totals]


def _checked(model: nn.Module) -> Ensemble:
    if not isinstance(model, Ensemble):
        advice = "Give the ensemble that transform or train made, before calibrate and optimize."
        raise wrong_kind(model, "early_exit", advice)
    if not model.num_classes:
        raise BranchifyError(
            "The ensemble has no classifier. Give it one with reset_classifier, and train it."
        )
    if model.plan.n < 2:
        raise BranchifyError("The ensemble has one branch, so there is none to skip. Give it n=2 or more.")
    return model


@torch.no_grad()
def _batch_sizes_at(ensemble: Ensemble, inputs: Tensor) -> list[int]:
    """Inputs can leave only if all that the trunk hands on has a row for each, or is their number."""
    example = inputs[:1].to(first_weight(ensemble))
    for batch in (2, 3):
        values = as_tuple(ensemble.trunk(example.repeat_interleave(batch, 0)))
        if not all(v.shape[:1] == (batch,) if isinstance(v, Tensor) else v == batch for v in values):
            raise BranchifyError(
                f"At {ensemble.plan.split} the trunk hands on a value that has no row for each input. "
                "Transform the model with another split, or compute that value where it is used."
            )
    return [position for position, value in enumerate(values) if not isinstance(value, Tensor)]
