"""A forward as plain data: a list of steps, and the runs of steps that were one block of the source."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from torch.fx.node import map_aggregate

from branchify._utils.pickling import stored
from branchify.nn.programs.operations import Function


@stored
@dataclass(frozen=True)
class Ref:
    """The result of an earlier step."""

    step: int


@stored
@dataclass(frozen=True)
class Step:
    """One fx node as plain data. A function from `operations` is held by name, any other as itself."""

    op: str
    target: str | Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Program = tuple[Step, ...]


class Block(NamedTuple):
    """The steps of one call of the module at `path`, or with no path, steps that are checkpointed."""

    path: str | None
    start: int
    stop: int
    args: tuple[Any, ...] = ()
    result: Any = None

    def crosses(self, other: "Block") -> bool:
        """Whether they overlap and neither holds the other."""
        first, second = sorted((self, other), key=lambda block: block.start)
        return first.start < second.start < first.stop < second.stop


def steps_in(value: Any) -> list[int]:
    """The steps that a nested value refers to."""
    items: list[Any] = []
    map_aggregate(value, items.append)
    return [item.step for item in items if isinstance(item, Ref)]


def last_reads(program: Program, blocks: Iterable[Block] = ()) -> dict[int, int]:
    """For each step whose result is read, the last position at which it is."""
    reads = [(index, (step.args, step.kwargs)) for index, step in enumerate(program)]
    for block in blocks:
        reads += [(block.start, block.args), (block.stop, block.result)]
    reads.sort(key=lambda read: read[0])
    return {step: position for position, value in reads for step in steps_in(value)}


def count_kept(program: Program, steps: Iterable[int]) -> list[int]:
    """At each position, how many of these steps have run and are still to be read."""
    last_read, changes = last_reads(program), [0] * (len(program) + 1)
    for step in last_read.keys() & steps:
        changes[step + 1] += 1
        changes[last_read[step] + 1] -= 1
    return list(accumulate(changes))


def infer_block(program: Program, path: str, recorded: Iterable[Block]) -> Block | None:
    """The call of a module that has no record, where its layers and inner blocks leave no doubt about it."""
    prefix = f"{path}."
    calls = {index: str(step.target) for index, step in enumerate(program) if step.op == "call_module"}
    layers = [(index, index + 1) for index, target in calls.items() if target.startswith(prefix)]
    inner = [(block.start, block.stop) for block in recorded if (block.path or "").startswith(prefix)]
    if not layers:
        return None
    starts, stops = zip(*layers, *inner, strict=True)
    start, stop = min(starts), max(stops)
    is_interrupted = any(start <= i < stop and not target.startswith(prefix) for i, target in calls.items())
    # An operation after the last layer, such as a residual sum, may or may not belong to the module.
    ends_clearly = program[stop].op in ("call_module", "output") or any(stop == end for _, end in inner)
    made = [step for step, read in last_reads(program).items() if start <= step < stop <= read]
    if is_interrupted or not ends_clearly or len(made) != 1:
        return None
    read = steps_in([(step.args, step.kwargs) for step in program[start:stop]])
    args = tuple(Ref(step) for step in dict.fromkeys(read) if step < start)
    return Block(path, start, stop, args, Ref(made[0]))
