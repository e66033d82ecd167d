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
from branchify.rewrite.analyse.split import Split, block_starts, middle_of, module_before, weights_from
from branchify.rewrite.analyse.split import split as split_trace
from branchify.rewrite.analyse.tail import affine_tail
from branchify.rewrite.options import Options
from branchify.rewrite.solve.cost_model import Choice, cost_model
from branchify.rewrite.solve.decide import SolvedPlan, decide
from branchify.rewrite.solve.scheme import BLOCK, LEGACY_BLOCK, Scheme
from branchify.rewrite.trace.graphs import Trace
from branchify.rewrite.trace.node_facts import facts, module_of, tensors_in

# A last stage with less of the parameters than this is too little of an ensemble to be chosen for speed.
LEAST_BRANCHED_PARAMETERS = 0.25
LEAST_FITTED_SHARE = 0.1  # a fit may stop at less than that, to keep what the source has learned
DEAR_CLASSIFIER = 0.04  # with more of the parameters, copies of it would squeeze the features
_CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)


class Planner:
    def __init__(self, trace: Trace, options: Options) -> None:
        self._trace, self._options = trace, options
        self._first = split_trace(trace, options.split)
        self.gives_features = options.is_part or self._first.gives_features
        pixels = pixels_to_combine(trace, options.head, self.gives_features)
        self._head = head_cost(options.head, len(options.groups), trace.classes, pixels)
        self._block = LEGACY_BLOCK if options.widths == "legacy" else BLOCK
        self._analyses, self.decide = cache(self._analysed), cache(self._decide)
        self.try_to_decide = cache(self._try_to_decide)

    def analysed(self, scheme: Scheme) -> tuple[Split, Channels]:
        return self._analyses(scheme.split, scheme.divides_shortcuts)

    def _analysed(self, name: str, divides_shortcuts: bool) -> tuple[Split, Channels]:
        split = self._first if name == self._first.name else split_trace(self._trace, name)
        return split, analyse(self._trace, split, divides_shortcuts)

    def _decide(self, scheme: Scheme) -> SolvedPlan:
        split, channels = self.analysed(scheme)
        return decide(self._trace, channels, split, self._options, self._head, scheme)

    def _try_to_decide(self, scheme: Scheme) -> SolvedPlan | None:
        try:
            return self.decide(scheme)
        except BranchifyError:
            return None

    def default(self) -> Scheme:
        """A backbone's outputs keep their width in every branch, which only an earlier split may afford."""
        usual = self._usual()
        if not self._first.gives_features or self._options.split is not None or self.try_to_decide(usual):
            return usual
        earlier = [stage.name for stage in self._first.stages[1:] if stage.shared][::-1]
        others = (replace(usual, split=name) for name in earlier)
        return next(filter(self.try_to_decide, others), usual)

    def _usual(self) -> Scheme:
        """The last stage alone is branched where that serves better than two, and the budget allows it."""
        usual, stages = Scheme(self._first.name, self._block), self._branched_stages()
        if self._options.split is not None:
            return self._scheme_at(usual.split)
        if self._first.is_dense or not stages:
            return usual
        if self._options.widths in ("paper", "legacy") or not self._is_bound_by_memory():
            return usual
        for split in (stages[-1], *module_before(self._trace, stages[-1], self._first.name)):
            late = replace(usual, split=split)
            if (decision := self.try_to_decide(late)) and _branches_enough(decision.plan):
                return late
        return usual

    def ladder(self) -> tuple[list[Scheme], int]:
        """The splits that a fit may try, from the latest to the earliest, and the one to try first.

        That is the latest that branches a tenth of the parameters. Before it come the stages, and between
        those a block wherever the branched layers have grown by half.
        """
        weights = weights_from(self._trace, block_starts(self._trace, self._first.name))
        least = LEAST_FITTED_SHARE * sum(parameter.numel() for parameter in self._trace.skeleton.parameters())
        rungs, first = list[Scheme](), None
        for split in reversed(weights):
            if first is None:  # of the splits that branch too little, the latest is enough to fall back on
                is_wanted = not rungs or weights[split] >= least
            else:
                is_wanted = self._is_next_rung(split, rungs[-1].split, weights)
            decision = is_wanted and self.try_to_decide(scheme := self._scheme_at(split))
            if not decision or _has_whole_copies(decision.plan):
                continue
            if first is None and decision.plan.branched_share >= LEAST_FITTED_SHARE:
                rungs = rungs[:1]
                first = len(rungs)
            rungs.append(scheme)
        return rungs or [self.default()], max(len(rungs) - 1, 0) if first is None else first

    def _is_next_rung(self, split: str, last: str, weights: dict[str, int]) -> bool:
        stages = self._branched_stages()
        is_near_a_stage = any(
            weights[split] < weights.get(stage, 0) < 1.3 * weights[split] for stage in stages
        )
        return split in stages or (weights[split] >= 1.5 * weights[last] and not is_near_a_stage)

    def last_stage_in(self, schemes: list[Scheme]) -> Scheme:
        """The first of them that starts at a stage, or else the last."""
        return next((scheme for scheme in schemes if scheme.split in self._branched_stages()), schemes[-1])

    def _scheme_at(self, name: str) -> Scheme:
        """Each branch has a classifier of its own, unless that breaks the budget or would starve a fit."""
        own, options = Scheme(name, self._block), self._options
        if len(options.groups) == 1 or options.widths in ("paper", "legacy"):
            return own
        # A learned head reads every branch's logits, so a shared classifier would save it no MACs.
        shared = [replace(own, shares_tail=True)] if options.head == "mean" else []
        divided = replace(own, divides_shortcuts=True)
        is_dear = options.init == "fit" and self._classifier_share(own) > DEAR_CLASSIFIER
        for scheme in [*shared, own, divided] if is_dear else [own, divided, *shared]:
            if (scheme is not divided or self.analysed(scheme)[1].divided) and self.try_to_decide(scheme):
                return scheme
        return own

    def _classifier_share(self, scheme: Scheme) -> float:
        """Of the parameters after the split."""
        split, channels = self.analysed(scheme)
        tail, whole = (
            cost_model(nodes, channels, self._trace.skeleton).cost(Choice()).params
            for nodes in (affine_tail(self._trace, split, channels), split.eval_cut.tail)
        )
        return tail / max(whole, 1)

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
        split, channels = self.analysed(Scheme(self._first.name))
        tail = split.eval_cut.tail
        computed = sum(_values(node) for node in tail if node in channels.macs)
        copied = sum(_values(node) for node in tail if node.target in _CONCATENATIONS)
        return copied > computed or any(_is_depthwise(node, self._trace.skeleton) for node in tail)


def _has_whole_copies(plan: Plan) -> bool:
    """The tolerance can pay for a few small layers in every branch, and such branches would not differ."""
    shared = plan.trunk.cost.params + (plan.tail.cost.params if plan.tail else 0)
    return plan.ensemble.params - shared > 1.5 * (plan.source.params - shared)


def _branches_enough(plan: Plan) -> bool:
    return 1 - plan.trunk.cost.params / plan.source.params >= LEAST_BRANCHED_PARAMETERS


def _values(node: fx.Node) -> int:
    return sum(tensor.numel() for tensor in tensors_in(facts(node).value))


def _is_depthwise(node: fx.Node, skeleton: nn.Module) -> bool:
    layer = module_of(node, skeleton)
    return 1 < getattr(layer, "groups", 1) == getattr(layer, "in_channels", None)
