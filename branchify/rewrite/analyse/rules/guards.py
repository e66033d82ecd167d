"""The rule for a size that Python read while tracing, and that a guard checks on later runs."""

from itertools import takewhile
from typing import Any

from torch import fx
from torch.fx.node import map_aggregate

from branchify.rewrite.analyse.rules.pointwise import channel_counts_in
from branchify.rewrite.analyse.rules.registry import Derived, Op, operation_name, rule
from branchify.rewrite.analyse.widths import Width, fix
from branchify.rewrite.trace.node_facts import facts

# Their rules put a branch's widths in place of literal ones.
_REWRITE_LITERALS = ("view", "reshape", "split", "getitem", "setitem")


@rule("expect")
def guard(op: Op) -> None:
    counts = channel_counts_in(op.symbolic(op.args[0]))
    if isinstance(op.args[1], bool):
        # A branch follows the source's path at the source's width, whatever its own.
        op.dropped = bool(counts)
    elif _counts_only_channels(op, op.node.all_input_nodes[0]) and _only_cuts_channels(op.node, op.args[1]):
        # As `int(c / 2)` in a channel shuffle, which is then no different from a literal.
        op.dropped = True
    else:
        fix(counts)


def _counts_only_channels(op: Op, number: fx.Node) -> bool:
    value = op.symbolic(number)
    if isinstance(value, Derived) and operation_name(number) not in ("numel", "nelement"):
        return all(_counts_only_channels(op, source) for source in number.all_input_nodes)
    return isinstance(value, Width)


def _only_cuts_channels(guard: fx.Node, number: object) -> bool:
    """Whether the rest of the block uses the number, and for nothing but reshapes and slices."""
    block = facts(guard).calls[-1]
    nodes = list(guard.graph.nodes)
    later = takewhile(lambda node: block in facts(node).calls, nodes[nodes.index(guard) + 1 :])
    users = {operation_name(node) for node in later if _takes(node, number)} - {"expect"}
    return bool(users) and users <= set(_REWRITE_LITERALS)


def _takes(node: fx.Node, number: object) -> bool:
    """Axes and indices are small numbers too, and count for nothing here."""
    if operation_name(node) in ("transpose", "permute", "size", "cat", "chunk"):
        return False
    literals: list[Any] = []
    map_aggregate((node.args, node.kwargs), literals.append)
    return any(type(literal) in (int, float) and literal == number for literal in literals)
