"""Write the trunk's and a branch's nodes as programs, with the branch's widths in place of literals."""

from dataclasses import dataclass
from typing import Any

from torch import fx, nn
from torch.fx.node import map_aggregate, map_arg

from branchify.nn.programs.operations import function_names
from branchify.nn.programs.steps import Block, Program, Ref, Step, steps_in
from branchify.rewrite.analyse.channels import Channels
from branchify.rewrite.analyse.split import Cut
from branchify.rewrite.analyse.whole_modules import kept_whole
from branchify.rewrite.analyse.widths import Sizes, Width, size_of, spaces_in
from branchify.rewrite.solve.cost_model import Choice
from branchify.rewrite.trace.graphs import Trace
from branchify.rewrite.trace.node_facts import Region, facts, storage, tensors_in


def resolve(value: Any, sizes: Sizes) -> Any:
    return map_aggregate(value, lambda item: size_of(item, sizes) if isinstance(item, Width) else item)


@dataclass(frozen=True)
class Script:
    """A program, with where each of the source's calls lies in it."""

    program: Program
    blocks: list[tuple[Region, Block]]


class _Writer:
    def __init__(self, channels: Channels, skeleton: nn.Module, sizes: Sizes) -> None:
        self.channels, self.skeleton, self.sizes = channels, skeleton, sizes
        self.steps = [Step("placeholder", "x", (), {})]
        self.refs: dict[fx.Node, Ref] = {}
        self.starts: list[int] = []  # where the steps of each copied node begin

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
            self.starts.append(len(self.steps))
            if node in whole:
                if node is whole[node].result.node:
                    self.refs[node] = self.add("call_module", whole[node].path, [whole[node].args[0].node])
            elif node.op == "placeholder":
                self.refs[node] = Ref(0)
            elif op is None:
                self.refs[node] = self.add(node.op, node.target, node.args, node.kwargs)
            elif not op.dropped:
                self.refs[node] = self.add(node.op, node.target, op.args, op.kwargs)
        self.starts.append(len(self.steps))

    def script(self, cut: Cut, regions: list[Region], is_trunk: bool) -> Script:
        """A call that the split cuts in two ends with what crosses, and in a branch starts with that."""
        nodes, crossing = cut.trunk if is_trunk else cut.tail, self._refs_of(_as_one(cut.crossing))
        blocks = []
        for region in regions:
            positions, result = region.positions(nodes), self._refs_of(region.result)
            in_trunk, in_tail = region.positions(cut.trunk), region.positions(cut.tail)
            args = self._refs_of(region.args)
            if in_trunk and in_tail:
                args, result = (args, crossing) if is_trunk else ((crossing,), result)
            # A call may do nothing but hand a tensor on.
            hands_on = not in_trunk and not in_tail and steps_in(result) and is_trunk == (in_tail.start == 0)
            start, stop = self.starts[positions.start], self.starts[positions.stop]
            if region.path != "" and (start < stop or hands_on):
                blocks.append((region, Block(region.path, start, stop, args, result)))
        # Calls end from the inside out, and of two with the same steps the outer must come first.
        return Script(tuple(self.steps), blocks[::-1])

    def _refs_of(self, value: Any) -> Any:
        """None stands for a value that this program never has."""
        return self._plain(map_arg(value, lambda node: node if node in self.refs else None))


def _as_one(values: list[fx.Node]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def trunk_script(cut: Cut, channels: Channels, trace: Trace, sizes: Sizes) -> Script:
    """Returns the one value that crosses the split, or a tuple when there are several."""
    writer = _Writer(channels, trace.skeleton, sizes)
    writer.copy(cut.trunk)
    writer.add("output", "output", [_as_one(cut.crossing)])
    return writer.script(cut, trace.regions[cut.trunk[0].graph], is_trunk=True)


def branch_script(
    cut: Cut, channels: Channels, trace: Trace, choice: Choice, until: Cut | None = None
) -> Script:
    """With `until`, it ends at that later split and returns what crosses there."""
    writer = _Writer(channels, trace.skeleton, choice.sizes)
    overwritten = {storage(tensor) for node in cut.tail for tensor in facts(node).writes}
    for index, node in enumerate(cut.crossing):
        ref = (
            Ref(0)
            if len(cut.crossing) == 1
            else writer.add("call_function", "operator.getitem", (Ref(0), index))
        )
        if node in channels.divided and not until:
            axis, width = channels.divided[node]
            ref = writer.add(
                "call_method", "narrow", (ref, axis, choice.starts.get(spaces_in(width)[0], 0), width)
            )
        # An in-place operation must not change what the next branch reads.
        value = facts(node).value
        if any(storage(tensor) in overwritten for tensor in tensors_in(value)):
            ref = _clone(writer, ref, value)
        writer.refs[node] = ref
    if until:
        writer.copy(until.trunk[len(cut.trunk) :])
        writer.add("output", "output", [_as_one(until.crossing)])
        return Script(tuple(writer.steps), [])
    writer.copy(cut.tail)
    return writer.script(cut, trace.regions[cut.tail[0].graph], is_trunk=False)


def _clone(writer: _Writer, ref: Ref, value: Any) -> Any:
    if not isinstance(value, tuple | list):
        return writer.add("call_method", "clone", [ref])
    items = (writer.add("call_function", "operator.getitem", (ref, index)) for index in range(len(value)))
    return tuple(_clone(writer, item, inner) for item, inner in zip(items, value, strict=True))
