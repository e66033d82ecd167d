"""Between a model's nested outputs and the flat, named tensors of an engine."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from branchify.errors import BranchifyError

Tensors = tuple[Tensor, ...]
_PLAIN_VALUES = (type(None), bool, int, float, str)


class Repacked(nn.Module):
    """The module, with `repack` applied to its output."""

    def __init__(self, module: nn.Module, repack: Callable[[Any], Any]) -> None:
        super().__init__()
        self.module, self.repack = module, repack
        self.training = False

    def forward(self, *inputs: Tensor) -> Any:
        return self.repack(self.module(*inputs))


def tensors_in(output: Any) -> Tensors:
    return tuple(leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor))


def with_plain_containers(output: Any) -> Any:
    """Named tuples and records as dicts, which a file can hold without their classes."""
    if (fields := _fields(output)) is not None:
        return {name: with_plain_containers(value) for name, value in fields.items()}
    if isinstance(output, tuple | list):
        values = [with_plain_containers(value) for value in output]
        return values if isinstance(output, list) else tuple(values)
    return output


def _fields(output: Any) -> Mapping[Any, Any] | None:
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return dict(zip(output._fields, output, strict=True))
    return output if isinstance(output, Mapping) else None


class Structure:
    """The containers around an output's tensors. Engines give the tensors alone, and this puts them back."""

    def __init__(self, output: Any) -> None:
        leaves, self._spec = pytree.tree_flatten(output)
        unknown = [leaf for leaf in leaves if not isinstance(leaf, (Tensor, *_PLAIN_VALUES))]
        if unknown or not tensors_in(output):
            raise BranchifyError(
                f"The model returns a {type((unknown or [output])[0]).__name__}. "
                "Wrap it in a module that returns a tensor, or a tuple, dict or named tuple of tensors."
            )
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def fill(self, tensors: Iterable[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is Tensor else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._spec)


def output_names(output: Any) -> list[str]:
    """A name for each tensor: `logits` if it stands alone, else its key or field, else `output0` and on."""
    return ["logits"] if isinstance(output, Tensor) else list(_names(output, ""))


def _names(output: Any, path: str) -> Iterator[str]:
    if isinstance(output, Tensor):
        yield path
    elif (fields := _fields(output)) is not None:
        for key, value in fields.items():
            yield from _names(value, f"{path}_{key}" if path else str(key))
    elif isinstance(output, tuple | list):
        for index, value in enumerate(output):
            yield from _names(value, f"{path}_{index}" if path else f"output{index}")
    elif not isinstance(output, _PLAIN_VALUES):  # a record that is registered with torch
        for keys, value in pytree.tree_leaves_with_path(output):
            yield from _names(value, (path + pytree.keystr(keys)).replace(".", "_").removeprefix("_"))
