"""Find the layers of a graph, and fold into each the norms, residual and activation that follow it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from branchify.engines.layer import Activation, Layer
from branchify.engines.network import Network, arguments, aten, shape_of

ACTIVATIONS = "relu relu6 hardtanh leaky_relu gelu silu hardswish hardsigmoid sigmoid tanh"
_ACTIVATIONS = {getattr(aten, name).default: name for name in ACTIVATIONS.split()}
_COPIES = (aten.clone.default, aten.contiguous.default, aten.dropout.default, aten.alias.default)


def simplify(network: Network) -> None:
    """Nothing writes in place, so copies are not needed; and any memory layout must do."""
    for node in network.calls(*_COPIES):
        node.replace_all_uses_with(node.all_input_nodes[0])
    for node in network.calls(aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default
    network.prune()


def find_layers(network: Network) -> None:
    for node in network.calls(aten.conv2d.default, aten.linear.default):
        given = arguments(node)
        if (weight := network.constants.get(given["weight"])) is None or weight.ndim < 2:
            continue
        bias = (
            weight.new_zeros(len(weight)) if given["bias"] is None else network.constants.get(given["bias"])
        )
        if bias is not None and node.target is aten.linear.default:
            network.replace(node, Layer(weight[..., None, None], bias, axis=-1), given["input"])
        elif bias is not None and len(shape_of(node) or ()) == 4:
            pairs: Any = {name: (2 * tuple(given[name]))[:2] for name in ("stride", "padding", "dilation")}
            network.replace(node, Layer(weight, bias, given["groups"], **pairs), given["input"])
    for node in network.calls(aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default):
        _find_norm(network, node)


def _find_norm(network: Network, node: fx.Node) -> None:
    given = arguments(node)
    # The second form also returns the statistics.
    result, *others = [node] if node.target is aten.batch_norm.default else node.users
    mean, variance = (network.constants.get(given[name]) for name in ("running_mean", "running_var"))
    gain, bias = (
        default if given[name] is None else network.constants.get(given[name])
        for name, default in (("weight", 1), ("bias", 0))
    )
    dims = len(shape_of(result) or ())
    if mean is None or variance is None or gain is None or bias is None:
        return
    if others or given.get("training") or dims not in (2, 4):
        return
    scale = gain * torch.rsqrt(variance + given["eps"])
    layer = Layer(scale.view(-1, 1, 1, 1), bias - mean * scale, len(scale), axis=1 if dims == 4 else -1)
    network.replace(result, layer, given["input"])


def fuse(network: Network) -> None:
    """A fused layer takes the place of the last operation in it, by when its residual is known."""
    for node in list(network.graph.nodes):
        for source in node.all_input_nodes:
            layer = network.layers.get(source)
            is_open = layer and not layer.activation and len(source.users) == 1
            if (
                layer
                and is_open
                and shape_of(source) == shape_of(node)
                and (fused := _fused(network, source, node))
            ):
                network.replace(node, *fused)
                break


def _fused(network: Network, source: fx.Node, node: fx.Node) -> tuple[Any, ...] | None:
    """The layer that does the work of both nodes, and its inputs."""
    layer, has_residual = network.layers[source], len(source.args) > 1
    if node.target in _ACTIVATIONS:
        _, *rest = arguments(node).values()
        name = _ACTIVATIONS[node.target]
        activation = (
            Activation(name, approximate=rest[0]) if name == "gelu" else Activation(name, tuple(rest))
        )
        return replace(layer, activation=activation), *source.args
    if has_residual:
        return None
    if (
        (norm := network.layers.get(node))
        and norm.is_scale
        and norm.axis == layer.axis
        and len(node.args) == 1
    ):
        return layer.then(norm.weight.flatten(), norm.bias), *source.args
    if node.target not in (aten.add.Tensor, aten.mul.Tensor) or node.kwargs or node.args[0] is node.args[1]:
        return None
    other = node.args[1] if node.args[0] is source else node.args[0]
    if (value := _per_channel(network, other, layer, len(shape_of(node) or ()))) is not None:
        ones, zeros = torch.ones_like(value), torch.zeros_like(value)
        return layer.then(
            *((ones, value) if node.target is aten.add.Tensor else (value, zeros))
        ), *source.args
    is_residual = node.target is aten.add.Tensor and shape_of(other, 3) == shape_of(node, 3)
    return (layer, *source.args, other) if is_residual and not layer.is_scale else None


def _per_channel(network: Network, operand: Any, layer: Layer, dims: int) -> Tensor | None:
    """A constant that is the same across the image, as one value for each of the layer's channels."""
    if isinstance(operand, int | float):
        return torch.full_like(layer.bias, operand)
    if (value := network.constants.get(operand)) is None:
        return None
    sizes = [1] * (dims - value.ndim) + list(value.shape)
    return (
        value.flatten().expand_as(layer.bias).to(layer.bias) if sizes[layer.axis] == value.numel() else None
    )
