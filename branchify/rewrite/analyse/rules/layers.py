"""Rules for modules that own tensors."""

from math import log, prod
from typing import Any

from timm import layers as timm_layers
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from branchify._utils.introspect import own_tensors
from branchify.nn.layers import GroupedLinear
from branchify.rewrite.analyse.rules.pointwise import unchanged_or_fixed
from branchify.rewrite.analyse.rules.registry import Connection, Dims, Op, ResizableLayer, Unsupported, rule
from branchify.rewrite.analyse.widths import (
    Dim,
    Width,
    divide,
    fix,
    interleave,
    join,
    new_width,
    repeat,
    size_of,
)

_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


def _declare(op: Op, tensors: dict[str, Dims], attributes: dict[str, Any], **rest: Any) -> None:
    """Record the layer, unless a subclass or a reparametrisation holds state that the rule does not know."""
    owned = dict(own_tensors(op.module))
    known = {name: dims for name, dims in tensors.items() if name in owned}
    for name, tensor in owned.items():
        if name not in known and tensor.ndim == 0:
            known[name] = ()
        if name not in known or tuple(map(size_of, known[name])) != tensor.shape:
            raise Unsupported
    given = sum(isinstance(op.concrete(node), Tensor) for node in op.node.all_input_nodes)
    if any(child.state_dict() for child in op.module.children()) or given > 1:
        raise Unsupported
    held = {name: value for name, value in attributes.items() if name in vars(op.module)}
    op.layer = ResizableLayer(known, held, **rest)


def _grouped(op: Op, inputs: Dim, outputs: int, groups: int) -> tuple[Dim, Dim, Dim]:
    """The output width, group count and inputs per group of a layer that is grouped in the source."""
    per_group = size_of(inputs) // groups
    if groups == 1:
        return new_width(outputs), 1, inputs
    if outputs > size_of(inputs) and op.comes_from_trunk(inputs):
        # No branch can change the trunk's width, but each can widen it by less.
        fix(inputs)
        return repeat(new_width(outputs // groups), groups), groups, per_group
    if per_group <= 8 * groups:
        # Many narrow groups, as in a depthwise conv: keep their size and vary their number.
        count = divide(inputs, per_group)
        return interleave(count, outputs // groups), count, per_group
    return repeat(new_width(outputs // groups), groups), groups, divide(inputs, groups)


@rule(nn.Conv1d, nn.Conv2d, nn.Conv3d)
def conv(op: Op) -> Dims:
    module, kernel = op.module, op.module.kernel_size
    batch, inputs, *space = op.input
    if len(space) != len(kernel) or len(op.shape) != len(op.input):
        raise Unsupported
    if (size_of(inputs), op.shape[1]) != (module.in_channels, module.out_channels):
        raise Unsupported
    outputs, groups, per_group = _grouped(op, inputs, module.out_channels, module.groups)
    _declare(
        op,
        {"weight": (outputs, per_group, *kernel), "bias": (outputs,), "gain": (outputs, 1, 1, 1)},
        {"in_channels": inputs, "out_channels": outputs, "groups": groups},
        connection=Connection(inputs, outputs, groups, prod(kernel), _overlaps(module)),
        refresh=_rescale_standardised_weights,
    )
    # A 1-d conv may slide along the channels, as in ECA.
    positions = unchanged_or_fixed(tuple(space), op.shape[2:])
    op.mac_factors = (outputs, per_group, op.shape[0], *positions, *kernel)
    return batch, outputs, *positions


@rule(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
def transposed_conv(op: Op) -> Dims:
    module, kernel = op.module, op.module.kernel_size
    batch, inputs, *space = op.input
    if len(space) != len(kernel) or (size_of(inputs), op.shape[1]) != (
        module.in_channels,
        module.out_channels,
    ):
        raise Unsupported
    fix(space)
    outputs, groups, _ = _grouped(op, inputs, module.out_channels, module.groups)
    made_per_group = (
        module.out_channels // module.groups if isinstance(groups, Width) else divide(outputs, groups)
    )
    _declare(
        op,
        {"weight": (inputs, made_per_group, *kernel), "bias": (outputs,)},
        {"in_channels": inputs, "out_channels": outputs, "groups": groups},
        connection=Connection(inputs, outputs, groups, prod(kernel), _overlaps(module), transposed=True),
    )
    op.mac_factors = (inputs, made_per_group, op.shape[0], *space, *kernel)
    return batch, outputs, *op.shape[2:]


def _overlaps(conv: Any) -> bool:
    return any(size > stride for size, stride in zip(conv.kernel_size, conv.stride, strict=True))


def _rescale_standardised_weights(new: Any, old: Any) -> None:
    if isinstance(new, timm_layers.ScaledStdConv2d | timm_layers.ScaledStdConv2dSame):
        new.scale = old.scale * (old.weight[0].numel() / new.weight[0].numel()) ** 0.5


@rule(timm_layers.CondConv2d)
def conditional_conv(op: Op) -> Dims:
    """Each image is convolved with its own mixture of the experts' kernels, which are stored flat."""
    module, kernel, experts = op.module, op.module.kernel_size, op.module.num_experts
    batch, inputs, *space = op.input
    fix([space, op.dims(op.arg(1, "routing_weights"))])
    if module.bias is not None:
        raise Unsupported
    outputs, groups, per_group = _grouped(op, inputs, module.out_channels, module.groups)
    op.layer = ResizableLayer(
        {"weight": (join([outputs] * experts), per_group, *kernel)},
        {"in_channels": inputs, "out_channels": outputs, "groups": groups},
        Connection(inputs, outputs, groups, prod(kernel), _overlaps(module)),
        _flatten_experts,
    )
    op.mac_factors = (outputs, per_group, op.shape[0], prod(op.shape[2:]) + experts, *kernel)
    return batch, outputs, *op.shape[2:]


def _flatten_experts(new: Any, _: Any) -> None:
    new.weight_shape = (new.out_channels, *new.weight.shape[1:])
    new.weight.data = new.weight.data.reshape(new.num_experts, -1)


@rule(nn.Linear, GroupedLinear)
def linear(op: Op) -> Dims:
    *leading, inputs = op.input
    if op.shape != (*map(size_of, leading), op.module.out_features):
        raise Unsupported
    outputs, groups, per_group = _grouped(op, inputs, op.module.out_features, getattr(op.module, "groups", 1))
    _declare(
        op,
        {"weight": (outputs, per_group), "bias": (outputs,)},
        {"in_features": inputs, "out_features": outputs, "groups": groups},
        connection=Connection(inputs, outputs, groups),
    )
    op.mac_factors = (outputs, per_group, *op.shape[:-1])
    return *leading, outputs


def _same_shape(op: Op) -> Dims:
    if tuple(map(size_of, op.input)) != op.shape:
        raise Unsupported
    return op.input


@rule(nn.modules.batchnorm._NormBase, FrozenBatchNorm2d, timm_layers.norm_act.FrozenBatchNormAct2d)
def batch_norm(op: Op) -> Dims:
    channels = _same_shape(op)[1]
    _declare(op, dict.fromkeys(_NORM_TENSORS, (channels,)), {"num_features": channels})
    return op.input


@rule(nn.GroupNorm)
def group_norm(op: Op) -> Dims:
    channels = _same_shape(op)[1]
    _declare(op, dict.fromkeys(_NORM_TENSORS, (channels,)), {"num_channels": channels}, refresh=_refit_groups)
    return op.input


def _refit_groups(new: Any, old: Any) -> None:
    """The divisor of the new width that is nearest to the source's group count, with no smaller groups."""
    least_size = min(2, old.num_channels // old.num_groups, new.num_channels)
    divisors = (g for g in range(1, new.num_channels // least_size + 1) if new.num_channels % g == 0)
    new.num_groups = min(divisors, key=lambda groups: abs(log(groups / old.num_groups)))


@rule(nn.LayerNorm, nn.RMSNorm)
def layer_norm(op: Op) -> Dims:
    dims, shape = _same_shape(op), tuple(op.module.normalized_shape)
    normalised = dims[-len(shape) :]
    # Subclasses with their own forward often normalise axis 1.
    own_forward = type(op.module).forward not in (nn.LayerNorm.forward, nn.RMSNorm.forward)
    if (
        own_forward
        and shape == op.shape[1:2]
        and not (isinstance(dims[-1], Width) and shape == op.shape[-1:])
    ):
        normalised = dims[1:2]
    _declare(op, dict.fromkeys(_NORM_TENSORS, normalised), {"normalized_shape": normalised})
    return dims


@rule(nn.PReLU)
def prelu(op: Op) -> Dims:
    slopes = _same_shape(op)[1] if op.module.num_parameters > 1 else 1
    _declare(op, {"weight": (slopes,)}, {"num_parameters": slopes})
    return op.input


@rule(timm_layers.BlurPool2d)
def blur_pool(op: Op) -> Dims:
    batch, channels, *space = op.input
    taps = (op.module.filt_size,) * 2
    if op.module.channels is None:
        _declare(op, {"filt": (1, 1, *taps)}, {})
    else:
        _declare(op, {"filt": (channels, 1, *taps)}, {"channels": channels})
    op.mac_factors = (channels, op.shape[0], *op.shape[2:], *taps)
    return batch, channels, *unchanged_or_fixed(tuple(space), op.shape[2:])
