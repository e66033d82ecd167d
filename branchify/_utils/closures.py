"""A deep copy shares its functions with the original, and with them whatever they hold."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any


def rebound(value: Any, twins: Mapping[int, object], seen: frozenset[int] = frozenset()) -> Any:
    """A callable that holds the `twins`, by id, in place of its objects. The same one if it holds none."""
    if id(value) in twins:
        return twins[id(value)]
    if id(value) in seen:
        return value
    again = partial(rebound, twins=twins, seen=seen | {id(value)})
    if isinstance(value, MethodType | BuiltinMethodType) and id(value.__self__) in twins:
        twin = twins[id(value.__self__)]
        return (
            MethodType(value.__func__, twin)
            if isinstance(value, MethodType)
            else getattr(twin, value.__name__)
        )
    if isinstance(value, partial):
        held = [value.func, *value.args]
        new = list(map(again, held))
        return value if _are_same(held, new) else partial(new[0], *new[1:], **value.keywords)
    if not isinstance(value, FunctionType):
        return value

    def cell_again(cell: CellType) -> CellType:
        with suppress(ValueError):  # of a name that was never assigned
            if (contents := again(cell.cell_contents)) is not cell.cell_contents:
                return CellType(contents)
        return cell

    cells, defaults = value.__closure__ or (), value.__defaults__ or ()
    new_cells, new_defaults = tuple(map(cell_again, cells)), tuple(map(again, defaults))
    if _are_same(cells + defaults, new_cells + new_defaults):
        return value
    function = FunctionType(value.__code__, value.__globals__, value.__name__, new_defaults, new_cells)
    function.__kwdefaults__ = value.__kwdefaults__
    vars(function).update(vars(value))
    return function


def _are_same(first: Any, second: Any) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))
