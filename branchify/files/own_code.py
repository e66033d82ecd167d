"""What the forward of a user's module calls, found by reading its code and without running it."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from types import CodeType, FunctionType
from typing import Any

from torch import nn


def called_by(kind: type[nn.Module]) -> list[Callable[..., object]]:
    """The functions, such as those hidden with torch.fx.wrap, named tuples and dataclasses that it names.

    The search follows the methods and helpers of the forward's own package, and enters no other.
    """
    forward = inspect.unwrap(kind.forward)
    if not inspect.isfunction(forward):
        return []
    packages = {_package(kind), _package(forward)} - {"torch", "branchify"}
    found: list[Callable[..., object]] = []
    pending, seen = [forward], {forward}
    while pending:
        function = pending.pop()
        names = list(_names_in(function.__code__))
        called = [item for item in _globals_named(function, names, packages) if _can_be_a_step(item)]
        methods = [vars(base).get(name) for base in kind.__mro__ for name in names]
        found += called
        for item in map(inspect.unwrap, filter(callable, called + methods)):
            if inspect.isfunction(item) and _package(item) in packages and item not in seen:
                seen.add(item)
                pending.append(item)
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    """Also those in its lambdas and comprehensions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _globals_named(function: FunctionType, names: list[str], packages: set[str]) -> list[Any]:
    """With those that it reaches through one of the user's own modules, as in `ops.squash(x)`."""
    named = [function.__globals__.get(name) for name in names]
    modules = [item for item in named if inspect.ismodule(item) and _package(item) in packages]
    return named + [vars(module).get(name) for module in modules for name in names]


def _can_be_a_step(item: object) -> bool:
    is_named_tuple = isinstance(item, type) and issubclass(item, tuple) and hasattr(item, "_fields")
    return is_named_tuple or (isinstance(item, type) and is_dataclass(item)) or inspect.isfunction(item)


def _package(item: Any) -> str:
    name: str = item.__name__ if inspect.ismodule(item) else item.__module__ or ""
    return name.partition(".")[0]
