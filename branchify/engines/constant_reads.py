"""Let a trace pass code that reads the value of a constant, as torchvision's Normalize checks its std.

torch.export gives no tensor a value. So a real run notes each value that was read, and the trace is told
those that no input had a part in.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from branchify.engines.interface import Tensors, tensors_in

_READS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "equal", "allclose"}
_VARIES = object()


class _Noting(TorchFunctionMode):
    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.values: list[object] = []
        # By storage, so that views count. The tensors are held so that no address is used twice.
        self._varying = {_address(tensor): tensor for tensor in inputs}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        varies = any(_address(tensor) in self._varying for tensor in tensors_in((args, kwargs)))
        if name in _READS:
            self.values.append(_VARIES if varies else result)
        elif varies:
            written = args[0] if name == "__setitem__" else result
            self._varying |= {_address(tensor): tensor for tensor in tensors_in(written)}
        return result


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Telling(TorchFunctionMode):
    def __init__(self, values: Iterator[object]) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        value = next(self._values, _VARIES) if getattr(func, "__name__", "") in _READS else _VARIES
        return func(*args, **kwargs or {}) if value is _VARIES else value


class WithConstantReads(nn.Module):
    """The module, for tracing. `batches` differ in size, since a value may follow from the size alone."""

    def __init__(self, module: nn.Module, batches: list[Tensors]) -> None:
        super().__init__()
        runs = [_values_read(module, inputs) for inputs in batches]
        self.module, self.training = module, False
        self.values = [
            first if all(other == first for other in others) else _VARIES
            for first, *others in zip(*runs, strict=False)
        ]

    def knows_any(self) -> bool:
        return any(value is not _VARIES for value in self.values)

    def forward(self, *inputs: Tensor) -> Any:
        with _Telling(iter(self.values)):
            return self.module(*inputs)


@torch.no_grad()
def _values_read(module: nn.Module, inputs: Tensors) -> list[object]:
    noting = _Noting(inputs)
    with noting:
        module(*inputs)
    return noting.values
