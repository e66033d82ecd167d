"""The plans that one trace allows, and the one that it gets by default."""

from dataclasses import replace
from functools import cache

import torch
from torch import fx, nn

from branchify.errors import BranchifyError
from branchify.nn.heads import head_cost
from branchify.nn.plan import Plan
from branchify.rewrite.analyse.channels import Channels, analyse
from branchify.rewrite.analyse.predictions import pixels_to_combine
from branchify.rewrite.analyse.split import Split, middle_of, module_before
from branchify.rewrite.analyse.split import split as split_trace
from branchify.rewrite.options import Options
from branchify.rewrite.solve.decide import SolvedPlan, decide
from branchify.rewrite.solve.scheme import BLOCK, LEGACY_BLOCK, Scheme
from branchify.rewrite.trace.graphs import Trace
from branchify.rewrite.trace.node_facts import facts, module_of, tensors_in

# A last stage with less of the parameters than this is too little of an ensemble to be chosen for speed.
LEAST_BRANCHED_PARAMETERS = 0.25
_CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)


class Planner:
    def __init__(self, trace: Trace, options: Options) -> None:
        self._trace, self._options = trace, options
        pixels = pixels_to_combine(trace, options.head)
        self._head = head_cost(options.head, len(options.groups), trace.classes, pixels)
        self._first = split_trace(trace, options.split)
        self.analysed, self.decide = cache(self._analysed), cache(self._decide)

    def _analysed(self, name: str) -> tuple[Split, Channels]:
        split = self._first if name == self._first.name else split_trace(self._trace, name)
        return split, analyse(self._trace, split)

    def _decide(self, scheme: Scheme) -> SolvedPlan:
        split, channels = self.analysed(scheme.split)
        return decide(self._trace, channels, split, self._options, self._head, scheme)

    def try_to_decide(self, scheme: Scheme) -> SolvedPlan | None:
        try:
            return self.decide(scheme)
        except BranchifyError:
            return None

    def default(self) -> Scheme:
        """The last stage alone is branched where that serves better than two, and the budget allows it."""
        widths, stages = self._options.widths, self._branched_stages()
        usual = Scheme(self._first.name, LEGACY_BLOCK if widths == "legacy" else BLOCK)
        if self._options.split is not None or self._first.is_dense or not stages:
            return usual
        is_fit = self._options.init == "fit"  # a fit is closest when few layers change
        if not is_fit and (widths in ("paper", "legacy") or not self._is_bound_by_memory()):
            return usual
        for split in (stages[-1], *module_before(self._trace, stages[-1], self._first.name)):
            late = replace(usual, split=split)
            if (decision := self.try_to_decide(late)) and (is_fit or _branches_enough(decision.plan)):
                return late
        return usual

    def later_splits(self, name: str) -> list[str]:
        """The stages after a split, then the middle of the last. None if the user chose the split."""
        if self._options.split is not None:
            return []
        stages = self._branched_stages()
        later = stages[stages.index(name) + 1 :] if name in stages else stages[-1:]
        if self._first.is_dense or not stages:
            return later[:2]
        return later + middle_of(self._trace, stages[-1])

    def _branched_stages(self) -> list[str]:
        return [stage.name for stage in self._first.stages if not stage.shared and stage.name != "classifier"]

    def _is_bound_by_memory(self) -> bool:
        """At equal MACs, N branches hold about sqrt(N) times the activations.

        Depthwise convs spend their time on those, and so does a network that joins its maps again and again.
        """
        split, channels = self.analysed(self._first.name)
        tail = split.eval_cut.tail
        computed = sum(_values(node) for node in tail if node in channels.macs)
        copied = sum(_values(node) for node in tail if node.target in _CONCATENATIONS)
        return copied > computed or any(_is_depthwise(node, self._trace.skeleton) for node in tail)


def _branches_enough(plan: Plan) -> bool:
    return 1 - plan.trunk.cost.params / plan.source.params >= LEAST_BRANCHED_PARAMETERS


def _values(node: fx.Node) -> int:
    return sum(tensor.numel() for tensor in tensors_in(facts(node).value))


def _is_depthwise(node: fx.Node, skeleton: nn.Module) -> bool:
    layer = module_of(node, skeleton)
    return 1 < getattr(layer, "groups", 1) == getattr(layer, "in_channels", None)
