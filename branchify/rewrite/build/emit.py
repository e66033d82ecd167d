"""Write the trunk's and a branch's nodes as programs, with the branch's widths in place of literals."""

from typing import Any

from torch import fx, nn
from torch.fx.node import map_aggregate

from branchify.nn.operations import function_names
from branchify.nn.subnet import Program, Ref, Step
from branchify.rewrite.analyse.channels import Channels
from branchify.rewrite.analyse.split import Cut
from branchify.rewrite.analyse.whole_modules import kept_whole
from branchify.rewrite.analyse.widths import Sizes, Width, size_of
from branchify.rewrite.trace.node_facts import facts, storage, tensors_in


def resolve(value: Any, sizes: Sizes) -> Any:
    return map_aggregate(value, lambda item: size_of(item, sizes) if isinstance(item, Width) else item)


class _Writer:
    def __init__(self, channels: Channels, skeleton: nn.Module, sizes: Sizes) -> None:
        self.channels, self.skeleton, self.sizes = channels, skeleton, sizes
        self.steps = [Step("placeholder", "x", (), {})]
        self.refs: dict[fx.Node, Ref] = {}

    def add(self, op: str, target: Any, args: Any = (), kwargs: Any = None) -> Ref:
        if callable(target):
            target = function_names().get(target, target)
        self.steps.append(Step(op, target, self._plain(tuple(args)), self._plain(kwargs or {})))
        return Ref(len(self.steps) - 1)

    def _plain(self, value: Any) -> Any:
        """Refs for nodes, sizes for widths, and ordinary containers for fx's immutable ones."""
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, tuple | list):
            return (tuple if isinstance(value, tuple) else list)(map(self._plain, value))
        if isinstance(value, slice):
            return slice(*self._plain((value.start, value.stop, value.step)))
        return self.refs[value] if isinstance(value, fx.Node) else resolve(value, self.sizes)

    def copy(self, nodes: list[fx.Node]) -> None:
        whole = kept_whole(nodes, self.channels, self.skeleton)
        for node in nodes:
            op = self.channels.ops.get(node)
            if node in whole:
                if node is whole[node].result.node:
                    self.refs[node] = self.add("call_module", whole[node].path, [whole[node].args[0].node])
            elif node.op == "placeholder":
                self.refs[node] = Ref(0)
            elif op is None:
                self.refs[node] = self.add(node.op, node.target, node.args, node.kwargs)
            elif not op.dropped:
                self.refs[node] = self.add(node.op, node.target, op.args, op.kwargs)


def trunk_program(cut: Cut, channels: Channels, skeleton: nn.Module, sizes: Sizes) -> Program:
    """Returns the one value that crosses the split, or a tuple when there are several."""
    writer = _Writer(channels, skeleton, sizes)
    writer.copy(cut.trunk)
    writer.add("output", "output", [cut.crossing[0] if len(cut.crossing) == 1 else tuple(cut.crossing)])
    return tuple(writer.steps)


def branch_program(cut: Cut, channels: Channels, skeleton: nn.Module, sizes: Sizes) -> Program:
    writer = _Writer(channels, skeleton, sizes)
    overwritten = {storage(tensor) for node in cut.tail for tensor in facts(node).writes}
    for index, node in enumerate(cut.crossing):
        ref = (
            Ref(0)
            if len(cut.crossing) == 1
            else writer.add("call_function", "operator.getitem", (Ref(0), index))
        )
        # An in-place operation must not change what the next branch reads.
        value = facts(node).value
        if any(storage(tensor) in overwritten for tensor in tensors_in(value)):
            ref = _clone(writer, ref, value)
        writer.refs[node] = ref
    writer.copy(cut.tail)
    return tuple(writer.steps)


def _clone(writer: _Writer, ref: Ref, value: Any) -> Any:
    if not isinstance(value, tuple | list):
        return writer.add("call_method", "clone", [ref])
    items = (writer.add("call_function", "operator.getitem", (ref, index)) for index in range(len(value)))
    return tuple(_clone(writer, item, inner) for item, inner in zip(items, value, strict=True))
