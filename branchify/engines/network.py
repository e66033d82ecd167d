"""The graph that the passes rewrite: no operation writes in place, and the weights are known."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from branchify.engines.layer import Layer
from branchify.engines.writes import without_writes
from branchify.errors import BranchifyError

aten = torch.ops.aten


class Network:
    """A `get_attr` node stands for one of `constants`, and a `call_module` node for one of `layers`.

    A layer's node has the input as its argument, and may have a residual as a second.
    """

    def __init__(self, program: ExportedProgram) -> None:
        program = without_writes(program)
        self.graph = fx.Graph()
        self.constants: dict[fx.Node, Tensor] = {}
        self.layers: dict[fx.Node, Layer] = {}
        signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
        targets = {spec.arg.name: spec.target for spec in signature.input_specs}
        values: dict[fx.Node, Any] = {}
        for node in program.graph.nodes:
            if node.op == "output":
                results = zip(node.args[0], signature.output_specs, strict=True)
                wanted = [result for result, spec in results if spec.kind == OutputKind.USER_OUTPUT]
                self.graph.output(tuple(self._as_node(values[result]) for result in wanted))
            elif node.op == "placeholder" and (target := targets[node.name]):
                values[node] = stored[target].detach()
            elif node.op == "get_attr":
                raise BranchifyError(
                    "The module has a subgraph, as torch.cond makes. Use torch.compile instead."
                )
            else:
                values[node] = self._copy(node, values)
        self.prune()

    def _copy(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        """What depends on weights alone, such as a standardised kernel, is computed now."""
        if node.op == "call_function" and not any(
            isinstance(values[n], fx.Node) for n in node.all_input_nodes
        ):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            return node.target(*args, **kwargs)  # type: ignore[operator]
        copy = self.graph.node_copy(node, lambda source: self._as_node(values[source]))
        copy.meta = {"val": node.meta.get("val")}
        return copy

    def _as_node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        node = self.graph.create_node("get_attr", f"constant{len(self.constants)}")
        self.constants[node] = value
        return node

    def add_layer(self, layer: Layer, inputs: tuple[Any, ...], before: fx.Node) -> fx.Node:
        with self.graph.inserting_before(before):
            node = self.graph.create_node("call_module", f"layer{len(self.layers)}", inputs)
        self.layers[node], node.meta = layer, dict(before.meta)
        return node

    def replace(self, node: fx.Node, layer: Layer, *inputs: Any) -> None:
        """Put a layer in a node's place, and drop what only that node needed."""
        node.replace_all_uses_with(self.add_layer(layer, inputs, node))
        self.erase(node)

    def erase(self, node: fx.Node) -> None:
        sources = node.all_input_nodes
        self.graph.erase_node(node)
        for source in sources:
            if not source.users and source.op != "placeholder" and not source._erased:
                self.erase(source)

    def prune(self) -> None:
        drop_unused(self.graph)

    def calls(self, *targets: object) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.target in targets]

    def layer_nodes(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node in self.layers]


def drop_unused(graph: fx.Graph) -> None:
    """torch.export's assertions go too: `optimize` checks the result at several batch sizes."""
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


def arguments(node: fx.Node) -> dict[str, Any]:
    """Every argument of an ATen call by its name, with the defaults filled in."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | dict(node.kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def shape_of(node: Any, batch: int = 2) -> tuple[int, ...] | None:
    """At that batch size, or None if it is no tensor."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(value, Tensor):
        return None
    return tuple(
        int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, batch)))
        if isinstance(size, torch.SymInt)
        else size
        for size in value.shape
    )
