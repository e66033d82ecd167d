"""Give each layer of a network its kernel, and make the functions that run it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from branchify._utils.timing import fastest
from branchify.inference import merging
from branchify.inference.cuda import Replayed
from branchify.inference.kernels import Kernel, Tuner, usual_kernel
from branchify.inference.layer import Layer
from branchify.inference.network import Network, drop_unused, shape_of

Forward = Callable[[Tensor], Tensor]
Chooser = Callable[[Layer, tuple[Tensor, ...]], Kernel]


def assemble(network: Network, example: Tensor, compile: bool) -> list[Forward]:
    """A function for each of the network's outputs, which runs only what that output needs."""
    choose: Chooser = (
        Tuner().kernel if example.is_cpu and not compile else lambda layer, _: usual_kernel(layer)
    )
    merging.merge_readers(network, partial(_merging_pays, network, choose, len(example)))
    merging.merge_classifiers(network)
    held: dict[str, Any] = {str(node.target): value for node, value in network.constants.items()}
    for node in network.layer_nodes():
        held[str(node.target)] = choose(network.layers[node], _inputs(network, node, len(example)))
    outputs = range(len(network.graph.output_node().args[0]))  # type: ignore[arg-type]
    modules = [_module_for(network.graph, index, held) for index in outputs]
    if compile:
        return [torch.compile(module, options={"freezing": True}) for module in modules]
    return [Replayed(module, example) if example.is_cuda else module for module in modules]


def _inputs(network: Network, node: fx.Node, batch: int) -> tuple[Tensor, ...]:
    layer = network.layers[node]
    layout = torch.channels_last if layer.axis == 1 else torch.contiguous_format
    options: dict[str, Any] = {
        "dtype": layer.bias.dtype,
        "device": layer.bias.device,
        "memory_format": layout,
    }
    generator = torch.Generator(layer.bias.device)
    shapes = (shape_of(source, batch) or () for source in node.args)
    return tuple(torch.empty(shape, **options).uniform_(-1, 1, generator=generator) for shape in shapes)


def _merging_pays(network: Network, choose: Chooser, batch: int, nodes: list[fx.Node], merged: Layer) -> bool:
    given, layers = _inputs(network, nodes[0], batch), [network.layers[node] for node in nodes]
    parts, whole = [choose(layer, given) for layer in layers], choose(merged, given)
    sizes = [len(layer.bias) for layer in layers]
    ways = {
        False: lambda: [part(*given) for part in parts],
        True: lambda: merging.split_channels(whole(*given), sizes, merged.axis),
    }
    return fastest(ways, merged.bias.device)


def _module_for(graph: fx.Graph, output: int, held: dict[str, Any]) -> fx.GraphModule:
    single = fx.Graph()
    results: Any = single.graph_copy(graph, {})
    single.output(results[output])
    drop_unused(single)
    return fx.GraphModule(held, single)
