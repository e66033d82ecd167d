"""Fit the branches of one plan: take them and the source through the features side by side."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor

from branchify.core.outputs import stack_members
from branchify.core.task import Task
from branchify.errors import BranchifyError
from branchify.loop import progress_bar
from branchify.nn.ensemble import Ensemble
from branchify.nn.plan import Deviation, FitReport
from branchify.nn.programs.subnet import Subnet
from branchify.rewrite.build.builder import Builder, copied
from branchify.rewrite.build.inherit import InheritedWeights
from branchify.rewrite.fit import tuning
from branchify.rewrite.fit.features import FeatureBatch, Features, inputs_in
from branchify.rewrite.fit.following import measure
from branchify.rewrite.fit.importance import measure_importance
from branchify.rewrite.fit.layer import LayerFit
from branchify.rewrite.fit.linear_maps import linear_map
from branchify.rewrite.fit.norms import prepare_for_training
from branchify.rewrite.fit.walk import Walk
from branchify.rewrite.solve.cost_model import Choice

ROUND_BYTES = 2**30  # of activations
_SURVEYED = 192  # inputs on which the channels' importance, and the norms' statistics, are measured


class Fitter:
    """Works on a copy of the source's layers after the split. Call it without gradients."""

    def __init__(self, builder: Builder, features: Features, task: Task) -> None:
        self.builder, self.features, self.task = builder, features, task
        self.source = builder.branch(Choice(), copied).eval().requires_grad_(False)
        self.batch_bytes, self.pooling = Walk(self.source).survey(features.fitted[0][0])
        self.importance = measure_importance(self.source, builder.channels, self._surveyed())
        self.layers: dict[str, LayerFit] = {}

    def solve(self, ensemble: Ensemble, inherited: list[InheritedWeights]) -> None:
        """In place, a layer at a time, in rounds that fit in memory. `inherited` made the branches."""
        source, *branches = (Walk(subnet, self.pooling) for subnet in (self.source, *_subnets(ensemble)))
        batches = [values for values, _ in self.features.fitted]
        rounds = min(1 + len(batches) * self.batch_bytes * (1 + len(branches)) // ROUND_BYTES, len(batches))
        steps = range(1, len(source.steps))
        with progress_bar(
            f"Fitting the branches from {ensemble.plan.split}", rounds * len(steps)
        ) as count_one:
            for number in range(rounds):
                for walk in (source, *branches):
                    walk.start(batches[number::rounds])
                for index in steps:
                    source.advance(index)
                    self._fit_step(index, source, branches, inherited, is_last_round=number == rounds - 1)
                    for branch in branches:
                        branch.advance(index)
                    count_one()
        for walk in (source, *branches):
            walk.start([])

    def _fit_step(
        self,
        index: int,
        source: Walk,
        branches: list[Walk],
        inherited: list[InheritedWeights],
        is_last_round: bool,
    ) -> None:
        path, view = str(source.steps[index].target), linear_map(source.module(index))
        if view is None or index not in source.from_input:
            return
        _require_finite([values[index] for values in source.batches], path)
        if path not in self.layers:
            self.layers[path] = LayerFit(source, view, branches, inherited, index)
        self.layers[path].add(index)
        self.layers[path].solve()
        if is_last_round and index == source.uses(index)[-1]:
            self.layers[path].release()

    def report(self, ensemble: Ensemble) -> FitReport:
        def pairs(batches: list[FeatureBatch]) -> Iterator[tuple[Any, Any, int]]:
            for values, count in batches:
                members = stack_members([branch(values) for branch in ensemble.branches])
                yield self.source(values), ensemble.combine(members, count), count

        features = self.features
        agreement, explained = measure(pairs(features.held_out), pairs(features.altered), self.task)
        fitted, held_out = inputs_in(features.fitted), inputs_in(features.held_out)
        return FitReport(fitted, held_out, agreement, explained, features.is_generated)

    def tune(self, ensemble: Ensemble, report: FitReport) -> FitReport:
        """The result is kept only if it is closer to the source on the held-out inputs."""
        before = {name: tensor.clone() for name, tensor in ensemble.branches.state_dict().items()}
        source, *branches = (Walk(subnet, self.pooling) for subnet in (self.source, *_subnets(ensemble)))
        batches = [values for values, _ in self.features.fitted]
        with suppress(RuntimeError):  # a step that has no gradient
            tuning.tune(source, branches, batches, self.task)
        if (tuned := self.report(ensemble)).explained_variance > report.explained_variance:
            return tuned
        ensemble.branches.load_state_dict(before)
        return report

    def finish(self, ensemble: Ensemble, report: FitReport) -> None:
        """Leave it ready to train, and write in its plan what was done."""
        obstacles = {path: layer.obstacle for path, layer in self.layers.items() if layer.obstacle}
        for branch in _subnets(ensemble):
            fitted = self.layers.keys() - obstacles
            prepare_for_training(branch, self._surveyed(), fitted, self.source, self.builder.fresh)
        # Of the layers whose weights join channels:
        weights = (name for name, p in self.source.named_parameters() if p.squeeze().ndim > 1)
        for path in (name.rpartition(".")[0] or name for name in weights):
            if path not in self.layers:
                obstacles[path] = "it is not called as a conv or linear layer of its own in eval mode"
        notes = (Deviation(path, f"inherited and not fitted, since {why}") for path, why in obstacles.items())
        ensemble.plan = replace(ensemble.plan, fit=report, deviations=(*ensemble.plan.deviations, *notes))

    def _surveyed(self) -> Iterator[Any]:
        batches = self.features.fitted
        return (values for values, _ in islice(batches, max(_SURVEYED // batches[0][1], 1)))


def _subnets(ensemble: Ensemble) -> list[Subnet]:
    branches: list[Any] = list(ensemble.branches)
    return branches


def _require_finite(outputs: list[Tensor], path: str) -> None:
    if not all(batch.isfinite().all() for batch in outputs):
        raise BranchifyError(
            f"On this data the model has NaN or infinity at {path}. Check its weights, and that the inputs "
            "are scaled as in its training."
        )
