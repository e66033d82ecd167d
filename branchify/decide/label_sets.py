"""Thresholds for sets of classes that hold the true one: split conformal prediction (arXiv 1609.00451).

They apply to the model's own probabilities. Nothing is fitted first, so every label counts towards them.
"""

from collections.abc import Sequence
from math import ceil

import torch
from torch import Tensor

from branchify._utils.rows import by_rows
from branchify.errors import BranchifyError

_ROUNDING = 1e-9  # 0.9 * 10 must not count as more than 9


def fewest_inputs(coverage: float) -> int:
    return ceil(coverage / (1 - coverage) - _ROUNDING)


def fit_set_thresholds(
    logits: Tensor, labels: Tensor, coverage: float, per_class: bool, names: Sequence[str] | None
) -> Tensor:
    """The lowest log-probability at which each class is in the set."""
    classes = logits.shape[1]
    of_true_class = by_rows(_log_probability_of_label, logits, labels)
    if not per_class:
        return _threshold(of_true_class, coverage).repeat(classes)
    _require_enough_of_each(labels.bincount(minlength=classes), coverage, names)
    return torch.stack([_threshold(of_true_class[labels == label], coverage) for label in range(classes)])


def _log_probability_of_label(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.log_softmax(1).gather(1, labels[:, None])[:, 0]


def _threshold(scores: Tensor, coverage: float) -> Tensor:
    # The new input is one more of the same kind, hence the 1.
    covered = ceil((len(scores) + 1) * coverage - _ROUNDING)
    return scores.sort(descending=True).values[covered - 1]


def _require_enough_of_each(counts: Tensor, coverage: float, names: Sequence[str] | None) -> None:
    needed = fewest_inputs(coverage)
    short = [label for label, count in enumerate(counts.tolist()) if count < needed]
    if short:
        listed = ", ".join(f"{names[label] if names else label!r} has {counts[label]}" for label in short[:5])
        others = f", and {len(short) - 5} more fall short" if len(short) > 5 else ""
        raise BranchifyError(
            f"coverage={coverage} for each class needs {needed} validation inputs of each, but class "
            f"{listed}{others}. Add data, or ask for coverage over all classes together."
        )
