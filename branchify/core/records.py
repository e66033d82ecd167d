"""Dataclasses in a model's output. A program holds each as a dict, with the name of its class last."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from branchify._utils.pickling import stored

_CLASS_KEY = "__dataclass__"


@stored
class OutputClasses(dict[str, type]):
    """By name."""

    def __init__(self, classes: Mapping[str, type] | None = None) -> None:
        super().__init__(classes or {})
        # Engines and torch.export find the tensors only in the containers that torch knows.
        for kind in self.values():
            if kind not in pytree.SUPPORTED_NODES:
                torch.export.register_dataclass(
                    kind, serialized_type_name=f"{kind.__module__}.{kind.__qualname__}"
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return OutputClasses, (dict(self),)


def fields_of(value: Any) -> dict[str, Any] | None:
    """Of a dataclass, those that are set. None for any other value."""
    if not is_dataclass(value) or isinstance(value, type):
        return None
    named = ((field.name, getattr(value, field.name)) for field in fields(value) if field.init)
    return {name: item for name, item in named if item is not None or not isinstance(value, Mapping)}


def as_dicts(output: Any, found: dict[str, type] | None = None) -> Any:
    """`found` gets the classes that were taken apart."""
    if (held := fields_of(output)) is None:
        return _with_items(output, lambda item: as_dicts(item, found))
    if found is not None:
        found[type(output).__qualname__] = type(output)
    return as_dicts(held, found) | {_CLASS_KEY: type(output).__qualname__}


def as_records(output: Any, classes: OutputClasses) -> Any:
    """Undoes `as_dicts`."""
    output = _with_items(output, lambda item: as_records(item, classes))
    if not isinstance(output, dict) or _CLASS_KEY not in output:
        return output
    held, kind = (
        {name: item for name, item in output.items() if name != _CLASS_KEY},
        classes[output[_CLASS_KEY]],
    )
    return kind(**held)


def _with_items(value: Any, change: Callable[[Any], Any]) -> Any:
    """The very container, unless one of its items changes."""
    if not isinstance(value, dict | list | tuple):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [change(item) for item in old]
    if all(after is before for after, before in zip(new, old, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True))
    return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)
