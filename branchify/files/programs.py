"""The one check on what a file may run. A trunk or a branch passes it both to be saved and to be loaded.

A program becomes Python source, so the check covers what each step calls and every name and value in it.
"""

import keyword
import unicodedata
from collections.abc import Iterator
from typing import Any

import torch
from timm.layers import Format
from torch import nn

from branchify.files import limits
from branchify.nn.programs.operations import TENSOR_ATTRIBUTES, TENSOR_METHODS, functions
from branchify.nn.programs.steps import Ref, Step

_PLAIN_VALUES = (type(None), type(...), bool, int, float, str, Ref, Format)
_TORCH_VALUES = (torch.dtype, torch.device, torch.layout, torch.memory_format)


class NotAllowed(Exception):
    """Something that a file may not do."""


def check_programs(subnet: nn.Module) -> None:
    for name, program in vars(subnet).items():
        if name.endswith("_program") and program is not None:
            _check_program(program, subnet)
        if name.endswith("_blocks") and program is not None:
            _check_blocks(program)


def _check_blocks(rows: Any) -> None:
    """Blocks only say which steps belong together, so they hold positions and plain values."""
    limits.require("blocks in one program", len(rows), limits.MAX_STEPS)
    for path, start, stop, *values in rows:
        is_range = type(start) is type(stop) is int and 0 < start <= stop <= limits.MAX_STEPS
        is_plain = all(isinstance(value, _PLAIN_VALUES) for value in _leaves(values))
        if not (isinstance(path, str | None) and is_range and is_plain):
            raise NotAllowed(f"the block {path!r:.80} is not a range of steps")


def _check_program(program: Any, subnet: nn.Module) -> None:
    limits.require("steps in one program", len(program), limits.MAX_STEPS)
    modules: set[int] = set()  # the steps whose result is a module
    for index, step in enumerate(program):
        if type(step) is not Step:
            raise NotAllowed(f"step {index} is a {type(step).__name__}")
        if not _is_listed(step, subnet) or not all(map(_is_name, step.kwargs)):
            raise NotAllowed(f"step {index} uses {step.target!r:.80}, which is not an allowed operation")
        values = list(_leaves([step.args, step.kwargs]))
        for value in values:
            if not isinstance(value, _PLAIN_VALUES + _TORCH_VALUES):
                raise NotAllowed(f"step {index} passes a {type(value).__name__} to {step.target!r:.80}")
            if isinstance(value, Ref) and (type(value.step) is not int or not 0 <= value.step < index):
                raise NotAllowed(f"step {index} reads a step that does not come before it")
            # Listed methods and indexing are harmless on tensors, numbers and containers alone.
            if isinstance(value, Ref) and value.step in modules and not callable(step.target):
                raise NotAllowed(f"step {index} treats a module as a value")
        limits.check_allocation(step.target, values)
        if step.op == "get_attr" and isinstance(_member(subnet, str(step.target)), nn.Module):
            modules.add(index)


def _is_listed(step: Step, subnet: nn.Module) -> bool:
    match step.op, step.target, step.args:
        case ("placeholder", "x", ()) | ("output", "output", (_,)):
            return True
        case "call_function", "getattr", (Ref(), str(name)):
            return name in TENSOR_ATTRIBUTES
        case "call_function", str(name), _:
            return name != "getattr" and name in functions()
        case "call_function", function, _:
            return callable(function)  # a file can only get one from the model that the user passes
        case "call_method", str(name), (Ref(), *_):
            return name in TENSOR_METHODS
        case "call_module" | "get_attr", str(path), _:
            return _is_safe_in_source(path) and _member(subnet, path) is not None
    return False


def _member(module: Any, path: str) -> Any:
    """The layer or tensor that a path leads to through registered children, else None."""
    for name in path.split("."):
        if not isinstance(module, nn.Module):
            return None
        module = getattr(module, name, None)
    return module if isinstance(module, nn.Module | torch.Tensor) else None


def _is_safe_in_source(text: str) -> bool:
    # Python normalises the names in source, so a look-alike letter could reach another attribute.
    return text.isprintable() and not {'"', "\\"} & set(text) and unicodedata.is_normalized("NFKC", text)


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
