"""Channel counts as sums of unknowns, and the constraints between them. No torch.

A `Space` is a run of channels that can only change size as a whole. A `Width` lays spaces end to end, so a
concat adds widths, a flatten repeats one, a slice cuts one, and a residual add ties two together. Every
constraint is recorded by redefining a space in terms of others, which leaves the remaining ones
independent: any positive size for each gives a network that runs.
"""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from math import gcd
from typing import Any


@dataclass(eq=False)
class Space:
    size: int  # in the source
    fixed: bool = False
    fixed_by: str | None = None
    interleaved: bool = False  # repeated, it reads aabb and not abab; only inheritance cares
    definition: "tuple[Run, ...]" = ()


Run = tuple[Space, int]  # a space, repeated


@dataclass(frozen=True, eq=False)
class Width:
    parts: tuple[Run, ...]

    def runs(self) -> list[Run]:
        """The same width in spaces that have no definition."""
        flat: list[Run] = []
        pending = list(reversed(self.parts))
        while pending:
            space, count = pending.pop()
            if space.definition:
                pending += [(inner, count * times) for inner, times in reversed(space.definition)]
            elif flat and flat[-1][0] is space:
                flat[-1] = (space, flat[-1][1] + count)
            else:
                flat.append((space, count))
        return flat


# The length of a tensor's axis: an int when it has nothing to do with channels.
Dim = Width | int
Sizes = Mapping[Space, int]


def new_width(size: int) -> Dim:
    # A single channel is a gate or a broadcast, and must stay single.
    return Width(((Space(size), 1),)) if size > 1 else size


def runs(dim: Dim) -> list[Run]:
    if isinstance(dim, Width):
        return dim.runs()
    return [(Space(dim, fixed=True), 1)] if dim else []


def size_of(dim: Dim, sizes: Sizes | None = None) -> int:
    """The length in the source, or with some spaces resized."""
    if not isinstance(dim, Width):
        return dim
    if not sizes:
        return sum(space.size * count for space, count in dim.parts)
    return sum(sizes.get(space, space.size) * count for space, count in dim.runs())


def widths_in(value: Any) -> Iterator[Width]:
    if isinstance(value, Width):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from widths_in(item)


def spaces_in(value: Any) -> list[Space]:
    return list(dict.fromkeys(space for width in widths_in(value) for space, _ in width.runs()))


def fix(value: Any) -> None:
    """Keep every width in a nested value at its size in the source."""
    for space in spaces_in(value):
        space.fixed = True


def join(dims: list[Dim]) -> Dim:
    if not any(isinstance(dim, Width) for dim in dims):
        return sum(map(size_of, dims))
    return Width(tuple(run for dim in dims for run in runs(dim)))


def repeat(dim: Dim, times: int) -> Dim:
    if isinstance(dim, Width):
        return Width(tuple((space, count * times) for space, count in dim.parts))
    return dim * times


def interleave(dim: Dim, times: int) -> Dim:
    """Each channel followed by its repeats, as in a flattened feature map."""
    for space in spaces_in(dim):
        space.interleaved |= times > 1
    return repeat(dim, times)


def cut(dim: Dim, start: int, stop: int) -> Dim:
    """Channels `start` to `stop`, as numbered in the source."""
    if not isinstance(dim, Width) or start >= stop:
        return max(stop - start, 0)
    head, _ = _split(dim.runs(), stop)
    return Width(tuple(_split(Width(tuple(head)).runs(), start)[1]))


def tie(first: Dim, second: Dim) -> None:
    """Keep two lengths that are equal in the source equal in every branch."""
    if not isinstance(first, Width) or not isinstance(second, Width):
        fix((first, second))
        return
    # What both sides hold is equal already. Matching it by position would tie a width to its own rotation.
    ours, theirs = _counts(first), _counts(second)
    left, right = deque(_without(first, ours & theirs)), deque(_without(second, ours & theirs))
    while left and right:
        a, b = _next_run(left), _next_run(right)
        if _length(a) > _length(b):
            a, b, left, right = b, a, right, left
        if _length(a) == _length(b):
            _tie_runs(a, b)
        else:
            left.appendleft(a)
            head, tail = _split([b], _length(a))
            right.extendleft(reversed(head + tail))


def equal_part(dim: Dim, count: int) -> Dim:
    """One of `count` consecutive parts, all tied to each other."""
    size = size_of(dim) // count
    if not isinstance(dim, Width) or len(dim.runs()) == 1:
        return divide(dim, count)
    first, *others = (cut(dim, a, b) for a, b in pairwise(range(0, size * count + 1, size)))
    for other in others:
        tie(first, other)
    return first


def divide(dim: Dim, divisor: int) -> Dim:
    """The quotient, with the width kept a multiple of `divisor`."""
    if not isinstance(dim, Width):
        return dim // divisor
    if any(_length(run) % divisor for run in dim.runs()):
        return equal_part(dim, divisor)
    while uneven := [(space, count) for space, count in dim.runs() if count % divisor]:
        space, count = uneven[0]
        factor = divisor // gcd(divisor, count)
        if space.size % factor:
            return equal_part(dim, divisor)
        _define(space, [(Space(space.size // factor), factor)])
    return Width(tuple((space, count // divisor) for space, count in dim.runs()))


def _counts(width: Width) -> Counter[Space]:
    counts: Counter[Space] = Counter()
    for space, count in width.runs():
        counts[space] += count
    return counts


def _without(width: Width, removed: Counter[Space]) -> Iterator[Run]:
    for space, count in width.runs():
        taken = min(count, removed[space])
        removed[space] -= taken
        if count > taken:
            yield space, count - taken


def _length(run: Run) -> int:
    return run[0].size * run[1]


def _next_run(queue: deque[Run]) -> Run:
    queue.extendleft(reversed(Width((queue.popleft(),)).runs()))
    return queue.popleft()


def _define(space: Space, definition: list[Run]) -> None:
    space.definition = tuple(definition)
    for inner, _ in definition:
        inner.fixed |= space.fixed
        inner.fixed_by = inner.fixed_by or space.fixed_by
        inner.interleaved |= space.interleaved


def _split(whole: list[Run], offset: int) -> tuple[list[Run], list[Run]]:
    for index, (space, count) in enumerate(whole):
        if offset >= space.size * count:
            offset -= space.size * count
            continue
        copies, remainder = divmod(offset, space.size)
        before, after = [(space, copies)], [(space, count - copies)]
        if remainder:
            low, high = Space(remainder), Space(space.size - remainder)
            _define(space, [(low, 1), (high, 1)])
            before, after = [(space, copies), (low, 1)], [(high, 1), (space, count - copies - 1)]
        head, tail = whole[:index] + before, after + whole[index + 1 :]
        return [run for run in head if run[1]], [run for run in tail if run[1]]
    return whole, []


def _tie_runs(a: Run, b: Run) -> None:
    (small, _), (large, _) = sorted((a, b), key=lambda run: run[0].size)
    if small is large:
        return
    unit = small
    if large.size % small.size:
        unit = Space(gcd(small.size, large.size))
        _define(small, [(unit, small.size // unit.size)])
    _define(large, [(unit, large.size // unit.size)])
