"""Fit one layer in all the branches, to the values that the source has on the channels that each kept."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import torch
from torch import Tensor

from branchify.rewrite.build.inherit import InheritedWeights
from branchify.rewrite.fit.linear_maps import LinearMap, linear_map
from branchify.rewrite.fit.norms import norm_after
from branchify.rewrite.fit.regression import Regression
from branchify.rewrite.fit.shortcuts import Shortcut, find_shortcut
from branchify.rewrite.fit.together import JointRegression, deal
from branchify.rewrite.fit.walk import Walk

MOST_FEATURES = 8192  # a regression holds their square
_ROWS_A_FEATURE, _LEAST_ROWS = 16, 16_384  # in a round; positions beyond that add time and little else
_MOST_JOINT_GROUPS = 8
# How much the error of the branches' mean weighs, against that of each alone. After the last layer the mean
# is all that counts. Before it, an activation meets each branch's own error.
_TOGETHER_AT_THE_END, _TOGETHER_BEFORE = 0.97, 0.6


class BranchLayer:
    """One branch's copy of the layer, or the one copy that several share."""

    def __init__(self, walks: list[Walk], index: int, view: LinearMap, kept: tuple[Tensor, Tensor]) -> None:
        self.walks, self.view, self.prior = walks, view, view.matrices()
        self.kept_inputs, self.kept = kept[0], kept[1].to(self.prior.device)
        self.regression: Regression | None = None
        norm = norm_after(walks[0], index, view)
        self.norm: Any = None if norm is None else walks[0].module(norm)
        self.norm_mean: Any = None if self.norm is None else self.norm.get_buffer("running_mean").clone()
        self.has_intercept = view.layer.bias is not None or self.norm is not None

    def inputs(self, index: int, batch: int) -> Tensor:
        own = [walk.inputs(index)[batch] for walk in self.walks]
        return own[0] if len(own) == 1 else torch.stack(own).mean(0)

    def target(self, goal: Tensor, batch: int, shortcut: tuple[Shortcut, float] | None) -> Tensor:
        """`goal` is the source's output, with its shortcut added if there is one."""
        goal = goal.index_select(self.view.channel_axis, self.kept)
        if not shortcut:
            return goal
        walk, like = self.walks[0], goal.to(self.view.layer.weight.dtype)
        return goal - shortcut[0].as_output(walk, walk.batches[batch], like, shortcut[1])

    def set(self, matrices: Tensor) -> None:
        assert self.regression
        self.view.set_matrices(matrices)
        offsets = self.regression.offsets(self.view.matrices())
        if self.view.layer.bias is not None:
            self.view.layer.bias.copy_(offsets)
        elif self.norm is not None:
            self.norm.running_mean.copy_(self.norm_mean - offsets)


class LayerFit:
    """It is fed what the branches have made so far, so it also corrects the errors of earlier layers.

    A layer that is called several times is fitted to all of its calls together.
    """

    def __init__(
        self,
        source: Walk,
        original: LinearMap,
        branches: Sequence[Walk],
        inherited: Sequence[InheritedWeights],
        index: int,
    ) -> None:
        """The source has just run the layer, and the branches are about to."""
        self.source, self.original, self.copies = source, original, list[BranchLayer]()
        self.obstacle: str | None = None  # why a copy keeps its inherited weights
        path = str(source.steps[index].target)
        for layer in dict.fromkeys(walk.module(index) for walk in branches):
            walks = [walk for walk in branches if walk.module(index) is layer]
            view, kept = linear_map(layer), inherited[branches.index(walks[0])].kept_channels(path)
            if any(source.steps[use].target != path for use in source.uses(index)):
                self.obstacle = "its weights are also used outside its own calls"
            elif view is None or kept is None or not view.describes(walks[0].inputs(index)[0][:2]):
                self.obstacle = "it does more than a conv or linear layer"
            elif not self._is_exact(copy := BranchLayer(walks, index, view, kept), index):
                if copy.prior.shape[1] > MOST_FEATURES:
                    self.obstacle = f"each of its outputs has over {MOST_FEATURES:,} weights"
                else:
                    self.copies.append(copy)
        self.joint = self._joint(index) if len(self.copies) == len(branches) > 1 else None

    def _is_exact(self, copy: BranchLayer, index: int) -> bool:
        """A dense layer that reads the trunk has the source's values already, and so may its shortcut."""
        shortcut = find_shortcut(self.source, index)
        target = copy.target(self._goal(index, 0, shortcut), 0, shortcut)
        error = (copy.view.layer(copy.inputs(index, 0)) - target).norm()
        return self.source.is_only_use(index) and bool(error < 1e-4 * target.norm())

    def _goal(self, index: int, batch: int, shortcut: tuple[Shortcut, float] | None) -> Tensor:
        values = self.source.batches[batch]
        goal: Tensor = values[index]
        return goal + shortcut[0].as_output(self.source, values, goal, shortcut[1]) if shortcut else goal

    def _joint(self, index: int) -> JointRegression | None:
        """Errors can cancel where every branch has the same outputs."""
        first = self.copies[0]
        is_alike = all(torch.equal(copy.kept, first.kept) for copy in self.copies)
        features = sum(copy.view.groups * copy.prior.shape[1] for copy in self.copies)
        groups = max(copy.view.groups for copy in self.copies)
        if not is_alike or features > MOST_FEATURES or groups > _MOST_JOINT_GROUPS:
            return None
        together = (
            _TOGETHER_BEFORE
            if self.source.feeds_a_layer(index) or find_shortcut(self.source, index)
            else _TOGETHER_AT_THE_END
        )
        return JointRegression(together, first.has_intercept) if together else None

    def add(self, index: int) -> None:
        if not self.copies:
            return
        source, shortcut = self.source, find_shortcut(self.source, index)
        rows = max(_ROWS_A_FEATURE * max(copy.prior.shape[1] for copy in self.copies), _LEAST_ROWS)
        positions_an_input = ceil(rows / sum(len(values[index]) for values in source.batches))
        for batch in range(len(source.batches)):
            goal = self._goal(index, batch, shortcut)
            count = self.copies[0].view.by_position(goal).shape[1]
            positions = torch.randperm(count, device="cpu")[:positions_an_input].to(goal.device)
            features, targets = [], []
            for copy in self.copies:
                view, target = copy.view, copy.target(goal, batch, shortcut)
                features.append(view.features(copy.inputs(index, batch), positions))
                targets.append(view.in_groups(view.by_position(target)[:, positions]))
                copy.regression = copy.regression or Regression(features[-1], targets[-1], copy.has_intercept)
                copy.regression.add(features[-1], targets[-1])
            if self.joint:
                self.joint.add(features, targets)

    def solve(self) -> None:
        alone = [copy.regression.solve(copy.prior) for copy in self.copies if copy.regression]
        solved = [matrices for matrices in alone if matrices is not None]
        if len(solved) < len(alone):
            self.obstacle = "its regression has no finite solution"
            return
        if self.joint:
            original = torch.block_diag(*self.original.matrices())[:, self.copies[0].kept]
            solved = self.joint.solve(
                solved, deal(original, [copy.kept_inputs for copy in self.copies], solved)
            )
        for copy, matrices in zip(self.copies, solved, strict=True):
            copy.set(matrices)

    def release(self) -> None:
        """Free the sums."""
        self.copies, self.joint = [], None
