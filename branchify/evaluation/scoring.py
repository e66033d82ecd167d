"""Run a model over labelled images, and score what it says."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from branchify import metrics
from branchify.data.images import Images
from branchify.nn.preprocessing import Preprocessing
from branchify.nn.stack import mix


@dataclass(frozen=True, repr=False)
class Evaluation:
    """A model's outputs on one split. `member_logits` is (N, B, classes); a plain model is one member."""

    split: str
    classes: tuple[str, ...]
    names: tuple[str, ...]
    labels: Tensor
    member_logits: Tensor
    weights: Tensor | None = None  # a stack's

    @property
    def logits(self) -> Tensor:
        return _combined(self.member_logits, self.weights)

    def to_dict(self) -> dict[str, Any]:
        """What `branchify evaluate --json` prints."""
        scores = score(self.member_logits, self.labels, self.weights)
        members = metrics.member_accuracy(self.member_logits.softmax(-1), self.labels)
        return {"split": self.split, "images": len(self.labels), **scores, "member_accuracy": members}

    def __repr__(self) -> str:
        return f"Evaluation({self.to_dict()})"


def _combined(member_logits: Tensor, weights: Tensor | None) -> Tensor:
    return member_logits.mean(0) if weights is None else mix(member_logits, weights)


def score(member_logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> dict[str, float]:
    probs, members = _combined(member_logits, weights).double().softmax(-1), member_logits.softmax(-1)
    scores = {
        f.__name__: f(probs, labels) for f in (metrics.accuracy, metrics.nll, metrics.ece, metrics.brier)
    }
    if len(members) > 1:
        scores |= {f.__name__: f(members) for f in (metrics.disagreement, metrics.cosine_similarity)}
    return scores


@torch.no_grad()
def predict(
    forward: Callable[[Tensor], Tensor],
    images: Images,
    batches: list[Tensor],
    preprocessing: Preprocessing,
    device: torch.device,
) -> list[Tensor]:
    """Each batch's member logits, on the CPU."""
    return [forward(preprocessing.normalise(x.to(device))).float().cpu() for x, _ in images.batches(batches)]
