"""Run the rules over a trace to learn which widths may change, and what changes with them."""

from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate, map_arg
from torch.nn.utils import parametrize

from branchify._utils.introspect import own_tensors
from branchify.rewrite.analyse.rules import find_rule
from branchify.rewrite.analyse.rules.pointwise import channel_counts_in
from branchify.rewrite.analyse.rules.registry import Dims, Op, ResizableLayer, Unsupported, operation_name
from branchify.rewrite.analyse.split import Cut, Split
from branchify.rewrite.analyse.widths import Space, Width, fix, new_width, size_of, spaces_in, tie
from branchify.rewrite.trace.classifier import is_record, output_nodes
from branchify.rewrite.trace.graphs import Trace
from branchify.rewrite.trace.node_facts import facts, module_of, tensors_in

REPARAMETRISED = " with weight norm, spectral norm or pruning"


@dataclass
class Channels:
    values: dict[fx.Node, Any] = field(default_factory=dict)
    ops: dict[fx.Node, Op] = field(default_factory=dict)  # of the nodes that have a rule
    layers: dict[str, ResizableLayer] = field(default_factory=dict)  # resizable modules, by path
    tensors: dict[str, Dims] = field(default_factory=dict)  # those read outside a layer, by path
    macs: dict[fx.Node, Dims] = field(default_factory=dict)  # factors, for the traced batch
    unknown: dict[fx.Node, str] = field(default_factory=dict)  # what kept a width, by name
    # The shortcuts from the trunk of which a branch takes only a part: the axis, and the part's width.
    divided: dict[fx.Node, tuple[int, Width]] = field(default_factory=dict)


def analyse(trace: Trace, split: Split, divides_shortcuts: bool = False) -> Channels:
    channels = Channels()
    for graph, cut in zip(trace.graphs, split.cuts, strict=True):
        for nodes, shared in ((cut.trunk, []), (cut.tail, cut.crossing)):
            parts = _divide_shortcuts(cut, channels) if shared and divides_shortcuts else {}
            known = ChainMap(parts, channels.values) if parts else channels.values
            for node in nodes:
                if node.op == "placeholder":
                    channels.values[node] = tuple(facts(node).value.shape)
                elif node.op == "get_attr":
                    channels.values[node] = _read_tensor(node, channels)
                elif is_record(node):
                    channels.values[node] = map_arg(node.args, channels.values.__getitem__)
                elif node.op != "output":
                    op = Op(
                        node,
                        module_of(node, trace.skeleton),
                        known,
                        [n for n in shared if n not in parts] if parts else shared,
                    )
                    channels.values[node] = _apply_rule(op, channels)
                    _blame(op.symbolic(node.all_input_nodes), op.place)
        outputs = [channels.values[node] for node in output_nodes(graph)]
        fix(outputs)
        _blame(outputs, "the model's output")
    _fix_layers_used_otherwise(channels)
    # A branch takes one range of channels, so a width that other steps have cut up must stay whole.
    fix([width for _, width in channels.divided.values() if [count for _, count in width.runs()] != [1]])
    return channels


def _divide_shortcuts(cut: Cut, channels: Channels) -> dict[fx.Node, Dims]:
    """What the branches only add to gets a width of its own in them, free of the trunk's."""
    parts = {}
    for node in cut.crossing:
        readers = [user for user in node.users if user in cut.tail]
        is_only_added = all(
            user.op != "call_module" and user.op != "output" and operation_name(user) in ("add", "iadd")
            for user in readers
        )
        dims = channels.values[node] if isinstance(facts(node).value, Tensor) and is_only_added else ()
        for axis in [axis for axis, dim in enumerate(dims) if isinstance(dim, Width)][:1]:
            width = Width(((Space(size_of(dims[axis])), 1),))
            channels.divided[node], parts[node] = (axis, width), (*dims[:axis], width, *dims[axis + 1 :])
    return parts


def _blame(value: Any, cause: str) -> None:
    """Note what has just fixed any of these widths, for the message of a budget that cannot be met."""
    for space in spaces_in(channel_counts_in(value)):
        if space.fixed and space.fixed_by is None:
            space.fixed_by = cause


def _read_tensor(node: fx.Node, channels: Channels) -> Dims:
    path, tensor = str(node.target), facts(node).value
    if path not in channels.tensors:
        # A parameter can be drawn anew at any size. A buffer's values may mean anything.
        is_learned = isinstance(tensor, nn.Parameter)
        channels.tensors[path] = tuple(new_width(size) if is_learned else size for size in tensor.shape)
    return channels.tensors[path]


def _apply_rule(op: Op, channels: Channels) -> Any:
    node = op.node
    try:
        apply = find_rule(node if op.module is None else op.module)
        if apply is None:
            raise Unsupported
        value = apply(op)
    except Unsupported:
        return _keep_widths(op, channels)
    channels.ops[node] = op
    if op.keeps_a_width:
        channels.unknown[node] = op.name
    if op.mac_factors:
        channels.macs[node] = op.mac_factors
    if op.layer:
        _record_layer(str(node.target), op.layer, channels)
    return value


def _record_layer(path: str, layer: ResizableLayer, channels: Channels) -> None:
    """A module that is called again must see the same widths each time."""
    first = channels.layers.setdefault(path, layer)
    if first is not layer:
        for name, dims in layer.tensors.items():
            for pair in zip(first.tensors[name], dims, strict=True):
                tie(*pair)
        if first.connection and layer.connection:
            tie(first.connection.inputs, layer.connection.inputs)


def _keep_widths(op: Op, channels: Channels) -> Any:
    touched = channel_counts_in(op.symbolic(op.node.all_input_nodes))
    fix(touched)
    if touched or (op.module is not None and op.module.state_dict()):
        channels.unknown[op.node] = op.name + REPARAMETRISED * _computes_its_weight(op.module)
    if tensors_in(op.result) and (macs := op.measure_macs()):
        channels.macs[op.node] = (macs,)
    return map_aggregate(op.result, lambda item: tuple(item.shape) if isinstance(item, Tensor) else item)


def _computes_its_weight(module: nn.Module | None) -> bool:
    """torch's older utilities leave a plain tensor as the weight, and make it again in a hook."""
    if module is None:
        return False
    is_made_by_a_hook = bool(module._forward_pre_hooks) and "weight" in dict(own_tensors(module))
    return parametrize.is_parametrized(module) or (is_made_by_a_hook and "weight" not in module._parameters)


def _fix_layers_used_otherwise(channels: Channels) -> None:
    """Code such as `F.conv2d(x, self.conv.weight)` uses a layer in a way that its rule does not see."""
    for path, dims in channels.tensors.items():
        owner = channels.layers.get(path.rpartition(".")[0])
        if owner:
            fix([dims, *owner.tensors.values()])
            _blame(list(owner.tensors.values()), f"code that reads {path} directly")
    unknown = tuple(f"{node.target}." for node in channels.unknown if node.op == "call_module")
    for path, layer in channels.layers.items():
        if f"{path}.".startswith(unknown):
            fix(list(layer.tensors.values()))
