"""Pose the trunk and the branches as problems, solve them, and write down the plan."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import fx

from branchify.errors import BranchifyError
from branchify.nn.plan import Cost, LayerPlan, Part, Plan, Stage
from branchify.rewrite.analyse.channels import Channels
from branchify.rewrite.analyse.rules.registry import Connection
from branchify.rewrite.analyse.split import Split, StageNodes
from branchify.rewrite.analyse.tail import affine_tail
from branchify.rewrite.analyse.widths import Space, size_of, spaces_in
from branchify.rewrite.options import Options
from branchify.rewrite.solve.cost_model import Choice, cost_model
from branchify.rewrite.solve.deviations import layer_deviations, trace_deviations
from branchify.rewrite.solve.grouping import choose_grouped, restricted
from branchify.rewrite.solve.refusal import require_parity
from branchify.rewrite.solve.scheme import Scheme
from branchify.rewrite.solve.solver import Problem, Solution, solve_paper, solve_parity
from branchify.rewrite.trace.graphs import Trace


@dataclass(frozen=True)
class SolvedPlan:
    plan: Plan
    solution: Solution
    tail: list[fx.Node]  # of the eval graph, if the branches share one


def decide(
    trace: Trace, channels: Channels, split: Split, options: Options, head: Cost, scheme: Scheme
) -> SolvedPlan:
    share, pointwise = scheme.share, options.widths != "paper"
    trunk_grouping, branch_grouping = (
        choose_grouped(split, channels, trace.skeleton, shared=shared, pointwise=pointwise)
        for shared in (True, False)
    )
    branch_grouping = restricted(branch_grouping, scheme.grouped, channels)
    trunk = _problem(trace, channels, split, trunk_grouping.grouped, shared=True)
    branch = _problem(trace, channels, split, branch_grouping.grouped, shared=False)
    after_split = branch.model.cost(Choice())
    tail = affine_tail(trace, split, channels) if scheme.shares_tail else []
    tail_layers = _layer_plans(dict(_connections(tail, channels)), Choice())
    tail_part = Part(1, tail_layers, cost_model(tail, channels, trace.skeleton).cost(Choice()))
    if tail:
        branch = _without_tail(branch, tail, trace, channels, split)
    once = head + tail_part.cost

    # Parameters that the trace never reaches, such as auxiliary heads, are part of the source's cost too.
    source = trunk.model.cost(Choice()) + after_split
    source = replace(source, params=sum(parameter.numel() for parameter in trace.skeleton.parameters()))
    # One plain branch is the source itself, even if that leaves its auxiliary heads' parameters unspent.
    if options.is_source:
        solution = Solution(Choice(), (Choice(),))
    elif options.widths == "paper":
        solution = solve_paper(trunk, branch, options.shared_groups, options.groups)
    else:
        own = branch.model.cost(Choice())
        unspent = once + Cost(round((1 - share) * own.params), round((1 - share) * own.macs))
        budget = Cost(source.params - unspent.params, source.macs - unspent.macs)
        solution = solve_parity(
            trunk, branch, options.shared_groups, options.groups, budget, options.tolerance, scheme.block
        )

    solution = replace(solution, branches=_with_starts(solution.branches, channels))
    shared = _part(trunk, solution.trunk, options.shared_groups)
    branches = tuple(_part(branch, *pair) for pair in zip(solution.branches, options.groups, strict=True))
    deviations = [
        *trace_deviations(trace, channels, split),
        *layer_deviations("trunk", trunk, trunk_grouping, solution.trunk, options.shared_groups, options),
    ]
    for index, (choice, groups) in enumerate(zip(solution.branches, options.groups, strict=True)):
        deviations += layer_deviations(f"branches.{index}", branch, branch_grouping, choice, groups, options)
    plan = Plan(
        split=split.name,
        input_size=trace.input_size,
        widths="parity" if options.widths == "legacy" else options.widths,
        head=options.head,
        tolerance=options.tolerance,
        source=source,
        ensemble=sum((part.cost for part in branches), shared.cost + once),
        stages=tuple(_stage(stage, trace, channels) for stage in split.stages),
        trunk=shared,
        branches=branches,
        deviations=tuple(dict.fromkeys(deviations)),
        init=options.init,
        tail=tail_part if tail else None,
    )
    if options.widths != "paper" and share == 1 and not options.is_source:
        require_parity(plan, branch, trace, channels, split)
    return SolvedPlan(plan, solution, tail)


def _with_starts(branches: tuple[Choice, ...], channels: Channels) -> tuple[Choice, ...]:
    """The branches' parts of a divided shortcut lie end to end, as far as it has channels."""
    starts: list[dict[Space, int]] = [{} for _ in branches]
    for space in spaces_in([width for _, width in channels.divided.values()]):
        taken = 0
        for choice, own in zip(branches, starts, strict=True):
            size = choice.sizes.get(space, space.size)
            if size > space.size:
                raise BranchifyError("A branch cannot be wider than the shortcut that it takes a part of.")
            own[space] = min(taken, space.size - size)
            taken += size
    return tuple(replace(choice, starts=own) for choice, own in zip(branches, starts, strict=True))


def _connections(nodes: list[fx.Node], channels: Channels) -> Iterator[tuple[str, Connection]]:
    for node in nodes:
        layer = channels.layers.get(str(node.target)) if node.op == "call_module" else None
        if layer and layer.connection:
            yield str(node.target), layer.connection


def _problem(trace: Trace, channels: Channels, split: Split, grouped: list[str], *, shared: bool) -> Problem:
    eval_nodes, train_nodes = (cut.trunk if shared else cut.tail for cut in split.cuts)
    # A space belongs to the stage that first makes it, so the trunk's stay the trunk's inside a branch.
    first_stage: dict[Space, int] = {}
    for index, stage in enumerate(split.stages):
        for space in spaces_in([channels.values[node] for node in stage.nodes if node in channels.macs]):
            first_stage.setdefault(space, index)
    for space in spaces_in([channels.values[node] for node in split.train_cut.tail if node in channels.macs]):
        first_stage.setdefault(space, len(split.stages) - 1)  # of a head that runs only in training
    in_trunk = set(spaces_in([channels.values[node] for cut in split.cuts for node in cut.trunk]))
    stage_of = {
        space: index
        for space, index in first_stage.items()
        if not space.fixed and split.stages[index].shared == shared == (space in in_trunk)
    }
    model = cost_model(eval_nodes, channels, trace.skeleton, train_nodes)
    return Problem(model, stage_of, dict(_connections(eval_nodes + train_nodes, channels)), grouped)


def _without_tail(
    branch: Problem, tail: list[fx.Node], trace: Trace, channels: Channels, split: Split
) -> Problem:
    """A branch pays nothing for the tail, and must hand it features of the source's width."""
    links = dict(_connections(tail, channels))
    read = spaces_in([link.inputs for link in links.values()])
    own, own_in_training = ([node for node in cut.tail if node.target not in links] for cut in split.cuts)
    return Problem(
        cost_model(own, channels, trace.skeleton, own_in_training),
        {space: stage for space, stage in branch.stage_of.items() if space not in read},
        {path: link for path, link in branch.connections.items() if path not in links},
        branch.grouped,
    )


def _layer_plans(connections: dict[str, Connection], choice: Choice) -> tuple[LayerPlan, ...]:
    return tuple(
        LayerPlan(
            path,
            size_of(link.inputs, choice.sizes),
            size_of(link.outputs, choice.sizes),
            size_of(link.groups, choice.sizes) * choice.groups.get(path, 1),
        )
        for path, link in connections.items()
    )


def _part(problem: Problem, choice: Choice, groups: int) -> Part:
    return Part(groups, _layer_plans(dict(problem.connections), choice), problem.model.cost(choice))


def _stage(stage: StageNodes, trace: Trace, channels: Channels) -> Stage:
    used = (str(node.target) for node in stage.nodes if node.op in ("call_module", "get_attr"))
    return Stage(
        stage.name,
        stage.shared,
        tuple(dict.fromkeys(used)),
        _layer_plans(dict(_connections(stage.nodes, channels)), Choice()),
        cost_model(stage.nodes, channels, trace.skeleton).cost(Choice()),
    )
