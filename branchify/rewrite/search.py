"""Integer widths that meet a parameter budget and a MAC budget at once. NumPy only.

A layer costs its inputs times its outputs, so both costs are quadratic in the widths.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# How far a width may go from the source's, as factors.
NARROWEST, WIDEST = 0.02, 4.0


@dataclass(frozen=True)
class Quadratic:
    """Cost k of widths w is `v @ forms[k] @ v`, where v is w with a 1 appended. The forms are symmetric."""

    forms: Array

    def cost(self, widths: Array) -> Array:
        padded = np.append(widths, 1.0)
        return np.asarray(self.forms @ padded @ padded)

    def slopes(self, widths: Array) -> Array:
        return np.asarray(2 * (self.forms @ np.append(widths, 1.0))[:, :-1])


def relax(model: Quadratic, source: Array, start: Array, target: Array, movable: Array) -> Array:
    """Real-valued widths near `start` that meet the target, by damped Gauss-Newton on their logarithms.

    Each step is the smallest that meets both budgets, with a width's change weighted by its share of the
    cost. Widths that cost mostly parameters therefore move one way, and those that cost mostly MACs
    the other.
    """
    widths = start.astype(float)
    for _ in range(30):
        cost = np.maximum(model.cost(widths), 1)
        gap = np.log(target / cost)
        shares = model.slopes(widths) * widths * movable / cost[:, None]
        if np.abs(gap).max() < 1e-4:
            break
        directions = shares / np.maximum(shares.sum(0), 1e-12)
        step = np.linalg.solve(shares @ directions.T + 0.01 * np.eye(2), gap) @ directions
        step *= 0.3 / max(np.abs(step).max(initial=0), 0.3)
        widths = np.where(
            movable, np.clip(widths * np.exp(step), NARROWEST * source, WIDEST * source), widths
        )
    return widths


def round_by_kind(
    model: Quadratic, source: Array, ideal: Array, target: Array, steps: Array, kinds: Array
) -> Array:
    """Round one kind of width at a time, coarsest first, and let the others make up for it."""
    widths, movable = ideal.copy(), np.ones(len(ideal), dtype=bool)
    for kind in dict.fromkeys(kinds[np.argsort(-steps / ideal, kind="stable")]):
        members = kinds == kind
        typical = np.median(widths[members])
        widths[members] = np.maximum(np.round(typical / steps[members]), 1) * steps[members]
        movable &= ~members
        # The last few kinds must not be bent out of shape to absorb what `refine` can spread around.
        corrected = np.clip(relax(model, source, widths, target, movable), ideal / 1.25, ideal * 1.25)
        widths = np.where(movable, corrected, widths)
    return widths


def refine(model: Quadratic, start: Array, ideal: Array, target: Array, steps: Array, slack: Array) -> Array:
    """Move one or two widths a step at a time, until both costs are within `slack` or nothing helps."""
    widths = start.copy()
    # Every move up, every move down, and a last one that does nothing, so that pairs include singles.
    index = np.concatenate([np.arange(len(steps))] * 2 + [[0]]).astype(int)
    move = np.concatenate([steps, -steps, [0]])
    for _ in range(4 * len(steps) + 20 if len(steps) else 0):
        gap = model.cost(widths) - target
        if (np.abs(gap) <= slack).all():
            break
        cross = model.forms[:, index][:, :, index] * np.outer(move, move)
        single = model.slopes(widths)[:, index] * move + np.diagonal(cross, axis1=1, axis2=2)
        gaps = gap[:, None, None] + single[:, :, None] + single[:, None, :] + 2 * cross
        moved = widths[index] + move
        strain = np.log(np.maximum(moved, 1e-9) / ideal[index]) ** 2 - np.log(widths / ideal)[index] ** 2
        allowed = (moved > 0) & (np.abs(moved - ideal[index]) <= np.maximum(0.6 * ideal, steps)[index])
        strain = np.where(allowed | (move == 0), 4 * strain, np.inf)
        score = ((gaps / slack[:, None, None]) ** 2).sum(0) + strain[:, None] + strain[None, :]
        score[:-1, :-1][index[:-1, None] == index[None, :-1]] = np.inf
        first, second = np.unravel_index(np.argmin(score), score.shape)
        if score[first, second] >= score[-1, -1] - 1e-9:
            break
        widths[index[first]] += move[first]
        widths[index[second]] += move[second]
    return widths
