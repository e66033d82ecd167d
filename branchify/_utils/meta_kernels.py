"""Shortcuts for the commonest operations on the meta device, where torch takes up to a millisecond each."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_ELEMENTWISE = "add sub mul div relu silu gelu mish sigmoid hardswish hardsigmoid hardtanh leaky_relu clone"
_OUT_OF_PLACE = {getattr(aten, name) for name in _ELEMENTWISE.split()}
_IN_PLACE = {getattr(aten, f"{name}_") for name in _ELEMENTWISE.split() if name != "clone"}


class FastMeta(TorchDispatchMode):
    """Answers only where the result plainly looks like the first argument. torch checks all the rest."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = func.overloadpacket
        if not kwargs and args and _is_plain(args[0]):
            x, others = args[0], [arg for arg in args[1:] if isinstance(arg, Tensor)]
            if kind is aten.native_batch_norm and all(_fits(t, x, x.shape[1:2]) for t in others):
                return _like(x), _empty(x, 0), _empty(x, 0)
            if (kind in _OUT_OF_PLACE or kind in _IN_PLACE) and all(_broadcasts(t, x) for t in others):
                return x if kind in _IN_PLACE else _like(x)
            if func is aten.mean.dim and x.ndim == 4 and args[1:] in (([2, 3], True), ([-1, -2], True)):
                return _empty(x, *x.shape[:2], 1, 1)
        return func(*args, **(kwargs or {}))


def _is_plain(x: object) -> bool:
    if not isinstance(x, Tensor) or not x.is_meta or not x.is_floating_point():
        return False
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)


def _like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _empty(x: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=x.dtype, device="meta")


def _fits(tensor: Tensor, x: Tensor, shape: tuple[int, ...]) -> bool:
    return tensor.is_meta and tensor.dtype == x.dtype and tensor.shape == shape


def _broadcasts(tensor: Tensor, x: Tensor) -> bool:
    tail = x.shape[x.ndim - tensor.ndim :]
    return _fits(tensor, x, tuple(1 if n == 1 else m for n, m in zip(tensor.shape, tail, strict=False)))
