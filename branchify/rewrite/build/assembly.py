"""Put a whole ensemble together, from a plan and a way to start its branches."""

from torch import Tensor, nn

from branchify._utils.dry_run import RunFailed, dry_run
from branchify._utils.introspect import first_weight
from branchify.errors import BranchifyError
from branchify.nn.ensemble import Ensemble
from branchify.nn.heads import make_head, weigh_equally
from branchify.rewrite.analyse.widths import Space
from branchify.rewrite.build.behaviour import keep_behaviour
from branchify.rewrite.build.builder import Builder, share_tail
from branchify.rewrite.build.inherit import Inheritance, InheritedWeights
from branchify.rewrite.build.initialise import FreshWeights
from branchify.rewrite.build.kinds import Kind
from branchify.rewrite.solve.planner import Planner
from branchify.rewrite.solve.scheme import Scheme
from branchify.rewrite.trace.graphs import Trace


class Assembler:
    """A source, traced and analysed, from which ensembles of any plan can be built."""

    def __init__(self, source: nn.Module, trace: Trace, planner: Planner) -> None:
        self.source, self.trace, self.planner = source, trace, planner
        self.fresh, self.kind = FreshWeights(source), Kind(source, trace, planner.gives_features)

    def builder(self, scheme: Scheme) -> Builder:
        split, channels = self.planner.analysed(scheme)
        return Builder(self.source, self.trace, channels, split, self.fresh)

    def inherit(
        self, scheme: Scheme, importance: dict[Space, Tensor] | None = None
    ) -> list[InheritedWeights]:
        """Each branch's selection of the source's weights. A fit gives the `importance` that it measured."""
        solution, (split, channels) = (
            self.planner.decide(scheme).solution,
            self.planner.analysed(scheme),
        )
        inheritance = Inheritance(self.source, channels, split, self.fresh, importance)
        return inheritance.branches(solution.branches, solution.trunk)

    def assemble(self, scheme: Scheme, inherited: list[InheritedWeights] | None = None) -> Ensemble:
        """Without `inherited` weights the branches get fresh ones."""
        source, classes, builder = self.source, self.trace.classes, self.builder(scheme)
        decision, weight = self.planner.decide(scheme), first_weight(source)
        plan, solution = decision.plan, decision.solution
        draws = [weights.draw for weights in inherited] if inherited else [self.fresh.draw] * plan.n
        trunk = builder.trunk(solution.trunk, regrouped=plan.trunk.groups > 1)
        head = make_head(plan.head, plan.n, classes).to(weight.device, weight.dtype)
        branches = list(map(builder.branch, solution.branches, draws))
        if decision.tail:
            share_tail(branches, decision.tail)
        if plan.init == "fit":
            weigh_equally(head)
        ensemble = self.kind.ensemble(trunk, branches, head, plan)
        _require_that_it_runs(ensemble)
        return ensemble

    def finish(self, ensemble: Ensemble) -> Ensemble:
        """Give it the source's hooks, modes and frozen layers."""
        ensemble.train(self.source.training)
        keep_behaviour(ensemble, self.source, self.trace, is_fresh=ensemble.plan.init == "fresh")
        return ensemble


def _require_that_it_runs(ensemble: Ensemble) -> None:
    """A subclass of a known layer can hold a width where its rule does not look."""
    try:
        dry_run(ensemble, ensemble.plan.input_size, lambda model, image: model(image))
    except RunFailed as failure:
        if isinstance(failure.__cause__, BranchifyError):
            # A guard objects, and only the batch size differs from the trace's.
            raise BranchifyError(
                "The model's path depends on its batch size, as with int(len(x)) or a loop over the images. "
                "Treat the batch as one tensor, or move that code into a small module."
            ) from failure.__cause__
        raise BranchifyError(
            f"The ensemble does not run once resized: {failure}. That layer probably ignores its groups, or "
            "holds a channel count in an attribute of its own: describe it with branchify.register_rule, or "
            "split after it."
        ) from failure.__cause__
