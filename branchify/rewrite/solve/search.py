"""Integer widths that meet a parameter budget and a MAC budget at once. NumPy only.

A layer costs its inputs times its outputs, so both costs are quadratic in the widths.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# The tilts that `relax` tries: the logarithm of the factor by which the most affected width moves.
TILTS = np.linspace(-2.5, 2.5, 201)
# Bending the source's proportions by this much, as a log, is as bad as using all the slack.
BEND = 0.25


@dataclass(frozen=True)
class Quadratic:
    """Cost k of widths w is `v @ forms[k] @ v`, where v is w with a 1 appended. The forms are symmetric."""

    forms: Array

    def cost(self, widths: Array) -> Array:
        padded = np.append(widths, 1.0)
        return np.asarray(self.forms @ padded @ padded)

    def slopes(self, widths: Array) -> Array:
        return np.asarray(2 * (self.forms @ np.append(widths, 1.0))[:, :-1])


def relax(model: Quadratic, start: Array, target: Array, slack: Array, movable: Array) -> Array:
    """Real-valued widths that meet the target and keep near the proportions of `start`.

    Two budgets need two levers: a scale for all widths, and a tilt between the widths that cost mostly
    parameters and those that cost mostly MACs.
    """
    shares = model.slopes(start) * start * movable / target[:, None]
    weight = shares.sum(0)
    if not weight.any():
        return start
    leaning = (shares[0] - shares[1]) / np.maximum(weight, 1e-12)
    leaning = np.where(weight > 0, leaning - np.average(leaning, weights=weight), 0)
    bends = np.outer(TILTS, leaning / max(np.abs(leaning).max(), 1e-3))

    # At each tilt, both costs are quadratics in the scale. Solve for errors that cancel, in units of slack.
    scaled = np.pad(start * movable * np.exp(bends), ((0, 0), (0, 1)))
    rest = np.append(start * ~movable, 1.0)
    forms = model.forms / slack[:, None, None]
    a, b = (scaled @ forms * scaled).sum(-1), 2 * forms @ rest @ scaled.T
    c = (forms @ rest @ rest - target / slack)[:, None]
    spare = max(-c.sum(), 1e-9)
    scale = np.minimum(2 * spare / (b.sum(0) + np.sqrt(b.sum(0) ** 2 + 4 * a.sum(0) * spare)), 4)

    error = np.abs(a * scale**2 + b * scale + c).max(0)
    best = np.argmin(error**4 + error**2 + np.average((bends / BEND) ** 2, weights=weight, axis=1))
    return np.where(movable, np.maximum(scale[best] * scaled[best, :-1], 1), start)


def round_by_kind(
    model: Quadratic, ideal: Array, target: Array, slack: Array, steps: Array, kinds: Array
) -> Array:
    """Round one kind of width at a time, coarsest first, and let the others make up for it."""
    widths, movable = ideal.copy(), np.ones(len(ideal), dtype=bool)
    for kind in dict.fromkeys(kinds[np.argsort(-steps / ideal, kind="stable")]):
        members = kinds == kind
        # One width for the whole kind, unless the tilt has set a member well apart.
        typical = np.median(widths[members])
        wanted = np.where(np.abs(np.log(widths / typical)) < 0.15, typical, widths)
        widths = np.where(members, np.maximum(np.round(wanted / steps), 1) * steps, widths)
        movable &= ~members
        # The last few kinds must not be bent out of shape to absorb what `refine` can spread around.
        corrected = np.clip(relax(model, widths, target, slack, movable), ideal / 1.25, ideal * 1.25)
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
