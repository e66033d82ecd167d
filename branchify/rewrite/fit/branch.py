"""Fit one branch, a layer at a time, to the values that the source has on the channels that it kept."""

from collections.abc import Callable
from math import ceil
from typing import Any

import torch
from torch import Tensor

from branchify._utils.introspect import is_intercepted
from branchify.nn.programs.subnet import Subnet
from branchify.rewrite.build.initialise import FreshWeights
from branchify.rewrite.fit.linear_maps import LinearMap, linear_map
from branchify.rewrite.fit.norms import NormStatistics, is_batch_norm, rescale
from branchify.rewrite.fit.regression import Regression
from branchify.rewrite.fit.shortcuts import Shortcut
from branchify.rewrite.fit.walk import Walk

MOST_FEATURES = 8192  # a regression holds their square
_ROWS_A_FEATURE, _LEAST_ROWS = 16, 16_384  # in a round; positions beyond that add time and little else


class LayerFit:
    """It is fed what the branch has made so far, so it also corrects the errors of earlier layers.

    A layer that is called several times is fitted to all of its calls together.
    """

    def __init__(self, walk: Walk, index: int, view: LinearMap, kept: Tensor) -> None:
        self.walk, self.path, self.view = walk, str(walk.steps[index].target), view
        self.prior = view.matrices()
        self.kept = kept.to(self.prior.device)
        self.regression: Regression | None = None
        self.norm_index = _norm_after(walk, index, view)
        self.norm: Any = None if self.norm_index is None else walk.module(self.norm_index)
        self.norm_mean: Any = None if self.norm is None else self.norm.get_buffer("running_mean").clone()

    def add(self, index: int, goals: list[Tensor], shortcut: tuple[Shortcut, float] | None) -> None:
        """`goals` has for each batch the source's output, with its shortcut added if there is one."""
        view, inputs = self.view, self.walk.inputs(index)
        rows = max(_ROWS_A_FEATURE * self.prior.shape[1], _LEAST_ROWS)
        positions_an_input = ceil(rows / sum(map(len, goals)))
        for batch, goal, values in zip(inputs, goals, self.walk.batches, strict=True):
            goal = goal.index_select(view.channel_axis, self.kept)
            if shortcut:
                goal = goal - shortcut[0].as_output(self.walk, values, goal.to(batch.dtype), shortcut[1])
            goal = view.by_position(goal)
            positions = torch.randperm(goal.shape[1], device="cpu")[:positions_an_input].to(goal.device)
            features, targets = view.features(batch, positions), view.in_groups(goal[:, positions])
            if self.regression is None:
                has_intercept = view.layer.bias is not None or self.norm is not None
                self.regression = Regression(features, targets, has_intercept)
            self.regression.add(features, targets)

    def solve(self) -> bool:
        if self.regression is None or not (solution := self.regression.solve(self.prior)):
            return False
        matrices, offsets = solution
        self.view.set_matrices(matrices)
        if self.view.layer.bias is not None:
            self.view.layer.bias.copy_(offsets)
        elif self.norm is not None:
            self.norm.running_mean.copy_(self.norm_mean - offsets)
        return True


def _norm_after(walk: Walk, index: int, view: LinearMap) -> int | None:
    """A BatchNorm that reads the layer's channels, if neither has anything else to do."""
    reader, *others = walk.readers[index] or [index]
    if others or not is_batch_norm(walk.module(reader)) or not all(map(walk.is_only_use, (index, reader))):
        return None
    if is_intercepted(view.layer):
        return None
    return reader if view.channel_axis == 1 or walk.inputs(index)[0].ndim == 2 else None


class BranchFit:
    def __init__(self, branch: Subnet, kept_outputs: Callable[[str], Tensor | None]) -> None:
        self.walk, self.kept_outputs = Walk(branch), kept_outputs
        self.layers: dict[str, LayerFit] = {}
        self.norms: dict[int, NormStatistics] = {}
        self.obstacles: dict[str, str] = {}  # why a layer is not fitted, by its path

    def fit_layer(
        self, index: int, goals: list[Tensor], shortcut: tuple[Shortcut, float] | None, is_last_round: bool
    ) -> None:
        path = str(self.walk.steps[index].target)
        if path not in self.layers and path not in self.obstacles:
            self._prepare(index, path)
        if layer := self.layers.get(path):
            layer.add(index, goals, shortcut)
            if not layer.solve():
                self.obstacles[path] = "its regression has no finite solution"
            if is_last_round and index == self.walk.uses(index)[-1]:
                layer.regression = None

    def _prepare(self, index: int, path: str) -> None:
        view, kept = linear_map(self.walk.module(index)), self.kept_outputs(path)
        if any(self.walk.steps[use].target != path for use in self.walk.uses(index)):
            self.obstacles[path] = "its weights are also used outside its own calls"
        elif view is None or kept is None or not view.describes(self.walk.inputs(index)[0][:2]):
            self.obstacles[path] = "it does more than a conv or linear layer"
        elif view.matrices().shape[1] > MOST_FEATURES:
            self.obstacles[path] = f"each of its outputs has over {MOST_FEATURES:,} weights"
        else:
            self.layers[path] = LayerFit(self.walk, index, view, kept)

    def advance(self, index: int) -> None:
        norm: Any = self.walk.module(index)
        if is_batch_norm(norm) and None not in (norm.weight, norm.bias) and self.walk.is_only_use(index):
            self.norms.setdefault(index, NormStatistics(norm)).add(self.walk.inputs(index))
        self.walk.advance(index)

    def prepare_for_training(self, fresh: FreshWeights, source: Subnet) -> None:
        feeders = {layer.norm_index: layer for layer in self.layers.values()}
        for index, statistics in self.norms.items():
            if (layer := feeders.get(index)) is None:
                statistics.adopt()
                continue
            path = f"{layer.path}.weight"
            shape = tuple(layer.view.layer.weight.shape)
            drawn = fresh.draw(path, source.get_parameter(path), shape, layer.view.groups)
            statistics.adopt(rescale(layer.view, drawn.float().square().mean().sqrt().item()))

    def inherited(self) -> dict[str, str]:
        """Each layer whose weights join channels and were not fitted, with the reason."""
        weights = (name for name, p in self.walk.subnet.named_parameters() if p.squeeze().ndim > 1)
        owners = (name.rpartition(".")[0] or name for name in weights)
        unreached = "it is not called as a conv or linear layer of its own in eval mode"
        return {path: unreached for path in owners if path not in self.layers} | self.obstacles
