"""Rules for operations that leave each channel where it is."""

from typing import Any

from timm.layers import DropBlock2d, DropPath
from torch import Tensor, nn
from torchvision import ops

from branchify.rewrite.analyse.rules.registry import Derived, Dims, Op, Unsupported, operation_name, rule
from branchify.rewrite.analyse.widths import Dim, Width, cut, fix, join, new_width, size_of, tie, widths_in

_ACTIVATIONS = (
    *(nn.ReLU, nn.Hardtanh, nn.LeakyReLU, nn.RReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Sigmoid, nn.Hardsigmoid, nn.Hardswish, nn.LogSigmoid, nn.Tanh, nn.Softplus, nn.Softsign),
    *(nn.Softmax, nn.LogSoftmax, nn.Softmax2d, nn.Threshold, nn.LocalResponseNorm),
)
_NOISE = (nn.modules.dropout._DropoutNd, DropPath, DropBlock2d, ops.StochasticDepth, ops.DropBlock2d)


def _in_every_rank(*stems: str) -> list[str]:
    return [f"{stem}{rank}d" for stem in stems for rank in (1, 2, 3)]


_POOLS = _in_every_rank("MaxPool", "AvgPool", "LPPool", "AdaptiveAvgPool", "AdaptiveMaxPool")
_PADS = _in_every_rank("ConstantPad", "ReflectionPad", "ReplicationPad", "CircularPad")
_POOL_FUNCTIONS = _in_every_rank("max_pool", "avg_pool", "lp_pool", "adaptive_avg_pool", "adaptive_max_pool")


def channel_counts_in(value: Any) -> list[Width]:
    """The widths in a nested value, those behind derived numbers included."""
    if isinstance(value, Derived):
        return list(value.sources)
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, tuple | list):
        return [width for item in value for width in channel_counts_in(item)]
    return list(widths_in(value))


def unchanged_or_fixed(dims: Dims, shape: tuple[int, ...]) -> Dims:
    """An axis passes through if its length did; otherwise it keeps the source's length on both sides."""
    pairs = list(zip(dims, shape, strict=True))
    fix([dim for dim, size in pairs if size_of(dim) != size])
    return tuple(dim if size_of(dim) == size else size for dim, size in pairs)


def _require_stateless(op: Op) -> None:
    if op.module is not None and op.module.state_dict():
        raise Unsupported


@rule(*_ACTIVATIONS, *_NOISE)
@rule("""relu relu6 leaky_relu rrelu elu celu selu gelu silu mish sigmoid hardsigmoid hardswish hardtanh tanh
    logsigmoid softplus softsign softmax log_softmax threshold normalize local_response_norm dropout
    dropout1d dropout2d dropout3d
    alpha_dropout stochastic_depth contiguous clone detach to type type_as float double half bfloat16 cpu cuda
    neg abs sqrt rsqrt square exp log log1p erf sin cos sign floor ceil round reciprocal nan_to_num invert
    zeros_like ones_like empty_like full_like rand_like randn_like bernoulli uniform normal""")
def passthrough(op: Op) -> Any:
    _require_stateless(op)
    if not isinstance(op.result, Tensor):
        return arithmetic(op)
    if tuple(map(size_of, op.input)) != op.shape:
        raise Unsupported
    return op.input


@rule(nn.Upsample, *(getattr(nn, name) for name in _POOLS + _PADS))
@rule("interpolate upsample upsample_nearest upsample_bilinear", *_POOL_FUNCTIONS)
@rule(*(f"{name}_with_indices" for name in _POOL_FUNCTIONS if "max" in name))
def resample(op: Op) -> Any:
    _require_stateless(op)
    has_indices = isinstance(op.result, tuple)
    shape = tuple(op.result[0].shape) if has_indices else op.shape
    if len(shape) != len(op.input):
        raise Unsupported
    fix(op.input[2:])
    dims = *unchanged_or_fixed(op.input[:2], shape[:2]), *shape[2:]
    return (dims, dims) if has_indices else dims


@rule(nn.MaxUnpool1d, nn.MaxUnpool2d, nn.MaxUnpool3d, *_in_every_rank("max_unpool"))
def unpool(op: Op) -> Dims:
    dims = tie_broadcast([op.input, op.dims(op.arg(1, "indices"))], tuple(map(size_of, op.input)))
    fix(dims[2:])
    return *dims[:2], *op.shape[2:]


@rule("grid_sample")
def grid_sample(op: Op) -> Dims:
    fix([op.input[2:], op.dims(op.arg(1, "grid"))])
    return *op.input[:2], *op.shape[2:]


@rule("pad")
def pad(op: Op) -> Dims:
    fix(channel_counts_in(op.symbolic(op.arg(1, "pad"))))
    amounts, dims = op.arg(1, "pad"), list(op.input)
    if not isinstance(amounts, tuple | list) or op.arg(2, "mode", "constant") != "constant":
        return unchanged_or_fixed(op.input, op.shape)
    amounts = list(amounts)
    for index, axis in zip(range(0, len(amounts), 2), reversed(range(len(dims))), strict=False):
        pair = op.concrete(amounts[index : index + 2])
        if isinstance(dims[axis], Width) and min(pair) >= 0 < max(pair):
            # Zeros that widen a shortcut: their number is as free as any other width.
            before, after = amounts[index : index + 2] = [new_width(amount) for amount in pair]
            dims[axis] = join([before, dims[axis], after])
            op.rewrite(1, "pad", tuple(amounts))
    return unchanged_or_fixed(tuple(dims), op.shape)


@rule("""add sub rsub mul div truediv floordiv mod pow iadd isub imul itruediv addcmul addcdiv lerp where
    maximum minimum clamp clip clamp_min clamp_max masked_fill eq ne lt le gt ge and or xor""")
def broadcast(op: Op) -> Any:
    if not isinstance(op.result, Tensor):
        return arithmetic(op)
    operands = [op.dims(node) for node in op.node.all_input_nodes if isinstance(op.concrete(node), Tensor)]
    return tie_broadcast(operands, op.shape)


def tie_broadcast(operands: list[Dims], shape: tuple[int, ...]) -> Dims:
    result: list[Dim] = []
    for axis in range(-len(shape), 0):
        present = [dims[axis] for dims in operands if len(dims) >= -axis]
        first, *others = [dim for dim in present if size_of(dim) == shape[axis]] or [shape[axis]]
        fix([dim for dim in present if size_of(dim) != shape[axis]])
        for other in others:
            tie(first, other)
        result.append(next((dim for dim in (first, *others) if isinstance(dim, Width)), first))
    return tuple(result)


@rule("numel nelement prod log2 trunc")
def arithmetic(op: Op) -> Any:
    """Python arithmetic on sizes. It is computed again on each run, so it needs no rewriting."""
    if isinstance(op.result, Tensor):
        raise Unsupported
    operands = op.symbolic(op.args)
    sources = channel_counts_in(operands)
    if not sources:
        return op.result
    if isinstance(op.result, tuple | list):
        if operation_name(op.node) != "add":
            raise Unsupported
        return (*operands[0], *operands[1])
    if op.name == "sub" and all(isinstance(operand, Width) for operand in operands) and op.result > 0:
        # The channels that pad the narrower one to the wider.
        wide, narrow = operands
        tie(cut(wide, 0, size_of(narrow)), narrow)
        return cut(wide, size_of(narrow), size_of(wide))
    return Derived(tuple(sources))


@rule("mean sum amax amin max min std var norm vector_norm logsumexp")
def reduce(op: Op) -> Any:
    is_norm = operation_name(op.node).endswith("norm")
    axes = op.concrete(op.arg(2 if is_norm else 1, "dim", op.kwargs.get("axis")))
    if isinstance(axes, Tensor):
        return broadcast(op)
    dims = op.input
    axes = range(len(dims)) if axes is None or isinstance(axes, bool) else axes
    reduced = {axis % len(dims) for axis in ([axes] if isinstance(axes, int) else axes)}
    values = op.result if isinstance(op.result, Tensor) else op.result[0]
    if values.ndim == len(dims):
        result = tuple(1 if axis in reduced else dim for axis, dim in enumerate(dims))
    else:
        result = tuple(dim for axis, dim in enumerate(dims) if axis not in reduced)
    return result if isinstance(op.result, Tensor) else (result, result)


@rule("cat concat concatenate")
def concatenate(op: Op) -> Dims:
    operands: list[Dims] = list(op.symbolic(op.arg(0, "tensors")))
    if any(len(dims) != len(op.shape) for dims in operands):
        raise Unsupported
    axis = op.concrete(op.arg(1, "dim", op.kwargs.get("axis", 0))) % len(op.shape)
    others = tie_broadcast([_without(dims, axis) for dims in operands], _without(op.shape, axis))
    return *others[:axis], join([dims[axis] for dims in operands]), *others[axis:]


@rule("stack")
def stack(op: Op) -> Dims:
    axis = op.concrete(op.arg(1, "dim", 0)) % len(op.shape)
    dims = tie_broadcast(list(op.symbolic(op.arg(0, "tensors"))), _without(op.shape, axis))
    return *dims[:axis], op.shape[axis], *dims[axis:]


def _without(dims: tuple[Any, ...], axis: int) -> tuple[Any, ...]:
    return dims[:axis] + dims[axis + 1 :]
