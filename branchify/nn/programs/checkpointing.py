"""Choose the steps to compute again in the backward pass, for a program whose source chose none."""

from itertools import pairwise
from math import isqrt

from torch import nn

from branchify.nn.programs.steps import Block, Program, Step, count_kept, steps_in

_IN_PLACE_OPERATORS = {f"operator.{name}" for name in ("iadd", "isub", "imul", "itruediv", "setitem")}


def even_segments(program: Program, owner: nn.Module) -> list[Block]:
    """About the root of the program's length in number, each starting where the fewest values are kept."""
    kept, output = count_kept(program, range(len(program))), len(program) - 1
    overwritten = {
        step for writer in program if _is_in_place(writer, owner) for step in steps_in(writer.args[:1])
    }
    # A segment is computed again from its inputs, so they must stay as they were.
    at_risk = count_kept(program, overwritten)
    safe = [position for position in range(1, output) if not at_risk[position]]
    length, starts = max(2, isqrt(len(program))), list[int]()
    for first in range(1, output, length):
        if near := [position for position in safe if first <= position < first + length]:
            starts.append(min(near, key=kept.__getitem__))
    return [Block(None, start, stop) for start, stop in pairwise([*starts, output])]


def _is_in_place(step: Step, owner: nn.Module) -> bool:
    name = str(step.target)
    if step.op == "call_module":
        return bool(getattr(owner.get_submodule(name), "inplace", False))
    return name in _IN_PLACE_OPERATORS or name.endswith("_") or bool(step.kwargs.get("inplace"))
