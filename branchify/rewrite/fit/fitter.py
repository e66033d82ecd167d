"""Take the source and the branches through the data side by side, in rounds that fit in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from branchify._utils.introspect import first_weight
from branchify.core.outputs import main_output, with_batch_axis
from branchify.core.task import Task
from branchify.core.task_finding import task_of
from branchify.errors import BranchifyError, summarise
from branchify.nn.ensemble import Ensemble
from branchify.nn.plan import Deviation, FitReport
from branchify.rewrite.build.builder import Builder
from branchify.rewrite.build.inherit import InheritedWeights
from branchify.rewrite.fit.agreement import compare, warn_if_poor
from branchify.rewrite.fit.branch import BranchFit
from branchify.rewrite.fit.importance import measure_importance
from branchify.rewrite.fit.inputs import Inputs, in_batches, in_rounds, wrong_shape
from branchify.rewrite.fit.linear_maps import linear_map
from branchify.rewrite.fit.shortcuts import find_shortcut
from branchify.rewrite.fit.walk import Walk
from branchify.rewrite.solve.cost_model import Choice
from branchify.rewrite.trace.node_facts import tensors_in

ROUND_BYTES = 2**29  # of inputs and activations
_BATCH_VALUES = 2**20  # of inputs: 7 images of 224 px, or 38 of 96
_SURVEYED = 256  # inputs on which the channels' importance is measured


class Fitter:
    """Works on a copy of the source, divided at the split."""

    def __init__(self, builder: Builder, inputs: Inputs, branches: int) -> None:
        self.builder, self.inputs = builder, inputs
        self.device = first_weight(builder.source).device
        self._tried_shapes: set[torch.Size] = set()
        self.trunk = builder.trunk(Choice(), regrouped=False).eval().requires_grad_(False)
        self.tail = builder.branch(Choice(), _copied).eval().requires_grad_(False)
        with self._without_gradients():
            example = inputs.example
            live = Walk(self.tail).peak_bytes(self._features(example[None]))
            bytes_an_input = example.nbytes + (2 + branches) * live
            rounds = in_rounds(inputs.to_fit(), ROUND_BYTES * example.numel() // bytes_an_input)
            first = next(rounds)
            self.rounds = chain(iter([first]), rounds)
            surveyed = in_batches(first[0][:: 1 + len(first[0]) // _SURVEYED], _BATCH_VALUES)
            self.importance = measure_importance(self.tail, builder.channels, map(self._features, surveyed))

    def fit(self, ensemble: Ensemble, weights: list[InheritedWeights]) -> None:
        """In place. `weights` made its branches."""
        subnets: list[Any] = list(ensemble.branches)
        branches = [BranchFit(net, drawn.kept_outputs) for net, drawn in zip(subnets, weights, strict=True)]
        with self._without_gradients(), _in_eval_mode(ensemble), _progress_bar() as bar:
            task = bar.add_task("Fitting the branches", total=self.inputs.expected)
            for inputs, is_last in self.rounds:
                start, stop = bar.tasks[task].completed, self.inputs.seen
                bar.update(task, total=stop if is_last else self.inputs.expected)
                for share in self._fit_round(branches, inputs, is_last):
                    bar.update(task, completed=start + share * (stop - start))
            for branch in branches:
                branch.prepare_for_training(self.builder.fresh, self.tail)
            report = self._report(ensemble)
        inherited = (
            Deviation(path, f"inherited and not fitted, since {reason}")
            for branch in branches
            for path, reason in branch.inherited().items()
        )
        deviations = (*ensemble.plan.deviations, *dict.fromkeys(inherited))
        ensemble.plan = replace(ensemble.plan, fit=report, deviations=deviations)
        warn_if_poor(report)

    def _fit_round(self, branches: list[BranchFit], inputs: list[Tensor], is_last: bool) -> Iterator[float]:
        """Yields the share of the round that is done."""
        source = Walk(self.tail)
        source.start(map(self._features, in_batches(inputs, _BATCH_VALUES)))
        inputs.clear()
        for branch in branches:
            branch.walk.start(values[0] for values in source.batches)
        for index in range(1, len(source.steps)):
            source.advance(index)
            if linear_map(source.module(index)) and index in source.from_input:
                goals = [values[index] for values in source.batches]
                _require_finite(goals, str(source.steps[index].target))
                if shortcut := find_shortcut(source, index):
                    goals = [
                        goal + shortcut[0].as_output(source, values, goal, shortcut[1])
                        for goal, values in zip(goals, source.batches, strict=True)
                    ]
                for branch in branches:
                    branch.fit_layer(index, goals, shortcut, is_last)
                del goals
            for branch in branches:
                branch.advance(index)
            yield (index + 1) / len(source.steps)

    def _features(self, batch: Tensor) -> Any:
        """What the trunk hands on."""
        if batch.shape[1:] not in self._tried_shapes:
            self._require_that_it_runs(batch[:1])
        return self.trunk(batch.to(self.device, copy=True))

    def _require_that_it_runs(self, batch: Tensor) -> None:
        self._tried_shapes.add(batch.shape[1:])
        try:
            self.tail(self._features(batch))
        except (RuntimeError, ValueError, AssertionError) as error:
            raise wrong_shape(batch.shape[1:], summarise(error)) from error

    def _report(self, ensemble: Ensemble) -> FitReport:
        """Decisions are those of the main output. The variance explained is that of the worst one."""
        held_out = self.inputs.held_out

        def pairs(index: int) -> Iterator[tuple[Tensor, Tensor]]:
            for batch in in_batches(held_out, _BATCH_VALUES):
                outputs = self.tail(self._features(batch)), ensemble(batch.to(self.device, copy=True))
                theirs, ours = (_main_first(output, len(batch))[index] for output in outputs)
                yield theirs, ours

        example = self.inputs.example[None].repeat_interleave(2, 0)
        agreement, explained = compare(pairs(0), task_of(ensemble, example, assumed="multiclass"))
        for index, output in enumerate(_main_first(self.tail(self._features(example)), len(example))):
            # One number for a whole batch, such as a penalty, has no variance to explain.
            if index and output.numel() > 1:
                explained = min(explained, compare(pairs(index), Task("regression"))[1])
        return FitReport(self.inputs.seen - len(held_out), len(held_out), agreement, explained)

    @contextmanager
    def _without_gradients(self) -> Iterator[None]:
        """And without a caller's autocast, which would round the sums."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield


def _main_first(output: Any, batch: int) -> list[Tensor]:
    """Each tensor of an output, with a class axis."""
    others, main = list(tensors_in(output)), main_output(output)
    del others[next(index for index, one in enumerate(others) if one is main)]
    return [with_batch_axis(main, batch), *(one.reshape(-1, 1) if one.ndim < 2 else one for one in others)]


def _copied(path: str, old: Tensor, shape: tuple[int, ...], groups: int) -> Tensor:
    return old.detach().clone()


def _require_finite(outputs: list[Tensor], path: str) -> None:
    if not all(batch.isfinite().all() for batch in outputs):
        raise BranchifyError(
            f"On this data the model has NaN or infinity at {path}. Check its weights, and that the inputs "
            "are scaled as in its training."
        )


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    yield
    for module, mode in modes.items():
        module.training = mode


def _progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter))
