"""Decide every width and group count. Arithmetic only: no module or tensor is touched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import floor, gcd, lcm, prod, sqrt

import numpy as np

from branchify.nn.plan import Cost
from branchify.rewrite.analyse.rules.registry import Connection
from branchify.rewrite.analyse.widths import Dim, Sizes, Space, Width, runs, size_of, spaces_in
from branchify.rewrite.solve.cost_model import Choice, CostModel, Term
from branchify.rewrite.solve.scheme import Alignment, alignments
from branchify.rewrite.solve.search import Array, Quadratic, refine, relax, round_by_kind
from branchify.rewrite.trace.graphs import BATCH

# How far a branch may be from an equal share before alignment gives way.
SHARE_TOLERANCE = 0.1


@dataclass(frozen=True)
class Problem:
    """The trunk or a branch, before its widths are chosen."""

    model: CostModel
    stage_of: Mapping[Space, int]  # the spaces that are this part's to size
    connections: Mapping[str, Connection]
    grouped: Sequence[str]


@dataclass(frozen=True)
class Solution:
    trunk: Choice
    branches: tuple[Choice, ...]


def solve_paper(trunk: Problem, branch: Problem, shared_groups: int, groups: Sequence[int]) -> Solution:
    """A width c becomes floor(c * sqrt(g / N) / g) * g, and the last shared stage suits every g."""
    shared = _by_formula(trunk, {}, shared_groups, sqrt(shared_groups))
    read = spaces_in([branch.connections[path].inputs for path in branch.grouped])
    feeding = {(trunk.stage_of[space], space.size) for space in read if space in trunk.stage_of}
    sizes = dict(shared.sizes)
    for space, stage in trunk.stage_of.items():
        multiples = (lcm(common, shared_groups) for common in (prod(groups), lcm(*groups)))
        multiple = next((m for m in multiples if 2 * m <= sizes[space]), 1)
        if (stage, space.size) in feeding:
            sizes[space] -= sizes[space] % multiple
    branches = tuple(_by_formula(branch, sizes, g, sqrt(g / len(groups))) for g in groups)
    return Solution(Choice(sizes, shared.groups), branches)


def _by_formula(problem: Problem, given: Sizes, groups: int, factor: float) -> Choice:
    assigned = _assign_groups(problem, given, groups)
    steps = _steps(problem, assigned, Alignment(1, 1))
    sizes = {}
    for space, needed in steps.items():
        step = lcm(needed, groups) if space.size * factor >= groups else needed
        sizes[space] = max(floor(space.size * factor / step), 1) * step
    return Choice({**given, **sizes}, assigned)


def solve_parity(
    trunk: Problem,
    branch: Problem,
    shared_groups: int,
    groups: Sequence[int],
    total: Cost,
    tolerance: float,
    block: int,
) -> Solution:
    """The best-aligned widths whose trunk and branches cost `total`, or failing that the nearest ones."""
    budget = _pair(total)
    slack = np.maximum(tolerance / 4 * budget, 0.5)
    attempts = []
    preferred = alignments(block)
    for ladder in (preferred[start:] for start in range(len(preferred))):
        shared = Choice()
        if shared_groups > 1:
            shared = _fit(trunk, {}, shared_groups, _pair(trunk.model.cost(Choice())), slack, ladder)
        remaining = budget - _pair(trunk.model.cost(shared))
        fitted, costs = {}, []
        # The most groups mean the coarsest steps: those go first, and the rest absorb their error.
        for done, index in enumerate(sorted(range(len(groups)), key=lambda i: -groups[i])):
            share = np.maximum(remaining / (len(groups) - done), 1)
            fitted[index] = _fit(branch, shared.sizes, groups[index], share, slack, ladder)
            costs.append(_pair(branch.model.cost(fitted[index])))
            remaining -= costs[-1]
        solution = Solution(shared, tuple(fitted[index] for index in range(len(groups))))
        miss = max(np.abs(remaining / budget).max() - tolerance, 0)
        unequal = np.abs(costs / np.maximum(np.mean(costs, axis=0), 1) - 1).max()
        if not miss and unequal <= SHARE_TOLERANCE:
            return solution
        attempts.append((miss, unequal, solution))
    return min(attempts, key=lambda attempt: attempt[:2])[2]


def _pair(cost: Cost) -> Array:
    return np.array([cost.params, cost.macs], dtype=float)


def _fit(
    problem: Problem, given: Sizes, groups: int, target: Array, slack: Array, ladder: list[Alignment]
) -> Choice:
    assigned = _assign_groups(problem, given, groups)
    spaces = list(problem.stage_of)
    model = _quadratic(problem, Choice(given, assigned))
    source = np.array([space.size for space in spaces], dtype=float)
    slack = np.minimum(slack, SHARE_TOLERANCE / 3 * target)

    ideal = relax(model, source, target, slack, np.ones(len(spaces), dtype=bool))
    # A narrow space takes the best alignment that does not force it far above its ideal size.
    rungs = [list(_steps(problem, assigned, alignment).values()) for alignment in ladder]
    steps = np.array(rungs[-1], dtype=float)
    for coarser in np.array(rungs[-2::-1], dtype=float):
        steps = np.where(coarser <= 1.5 * ideal, coarser, steps)
    # Spaces that were alike in the source stay alike unless the budget needs otherwise.
    labels: dict[object, int] = {}
    keys = zip(problem.stage_of.values(), source, steps, strict=True)
    kinds = np.array([labels.setdefault(key, len(labels)) for key in keys])

    rounded = round_by_kind(model, ideal, target, slack, steps, kinds)
    widths = refine(model, rounded, ideal, target, steps, slack)
    return Choice({**given, **dict(zip(spaces, map(int, widths), strict=True))}, assigned)


def _assign_groups(problem: Problem, given: Sizes, groups: int) -> dict[str, int]:
    """For each grouped layer, the largest divisor of `groups` that its widths allow."""

    def allows(dim: Dim, count: int) -> bool:
        settled = sum(given.get(s, s.size) * times for s, times in runs(dim) if s not in problem.stage_of)
        sized = [(s, times) for s, times in runs(dim) if s in problem.stage_of]
        return settled % count == 0 and all(s.size >= count // gcd(count, times) for s, times in sized)

    divisors = [count for count in range(groups, 0, -1) if groups % count == 0]
    links = ((path, problem.connections[path]) for path in problem.grouped)
    return {
        path: next(count for count in divisors if allows(link.inputs, count) and allows(link.outputs, count))
        for path, link in links
    }


def _steps(problem: Problem, assigned: Mapping[str, int], alignment: Alignment) -> dict[Space, int]:
    """What each space must be a multiple of, for its layers to have aligned channels in each group."""
    steps = dict.fromkeys(problem.stage_of, 1)
    for path, link in problem.connections.items():
        groups = assigned.get(path, 1 if isinstance(link.groups, Width) else link.groups)
        multiple = alignment.of(groups)
        for space, times in runs(link.inputs) + runs(link.outputs):
            if space in steps:
                steps[space] = lcm(steps[space], multiple // gcd(multiple, times))
    return steps


def _quadratic(problem: Problem, choice: Choice) -> Quadratic:
    column = {space: index for index, space in enumerate(problem.stage_of)}
    one = np.append(np.zeros(len(column)), 1.0)

    def vector(dim: Dim) -> Array:
        result = np.zeros(len(column) + 1)
        for space, times in runs(dim):
            result[column.get(space, -1)] += times * (
                1 if space in column else choice.sizes.get(space, space.size)
            )
        return result

    def form(terms: list[Term]) -> Array:
        left, right = np.zeros((2, len(terms), len(one)))
        for row, term in enumerate(terms):
            varying = [i for i, dim in enumerate(term.factors) if any(s in column for s in spaces_in(dim))][
                :2
            ]
            scale = prod(size_of(dim, choice.sizes) for i, dim in enumerate(term.factors) if i not in varying)
            first, second, *_ = *(vector(term.factors[i]) for i in varying), one, one
            left[row], right[row] = first * scale / choice.groups.get(term.layer or "", 1), second
        product = left.T @ right
        return np.asarray((product + product.T) / 2)

    return Quadratic(np.stack([form(problem.model.params), form(problem.model.batch_macs) / BATCH]))
