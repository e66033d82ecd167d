"""The paper's rules for weights, and the check on weights that a user gives."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from branchify._utils.checks import check_choice, check_number
from branchify.errors import BranchifyError

Rule = Literal["equal", "inverse_loss", "likelihood", "temperature"]
RULES: tuple[Rule, ...] = get_args(Rule)
RULE_BY_LABEL = {rule.replace("_", "-"): rule for rule in RULES}  # as candidates are named
_LEAST_WEIGHT = 1e-3  # of the largest
Numbers = Tensor | Sequence[float] | ArrayLike


def weights(losses: Numbers, rule: Rule = "temperature", tau: float = 1.0) -> Tensor:
    """A weight for each loss, in float64 and summing to 1. A loss is a mean NLL per sample.

    The weights are proportional to 1 ("equal"), 1 / loss ("inverse_loss"), exp(-loss) ("likelihood") or
    exp(-loss / tau) ("temperature").
    """
    check_choice("rule", rule, RULES)
    tau = check_number("tau", tau, most=float("inf"), above_zero=True)
    values = _numbers("losses", losses)
    if rule == "equal":
        return torch.full_like(values, 1 / len(values))
    if rule == "inverse_loss":
        return (-values.clamp(min=torch.finfo(values.dtype).tiny).log()).softmax(0)
    return ((values.min() - values) / (tau if rule == "temperature" else 1)).softmax(0)


def normalised(given: Numbers) -> Tensor:
    values = _numbers("weights", given)
    if not values.any():
        raise BranchifyError("All weights are zero. Give at least one checkpoint a weight.")
    return values / values.sum()


def pruned(shares: Tensor) -> Tensor:
    """Without the members that are not worth their forward pass."""
    return normalised(shares * (shares >= _LEAST_WEIGHT * shares.max()))


def _numbers(name: str, given: Numbers) -> Tensor:
    try:
        values = torch.as_tensor(given, dtype=torch.float64).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        values = torch.empty(0)
    if values.ndim != 1 or not len(values):
        raise BranchifyError(f"{name} must be a list of numbers, one for each checkpoint; got {given!r:.80}.")
    if len(bad := (~values.isfinite() | (values < 0)).nonzero()):
        index = int(bad[0])
        raise BranchifyError(f"{name}[{index}] is {values[index]}. Each must be finite and not negative.")
    return values
