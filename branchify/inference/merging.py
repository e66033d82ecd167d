"""Turn several layers into one: those that read the same tensor, and the branches' classifiers."""

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import fx

from branchify.inference.layer import Layer, side_by_side
from branchify.inference.network import Network, arguments, aten


def merge_readers(network: Network, pays: Callable[[list[fx.Node], Layer], bool]) -> None:
    """`pays` is asked about each set of layers, and the one that would stand for them."""
    alike = defaultdict(list)
    for node in network.layer_nodes():
        layer = network.layers[node]
        if len(node.args) == 1 and layer.weight.shape[1] > 1:
            alike[node.args[0], layer.geometry].append(node)
    for nodes in (nodes for nodes in alike.values() if len(nodes) > 1):
        layers = [network.layers[node] for node in nodes]
        if not pays(nodes, merged := side_by_side(layers)):
            continue
        whole = network.add_layer(merged, nodes[0].args, before=nodes[0])
        whole.meta["lane"] = None
        with network.graph.inserting_before(nodes[0]):
            sizes = [len(layer.bias) for layer in layers]
            parts = network.graph.call_function(split_channels, (whole, sizes, merged.axis))
            for index, node in enumerate(nodes):
                part = network.graph.call_function(operator.getitem, (parts, index))
                part.meta = node.meta
                node.replace_all_uses_with(part)
    network.prune()


def split_channels(x: torch.Tensor, sizes: list[int], axis: int) -> list[torch.Tensor]:
    """Copied, since convs are slow on a slice."""
    layout = torch.channels_last if axis == 1 else torch.contiguous_format
    return [part.contiguous(memory_format=layout) for part in x.split(sizes, axis)]


def merge_classifiers(network: Network) -> None:
    """The mean of linear layers is one linear layer, on their inputs laid end to end."""
    for node in network.calls(aten.mean.dim):
        given = arguments(node)
        stacked = given["self"]
        if stacked.target is not aten.stack.default or arguments(stacked)["dim"] != 0:
            continue
        ends = arguments(stacked)["tensors"]
        layers = [network.layers[end] for end in ends if end in network.layers and len(end.args) == 1]
        is_linear = all(layer.axis == -1 and layer.groups == 1 and not layer.activation for layer in layers)
        if len(layers) < len(ends) or not is_linear or list(given["dim"] or ()) != [0] or given["keepdim"]:
            continue
        weight = torch.cat([layer.weight for layer in layers], 1) / len(layers)
        merged = replace(layers[0], weight=weight, bias=torch.stack([layer.bias for layer in layers]).mean(0))
        with network.graph.inserting_before(node):
            features = network.graph.call_function(aten.cat.default, ([end.args[0] for end in ends], -1))
        part = ends[0].args[0].meta["val"]
        features.meta["val"] = part.new_empty(*part.shape[:-1], weight.shape[1])
        network.replace(node, merged, features)
