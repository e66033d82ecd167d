"""The functions and tensor methods known to do nothing but compute, under names that never change.

A saved file can call only these.
"""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torchvision

from branchify.errors import BranchifyError

Function = Callable[..., Any]

_OPERATORS = """add sub mul truediv floordiv mod pow matmul neg pos abs invert and_ or_ xor lshift rshift
    eq ne lt le gt ge iadd isub imul itruediv getitem setitem"""
_MATH = "ceil floor trunc sqrt exp log log2 log10 pow prod gcd"
_FACTORIES = """arange linspace eye zeros ones full empty rand randn randint rand_like randn_like normal
    tensor as_tensor"""
_OTHER_METHODS = "float double half bfloat16 int long bool type cpu cuda nelement"
TENSOR_ATTRIBUTES = frozenset({"shape", "dtype", "device", "T", "mT", "real", "imag", "data"})


def expect(value: object, expected: object, message: str) -> None:
    """Stop a run that would leave the one path through the source that was traced."""
    if value != expected:
        raise BranchifyError(message)


@cache
def functions() -> dict[str, Function]:
    # The functions that torch lets a tensor subclass override are the ones that tracing records.
    overridable = {f for group in torch.overrides.get_overridable_functions().values() for f in group}
    table: dict[str, Function] = {
        "getattr": getattr,
        "branchify.expect": expect,
        "torchvision.ops.stochastic_depth": torchvision.ops.stochastic_depth,
    }
    for prefix, names in (("operator", _OPERATORS), ("math", _MATH), ("torch", _FACTORIES)):
        owner = {"operator": operator, "math": math, "torch": torch}[prefix]
        table |= {f"{prefix}.{name}": getattr(owner, name) for name in names.split()}
    for namespace in (torch.nn.functional, torch, torch.fft, torch.linalg, torch.special):
        for name, value in vars(namespace).items():
            if name.startswith("_") or not callable(value) or isinstance(value, type):
                continue
            is_operator = hasattr(torch.ops.aten, name) and namespace is torch.nn.functional
            if (value in overridable or is_operator) and value is not torch.from_file:
                table[f"{namespace.__name__}.{name}"] = value
    return table


@cache
def function_names() -> dict[Function, str]:
    return {function: name for name, function in reversed(functions().items())}


def is_pure_method(name: str) -> bool:
    is_operator = hasattr(torch.Tensor, name) and hasattr(torch.ops.aten, name)
    return not name.startswith("_") and (is_operator or name in _OTHER_METHODS.split())
