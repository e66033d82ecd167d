"""The functions and tensor methods known to do nothing but compute, under names that never change.

`operations.toml` lists them, and a saved file can call no others.
"""

import math
import operator
import tomllib
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import torch
import torchvision

from branchify.errors import BranchifyError

Function = Callable[..., Any]

_LISTS = tomllib.loads(files(__package__).joinpath("operations.toml").read_text("utf-8"))
_NAMESPACES = {
    namespace.__name__: namespace
    for namespace in (
        operator,
        math,
        torch,
        torch.nn.functional,
        torch.fft,
        torch.linalg,
        torch.special,
        torchvision.ops,
    )
}
TENSOR_ATTRIBUTES = frozenset(_LISTS["tensor"]["attributes"].split())
TENSOR_METHODS = frozenset(_LISTS["tensor"]["methods"].split())


def expect(value: object, expected: object, message: str) -> None:
    """Stop a run that would leave the one path through the source that was traced."""
    if value != expected:
        raise BranchifyError(message)


@cache
def functions() -> dict[str, Function]:
    """Those of the list that the installed libraries have."""
    table: dict[str, Function] = {"getattr": getattr, "branchify.expect": expect}
    for prefix, names in _LISTS["functions"].items():
        installed = vars(_NAMESPACES[prefix])
        table |= {f"{prefix}.{name}": installed[name] for name in names.split() if name in installed}
    return table


@cache
def function_names() -> dict[Function, str]:
    return {function: name for name, function in reversed(functions().items())}
