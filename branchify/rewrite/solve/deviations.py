"""Say where the ensemble differs from what was asked for, and why."""

import re
from collections.abc import Iterator

from torch import nn

from branchify.nn.plan import Deviation
from branchify.nn.programs.operations import expect
from branchify.rewrite.analyse.channels import Channels
from branchify.rewrite.analyse.split import Split
from branchify.rewrite.analyse.whole_modules import kept_whole
from branchify.rewrite.analyse.widths import Width, size_of, spaces_in
from branchify.rewrite.options import Options
from branchify.rewrite.solve.cost_model import Choice
from branchify.rewrite.solve.grouping import Grouping
from branchify.rewrite.solve.scheme import BLOCK, LEGACY_BLOCK
from branchify.rewrite.solve.solver import Problem
from branchify.rewrite.trace.classifier import logits_node
from branchify.rewrite.trace.graphs import Trace
from branchify.rewrite.trace.node_facts import facts


def trace_deviations(trace: Trace, channels: Channels, split: Split) -> Iterator[Deviation]:
    for path in unused_paths(trace):
        yield Deviation(path, "dropped as an auxiliary head or unused layer: the logits do not depend on it")
    last = logits_node(trace.eval_graph)
    if last in channels.ops and re.search("softmax|sigmoid", channels.ops[last].name.lower()):
        reason = f"ends in {channels.ops[last].name}, so the head averages its results and not logits"
        yield Deviation(facts(last).path or "forward", reason)
    for cut in split.cuts:
        for node in cut.tail:
            if node in channels.unknown:
                reason = f"no rule resizes this {channels.unknown[node]}, so its channels keep their width"
                yield Deviation(facts(node).path or "forward", reason)
        shared = {node.target for node in cut.trunk if node.op == "call_module"}
        for node in cut.tail:
            if (
                node.op == "call_module"
                and node.target in shared
                and _has_parameters(trace, str(node.target))
            ):
                yield Deviation(
                    str(node.target), "used on both sides of the split, so each branch has its own"
                )
        for part in (cut.trunk, cut.tail):
            whole = kept_whole(part, channels, trace.skeleton)
            for node in part:
                if node.target is expect and node not in whole and not channels.ops[node].dropped:
                    reason = "its path depends on the input's size; an input that takes another is refused"
                    yield Deviation(facts(node).path or "forward", reason)


def _has_parameters(trace: Trace, path: str) -> bool:
    return bool(list(trace.skeleton.get_submodule(path).parameters()))


def unused_paths(trace: Trace) -> list[str]:
    nodes = [node for graph in trace.graphs for node in graph.nodes]
    used = {str(node.target) for node in nodes if node.op in ("call_module", "get_attr")}
    return list(_unused(trace.skeleton, "", used))


def _unused(module: nn.Module, prefix: str, used: set[str]) -> Iterator[str]:
    """The outermost modules and parameters that no node reads."""
    yield from (
        prefix + name for name, _ in module.named_parameters(recurse=False) if prefix + name not in used
    )
    for name, child in module.named_children():
        path = prefix + name
        if path in used or not list(child.parameters()):
            continue
        inside = {other for other in used if other.startswith(f"{path}.")}
        yield from _unused(child, f"{path}.", inside) if inside else [path]


def layer_deviations(
    part: str, problem: Problem, grouping: Grouping, choice: Choice, groups: int, options: Options
) -> Iterator[Deviation]:
    if groups > 1:
        for path in grouping.mixers:
            yield Deviation(
                f"{part}.{path}", "left dense, because nothing else in its stage mixes the groups"
            )
        if not grouping.grouped:
            yield Deviation(part, "has no layer that can take groups")
    for path, link in problem.connections.items():
        given = choice.groups.get(path, groups)
        inputs, outputs = size_of(link.inputs, choice.sizes), size_of(link.outputs, choice.sizes)
        if given < groups:
            reason = f"fewer groups than asked ({given} of {groups}), as {inputs} -> {outputs} channels allow"
            yield Deviation(f"{part}.{path}", reason)
        if outputs == size_of(link.outputs) or isinstance(link.groups, Width):
            continue
        if part == "trunk" and groups == 1:
            reason = f"narrowed from {size_of(link.outputs)} to {outputs} channels by the paper's rule"
            yield Deviation(f"{part}.{path}", reason)
        is_ours = any(space in problem.stage_of for space in spaces_in(link.outputs))
        count = link.groups * choice.groups.get(path, 1)
        multiple = BLOCK if count > 1 and options.widths != "legacy" else LEGACY_BLOCK
        if options.widths != "paper" and is_ours and outputs // count % multiple:
            reason = f"channels per group are not a multiple of {multiple}: the budget is too tight"
            yield Deviation(f"{part}.{path}", reason)
