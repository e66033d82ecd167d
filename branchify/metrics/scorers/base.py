"""What all scorers share. Each reduces an image to a few numbers, its tally, and scores the tallies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any, ClassVar

import torch
from torch import Tensor

from branchify.core.task import Task

Tally = dict[str, Tensor]  # each tensor has a row for each image
Row = dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Scorer(ABC):
    classes: tuple[str, ...]
    labels: Tensor
    tally: Tally

    # The entries of the tally on which two models are compared. The first gives the verdict.
    compared: ClassVar[tuple[str, ...]]

    @staticmethod
    @abstractmethod
    def count(logits: Tensor, members: Tensor, labels: Tensor, task: Task) -> Tally:
        """One batch's tally. It holds "error", and "confidence" if the model has a measure of that."""

    @abstractmethod
    def scores(self) -> dict[str, float]:
        """The main score comes first."""

    @abstractmethod
    def per_class(self) -> list[Row]: ...

    @abstractmethod
    def describe(self, index: int) -> Row:
        """What the model said about one image, and what it should have said."""

    def ece(self) -> float | None:
        """The expected calibration error, over each class, tag or pixel that is decided."""
        return None

    def further_scores(self) -> Row:
        """Those that a row of a run's metrics leaves out."""
        return {}

    def mistakes(self, confidence: Tensor | None) -> Tensor:
        """The images that were got wrong, from the most confident."""
        assert confidence is not None
        order = confidence.argsort(descending=True, stable=True)
        return order[self.tally["error"][order] > 0]

    def means(self, *names: str) -> dict[str, float]:
        return {name: self.tally[name].double().mean().item() for name in names if name in self.tally}

    def rows(self, **columns: Tensor) -> list[Row]:
        """A row for each class. A score that is not defined, such as a recall without examples, is None."""
        by_class = zip(self.classes, *(column.tolist() for column in columns.values()), strict=True)
        return [
            {"name": name} | {key: v if isfinite(v) else None for key, v in zip(columns, values, strict=True)}
            for name, *values in by_class
        ]


def joined(tallies: Sequence[Tally]) -> Tally:
    return {name: torch.cat([tally[name] for tally in tallies]) for name in tallies[0]}


def mean_where_defined(values: Tensor) -> float:
    return values.nanmean().nan_to_num(0).item()
