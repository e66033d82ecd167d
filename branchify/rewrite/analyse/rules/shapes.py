"""Rules for operations that read sizes or move channels, and so may hold a width as a literal."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from math import prod
from typing import Any

from torch import Tensor, fx, nn

from branchify.rewrite.analyse.rules.pointwise import channel_counts_in, tie_broadcast
from branchify.rewrite.analyse.rules.registry import Derived, Dims, Op, Unsupported, operation_name, rule
from branchify.rewrite.analyse.widths import (
    Dim,
    Width,
    cut,
    divide,
    equal_part,
    fix,
    interleave,
    repeat,
    size_of,
    spaces_in,
    tie,
)


@rule("getattr")
def attribute(op: Op) -> Any:
    if op.args[1] in ("shape", "data"):
        return op.input
    if op.args[1] in ("dtype", "device"):
        return None
    if op.args[1] in ("values", "indices"):
        return op.symbolic(op.args[0])[0]
    raise Unsupported


@rule("size")
def size(op: Op) -> Any:
    axis = op.concrete(op.arg(1, "dim"))
    return op.input if axis is None else op.input[axis]


def _listed(op: Op, name: str) -> Any:
    """The sizes or axes of a method that takes them either as one tuple or one by one."""
    first = op.arg(1, name)
    return first if isinstance(op.concrete(first), tuple | list) else tuple(op.args[1:])


@rule("permute")
def permute(op: Op) -> Dims:
    return tuple(op.input[axis] for axis in op.concrete(_listed(op, "dims")))


@rule("transpose swapaxes")
def transpose(op: Op) -> Dims:
    dims = list(op.input)
    a, b = op.concrete((op.arg(1, "dim0"), op.arg(2, "dim1")))
    dims[a], dims[b] = dims[b], dims[a]
    return tuple(dims)


def _matching_runs(before: tuple[int, ...], after: tuple[int, ...]) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest runs of axes that hold the same elements before and after a reshape."""
    sources, targets = ([axis for axis, n in enumerate(shape) if n > 1] for shape in (before, after))
    while sources:
        left, right = [sources.pop(0)], [targets.pop(0)]
        while gap := prod(before[axis] for axis in left) - prod(after[axis] for axis in right):
            right.append(targets.pop(0)) if gap > 0 else left.append(sources.pop(0))
        yield left, right


def _reshaped(dims: Dims, shape: tuple[int, ...], stretchy: frozenset[int] = frozenset()) -> Dims:
    """Of the axes that a width is divided into, a stretchy one follows it, or else the longest."""
    result: list[Dim] = list(shape)
    fix([dim for dim in dims if size_of(dim) == 1])
    for sources, targets in _matching_runs(tuple(map(size_of, dims)), shape):
        widths = [dims[axis] for axis in sources if isinstance(dims[axis], Width)]
        if not widths:
            continue
        fix(widths[1:])
        length = size_of(widths[0])
        target = max(targets, key=lambda axis: (axis in stretchy, shape[axis] == length, shape[axis], axis))
        if shape[target] % length == 0:
            leads = dims[sources[0]] is widths[0]
            result[target] = (interleave if leads else repeat)(widths[0], shape[target] // length)
        elif length % shape[target] == 0:
            result[target] = equal_part(widths[0], length // shape[target])
        else:
            raise Unsupported
    return tuple(result)


@rule(nn.Flatten, "flatten squeeze unsqueeze")
def flatten(op: Op) -> Dims:
    return _reshaped(op.input, op.shape)


@rule("view reshape")
def reshape(op: Op) -> Dims:
    given = _listed(op, "shape" if "shape" in op.kwargs else "size")
    lengths = op.symbolic(given)
    if len(lengths) != len(op.shape) or not all(isinstance(n, int) for n in op.concrete(given)):
        raise Unsupported
    stretchy = frozenset(axis for axis, n in enumerate(lengths) if n == -1 or channel_counts_in(n))
    dims = _reshaped(op.input, op.shape, stretchy)
    literals: dict[int, Dim] = {}
    for axis, (dim, length) in enumerate(zip(dims, lengths, strict=True)):
        if isinstance(length, Width):
            tie(dim, length)
        elif not isinstance(dim, Width):
            fix(channel_counts_in(length))
        elif isinstance(length, Derived):
            _keep_in_proportion(dim, length)
        elif axis not in stretchy:
            if isinstance(given, fx.Node) or isinstance(given[axis], fx.Node):
                fix(dim)  # computed from the image or batch size, so no literal can replace it
            else:
                literals[axis] = dim
    if literals:
        del op.args[2:]
        name = "shape" if "shape" in op.kwargs else "size"
        op.rewrite(1, name, tuple(literals.get(axis, length) for axis, length in enumerate(given)))
    return dims


def _keep_in_proportion(dim: Width, length: Derived) -> None:
    """A length such as `channels // heads` may be worked out from the width of another tensor."""
    if set(spaces_in(dim)) == set(spaces_in(length.sources)):
        return
    source, *others = dict.fromkeys(length.sources)
    narrow, wide = sorted((dim, source), key=size_of)
    times, remainder = divmod(size_of(wide), size_of(narrow))
    if others or remainder:
        fix([dim, length.sources])
    else:
        tie(repeat(narrow, times), wide)


@rule(nn.PixelShuffle, nn.PixelUnshuffle, "pixel_shuffle pixel_unshuffle")
def pixel_shuffle(op: Op) -> Dims:
    *leading, channels, height, width = op.input
    fix([height, width])
    before, after = size_of(channels), op.shape[-3]
    if after >= before:
        return *leading, interleave(channels, after // before), *op.shape[-2:]
    kept = divide(channels, before // after)
    interleave(kept, before // after)
    return *leading, kept, *op.shape[-2:]


@rule("view_as reshape_as")
def reshape_as(op: Op) -> Dims:
    other = op.dims(op.arg(1, "other"))
    stretchy = frozenset(axis for axis, dim in enumerate(other) if isinstance(dim, Width))
    return tie_broadcast([_reshaped(op.input, op.shape, stretchy), other], op.shape)


@rule("expand_as")
def expand_as(op: Op) -> Dims:
    return tie_broadcast([op.input, op.dims(op.arg(1, "other"))], op.shape)


@rule("expand")
def expand(op: Op) -> Dims:
    lengths = op.symbolic(_listed(op, "size"))
    fix(channel_counts_in([n for n in lengths if not isinstance(n, Width)]))
    wanted = (
        n if isinstance(n, Width) else 1 if n == -1 else size
        for n, size in zip(lengths, op.shape, strict=True)
    )
    return tie_broadcast([op.input, tuple(wanted)], op.shape)


@rule("zeros ones empty full rand randn new_zeros new_ones new_empty new_full")
def new_tensor(op: Op) -> Dims:
    args = op.symbolic(op.args[1:] if op.node.op == "call_method" else op.args)
    lengths = args[0] if args and isinstance(args[0], tuple | list) else args
    if len(lengths) != len(op.shape) or not all(isinstance(n, Width | int) for n in lengths):
        raise Unsupported
    return tuple(lengths)


@rule("split chunk")
def split(op: Op) -> tuple[Dims, ...]:
    dims = op.input
    axis = op.concrete(op.arg(2, "dim", 0)) % len(dims)
    lengths = [piece.shape[axis] for piece in op.result]
    name = next((key for key in op.kwargs if key != "dim"), "split_size")
    if not isinstance(dims[axis], Width):
        fix(channel_counts_in(op.symbolic(op.arg(1, name))))
        parts: list[Dim] = list(lengths)
    elif len(set(lengths)) == 1:
        parts = [equal_part(dims[axis], len(lengths))] * len(lengths)
    elif operation_name(op.node) == "split":
        parts = [cut(dims[axis], a, b) for a, b in pairwise(accumulate(lengths, initial=0))]
    else:
        raise Unsupported
    if isinstance(dims[axis], Width) and operation_name(op.node) == "split":
        op.rewrite(1, name, parts)
    return tuple((*dims[:axis], part, *dims[axis + 1 :]) for part in parts)


@rule("unbind")
def unbind(op: Op) -> tuple[Dims, ...]:
    dims = list(op.input)
    fix(dims.pop(op.concrete(op.arg(1, "dim", 0))))
    return (tuple(dims),) * len(op.result)


@rule("getitem")
def getitem(op: Op) -> Any:
    container, index = op.args
    if not isinstance(op.concrete(container), Tensor):
        return op.symbolic(container)[op.concrete(index)]
    return _index(op)


@rule("setitem")
def setitem(op: Op) -> None:
    target = _index(op)
    if isinstance(op.concrete(op.args[2]), Tensor):
        tie_broadcast([target, op.dims(op.args[2])], tuple(map(size_of, target)))


def _index(op: Op) -> Dims:
    """The result of `x[...]`, with the bounds of any slice of channels rewritten."""
    items = list(op.args[1]) if isinstance(op.args[1], tuple) else [op.args[1]]
    if not all(item is None or isinstance(item, slice | int | type(...)) for item in op.concrete(items)):
        raise Unsupported
    dims = list(op.input)
    result: list[Dim] = []
    for position, item in enumerate(list(items)):
        if item is None:
            result.append(1)
        elif item is ...:
            skipped = len(dims) - sum(later is not None for later in items[position + 1 :])
            result, dims = result + dims[:skipped], dims[skipped:]
        elif not isinstance(item, slice):
            fix([dims.pop(0), channel_counts_in(op.symbolic(item))])
        else:
            dim = dims.pop(0)
            start, stop, step = op.concrete(item).indices(size_of(dim))
            if not isinstance(dim, Width) or step != 1:
                fix([dim, channel_counts_in(op.symbolic(item))])
                result.append(len(range(start, stop, step)))
                continue
            result.append(cut(dim, start, stop))
            if item != slice(None):
                items[position] = slice(cut(dim, 0, start), cut(dim, 0, stop))
                op.rewrite(1, "index", tuple(items))
    return (*result, *dims)
