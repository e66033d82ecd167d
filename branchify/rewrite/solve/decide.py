"""Pose the trunk and the branches as problems, solve them, and write down the plan."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import fx

from branchify.nn.plan import Cost, LayerPlan, Part, Plan, Stage
from branchify.rewrite.analyse.channels import Channels
from branchify.rewrite.analyse.rules.registry import Connection
from branchify.rewrite.analyse.split import Split, StageNodes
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

    # Parameters that the trace never reaches, such as auxiliary heads, are part of the source's cost too.
    source = trunk.model.cost(Choice()) + branch.model.cost(Choice())
    source = replace(source, params=sum(parameter.numel() for parameter in trace.skeleton.parameters()))
    # One plain branch is the source itself, even if that leaves its auxiliary heads' parameters unspent.
    is_source = options.groups == (1,) and options.shared_groups == 1 and options.head == "mean"
    if is_source:
        solution = Solution(Choice(), (Choice(),))
    elif options.widths == "paper":
        solution = solve_paper(trunk, branch, options.shared_groups, options.groups)
    else:
        tail = branch.model.cost(Choice())
        unspent = head + Cost(round((1 - share) * tail.params), round((1 - share) * tail.macs))
        budget = Cost(source.params - unspent.params, source.macs - unspent.macs)
        solution = solve_parity(
            trunk, branch, options.shared_groups, options.groups, budget, options.tolerance, scheme.block
        )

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
        ensemble=sum((part.cost for part in branches), shared.cost + head),
        stages=tuple(_stage(stage, trace, channels) for stage in split.stages),
        trunk=shared,
        branches=branches,
        deviations=tuple(dict.fromkeys(deviations)),
    )
    if options.widths != "paper" and share == 1 and not is_source:
        require_parity(plan, branch, trace, channels, split)
    return SolvedPlan(plan, solution)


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
