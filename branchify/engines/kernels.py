"""The ways to run a `Layer`. Which is fastest depends on its shape and the CPU, so they are timed."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from branchify._utils.timing import fastest
from branchify.engines.layer import Activation, Layer

_ONEDNN_NAMES = {"silu": "swish", "relu6": "hardtanh"}


class Kernel(nn.Module):
    """Through torch's own conv."""

    def __init__(self, layer: Layer, inputs: tuple[Tensor, ...] = ()) -> None:
        super().__init__()
        self.weight, self.bias = self.prepare(layer, inputs), layer.bias
        self.geometry = layer.stride, layer.padding, layer.dilation, layer.groups
        self.axis, self.activate = layer.axis, _in_place(layer.activation)

    def prepare(self, layer: Layer, inputs: tuple[Tensor, ...]) -> Tensor:
        return layer.weight.contiguous(memory_format=torch.channels_last)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.axis == 1:
            return self.convolve(x, residual)
        y = self.convolve(_as_image(x), None if residual is None else _as_image(residual))
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(self.bias))

    def convolve(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.finish(F.conv2d(x, self.weight, self.bias, *self.geometry), residual)

    def finish(self, y: Tensor, residual: Tensor | None) -> Tensor:
        y = y if residual is None else y.add_(residual)
        return self.activate(y) if self.activate else y


class Linear(Kernel):
    """A dense layer whose channels are on the last axis."""

    def prepare(self, layer: Layer, inputs: tuple[Tensor, ...]) -> Tensor:
        return layer.weight.flatten(1).contiguous()

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.finish(F.linear(x, self.weight, self.bias), residual)


class Scale(Kernel):
    """A norm that no layer could take in."""

    def __init__(self, layer: Layer, inputs: tuple[Tensor, ...] = ()) -> None:
        super().__init__(layer)
        shape = (-1, 1, 1) if layer.axis == 1 else (-1,)
        self.weight, self.bias = layer.weight.reshape(shape), layer.bias.reshape(shape)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.finish(torch.addcmul(self.bias, x, self.weight), residual)


class OneDnn(Kernel):
    """One call for the conv, residual and activation, with the weights packed beforehand."""

    def __init__(self, layer: Layer, inputs: tuple[Tensor, ...]) -> None:
        super().__init__(layer, inputs)
        activation = layer.activation or Activation("none")
        scalars = (0, 6) if activation.name == "relu6" else activation.args
        self.after = (
            _ONEDNN_NAMES.get(activation.name, activation.name),
            list(scalars),
            activation.approximate,
        )
        self.arguments = self.weight, self.bias, layer.padding, layer.stride, layer.dilation, layer.groups
        self.unary = torch.ops.mkldnn._convolution_pointwise.default
        self.binary = torch.ops.mkldnn._convolution_pointwise.binary

    def prepare(self, layer: Layer, inputs: tuple[Tensor, ...]) -> Tensor:
        shape = (inputs[0] if layer.axis == 1 else _as_image(inputs[0])).shape
        packed: Tensor = torch.ops.mkldnn._reorder_convolution_weight(
            layer.weight.contiguous(), layer.padding, layer.stride, layer.dilation, layer.groups, shape
        )
        return packed

    def convolve(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if residual is None:
            return self.unary(x, *self.arguments, *self.after)  # type: ignore[no-any-return]
        return self.binary(x, residual, *self.arguments, "add", None, *self.after)  # type: ignore[no-any-return]


def _as_image(x: Tensor) -> Tensor:
    return x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)


def _in_place(activation: Activation | None) -> Callable[[Tensor], Tensor] | None:
    if activation is None:
        return None
    function = getattr(torch.ops.aten, f"{activation.name}_").default
    options = {"approximate": activation.approximate} if activation.approximate else {}
    return lambda y: function(y, *activation.args, **options)


def usual_kernel(layer: Layer) -> Kernel:
    """Of operations that a compiler or another device knows."""
    if layer.is_scale:
        return Scale(layer)
    return Linear(layer) if layer.axis != 1 and layer.groups == 1 else Kernel(layer)


class Tuner:
    """Times oneDNN against torch's own kernel, once for each shape of layer. It loses on small ones."""

    def __init__(self) -> None:
        self._winners: dict[object, type[Kernel]] = {}

    def kernel(self, layer: Layer, inputs: tuple[Tensor, ...]) -> Kernel:
        key = layer.weight.shape, layer.groups, layer.geometry, tuple(x.shape for x in inputs)
        if key not in self._winners:
            calls = {type(kernel): partial(kernel, *inputs) for kernel in _working(layer, inputs)}
            self._winners[key] = fastest(calls, layer.weight.device)
        return self._winners[key](layer, inputs)


def _working(layer: Layer, inputs: tuple[Tensor, ...]) -> list[Kernel]:
    """oneDNN is not in every build of torch, and does not take every dtype and activation."""
    usual = usual_kernel(layer)
    expected = usual(*inputs)
    try:
        fused = OneDnn(layer, inputs)
        error = (fused(*inputs) - expected).abs().max()
    except (RuntimeError, AttributeError):
        return [usual]
    return [usual, fused] if error <= 0.02 * expected.abs().max() else [usual]
