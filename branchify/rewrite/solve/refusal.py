"""Refuse a plan that misses its budget, and name the layer that is the cause."""

from torch import fx

from branchify.errors import BranchifyError
from branchify.nn.plan import Cost, Plan
from branchify.rewrite.analyse.channels import REPARAMETRISED, Channels
from branchify.rewrite.analyse.rules.registry import Op
from branchify.rewrite.analyse.split import Split
from branchify.rewrite.analyse.widths import Width, size_of, spaces_in
from branchify.rewrite.solve.cost_model import Choice, Term
from branchify.rewrite.solve.deviations import unused_paths
from branchify.rewrite.solve.solver import Problem
from branchify.rewrite.trace.graphs import BATCH, Trace
from branchify.rewrite.trace.node_facts import facts

# With less than this share of a branch's budget beyond narrowing, no layer is to blame.
_PINNED_SHARE = 0.3


def require_parity(plan: Plan, branch: Problem, trace: Trace, channels: Channels, split: Split) -> None:
    params, macs = plan.ensemble.params / plan.source.params, plan.ensemble.macs / plan.source.macs
    if max(abs(params - 1), abs(macs - 1)) <= plan.tolerance:
        return
    causes = [
        _unused_layers(plan, branch, trace),
        _pinned_layer(plan, branch, channels, split),
        _layers_without_a_rule(channels, split),
    ]
    cause = (
        " ".join(filter(None, causes)) or "The branched layers are too few or too narrow to divide finely."
    )
    raise BranchifyError(
        f"The budget cannot be met with {plan.n} branches from {plan.split}: the nearest widths give "
        f"{params:.4f}x parameters and {macs:.4f}x MACs, against a tolerance of {plan.tolerance:g}. {cause} "
        "Try fewer branches or groups, an earlier split, or a larger tolerance."
    )


def _unused_layers(plan: Plan, branch: Problem, trace: Trace) -> str | None:
    """They count as the source's parameters, which the branches then have to spend at no cost in MACs."""
    paths = unused_paths(trace)
    inside = tuple(f"{path}." for path in paths)
    unused = sum(p.numel() for name, p in trace.skeleton.named_parameters() if f"{name}.".startswith(inside))
    if unused < _PINNED_SHARE * branch.model.cost(Choice()).params:
        return None
    return (
        f"The outputs do not depend on {unused / plan.source.params:.0%} of the source's parameters, in "
        f"{', '.join(paths[:5])}: replace those layers with nn.Identity()."
    )


def _layers_without_a_rule(channels: Channels, split: Split) -> str | None:
    unknown = dict.fromkeys(channels.unknown[n] for n in split.eval_cut.tail if n in channels.unknown)
    if not unknown:
        return None
    if any(name.endswith(REPARAMETRISED) for name in unknown):
        return (
            f"No rule resizes {', '.join(unknown)}. Make such weights plain with remove_parametrizations, "
            "remove_weight_norm or prune.remove from torch.nn.utils, and apply it again to the ensemble."
        )
    return (
        f"No rule resizes {', '.join(unknown)}, so the channels there keep their width; "
        "branchify.register_rule adds one."
    )


def _pinned_layer(plan: Plan, branch: Problem, channels: Channels, split: Split) -> str | None:
    """The layer that costs most when every width that can change is as narrow as can be."""
    narrowest = Choice(dict.fromkeys(branch.stage_of, 1))
    budget = Cost(
        max(plan.source.params - plan.trunk.cost.params, 1) // plan.n + 1,
        max(plan.source.macs - plan.trunk.cost.macs, 1) // plan.n + 1,
    )
    floor = branch.model.cost(narrowest)
    if max(floor.params / budget.params, floor.macs / budget.macs) < _PINNED_SHARE:
        return None

    def share(node: fx.Node) -> float:
        layer = channels.layers.get(str(node.target))
        weights = Term(layer.tensors.get("weight", (0,))).value(narrowest) if layer else 0
        return max(weights / budget.params, Term(channels.macs[node]).value(narrowest) / BATCH / budget.macs)

    node = max((node for node in split.eval_cut.tail if node in channels.macs), key=share)
    place = facts(node).path or "forward"
    if node not in channels.ops:
        return f"Every branch holds the whole of {place}."
    op = channels.ops[node]
    link = op.layer and op.layer.connection
    kind = "depthwise conv" if link and 1 < size_of(link.groups) == size_of(link.inputs) else op.name
    return (
        f"The {kind} at {place} keeps its width in every branch: {_why_pinned(op, branch, split, channels)}."
    )


def _why_pinned(op: Op, branch: Problem, split: Split, channels: Channels) -> str:
    from_trunk = set(spaces_in([channels.values[node] for node in split.eval_cut.crossing]))
    widths = [dim for dim in op.mac_factors if isinstance(dim, Width)]
    link = op.layer and op.layer.connection
    reasons = []
    for space in spaces_in([link.inputs, link.outputs] if link else widths):
        if space in from_trunk:
            reasons.append("the trunk, whose channels run on into it")
        elif space not in branch.stage_of and space.fixed_by:
            reasons.append(space.fixed_by)
    if not reasons:
        return "it cannot be narrower than its groups"
    return f"its channels are set by {' and by '.join(list(dict.fromkeys(reasons))[:3])}"
