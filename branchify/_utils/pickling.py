"""Keep the layout of the package out of pickles."""

from typing import TypeVar

C = TypeVar("C", bound=type)


def stored(kind: C) -> C:
    """Pickles then name the class `branchify.X`, wherever it moves. List it in `branchify/__init__.pyi`."""
    kind.__module__ = "branchify"
    return kind
