"""Measure how much the source's output depends on each channel, so that branches keep those that count."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from branchify.core.outputs import map_outputs
from branchify.nn.programs.subnet import Subnet
from branchify.rewrite.analyse.channels import Channels
from branchify.rewrite.analyse.widths import Space
from branchify.rewrite.build.inherit import layout
from branchify.rewrite.fit.linear_maps import linear_map
from branchify.rewrite.trace.node_facts import tensors_in


def measure_importance(tail: Subnet, channels: Channels, features: Iterable[Any]) -> dict[Space, Tensor]:
    """How far the outputs would move, to first order, if the layers that read a channel got its mean."""
    gates: list[tuple[str, Tensor]] = []

    def gated(path: str, axis: int, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not args:
            return None
        inputs = args[0]
        averaged = [other for other in range(inputs.ndim) if other != axis % inputs.ndim]
        mean = inputs.detach().mean(averaged, keepdim=True)
        gate = inputs.new_zeros(len(inputs), *mean.shape[1:], requires_grad=True)
        gates.append((path, gate))
        return inputs + gate * (inputs.detach() - mean), *args[1:]

    hooks = [
        layer.register_forward_pre_hook(partial(gated, path, view.channel_axis))
        for path, layer in tail.named_modules()
        if (view := linear_map(layer)) and path in channels.layers
    ]
    effects: dict[str, Tensor] = {}
    for batch in features:
        gates.clear()
        # In eval mode a model may overwrite what a backward pass needs. With hooks autograd lets that
        # pass, and the slopes stay good enough to rank channels by.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            outputs = [
                output
                for output in tensors_in(tail(map_outputs(Tensor.clone, batch)))
                if output.requires_grad
            ]
            if not outputs or not gates:
                break
            directions = [torch.randn(output.shape, device="cpu").to(output) for output in outputs]
            slopes = torch.autograd.grad(
                outputs, [gate for _, gate in gates], directions, materialize_grads=True
            )
        for (path, _), slope in zip(gates, slopes, strict=True):
            effects[path] = effects.get(path, 0) + slope.float().square().sum(0).flatten().cpu()
    for hook in hooks:
        hook.remove()
    return _by_space(effects, channels)


def _by_space(effects: dict[str, Tensor], channels: Channels) -> dict[Space, Tensor]:
    totals: dict[Space, Tensor] = {}
    for path, effect in effects.items():
        if connection := channels.layers[path].connection:
            for space, positions in layout(connection.inputs):
                totals[space] = totals.get(space, 0) + effect[positions].sum(1).nan_to_num(posinf=0)
    return {space: (total / total.mean()).sqrt() + 1e-6 for space, total in totals.items() if total.any()}
