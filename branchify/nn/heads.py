"""Ways to combine the branches' logits: (N, B, classes, ...) in, (B, classes, ...) out.

Axes after the classes are pixels, and each pixel is combined on its own.
"""

import torch
from torch import Tensor, nn

from branchify._utils.pickling import stored
from branchify.nn.plan import Cost

ATTENTION_WIDTH = 8


@stored
class MeanHead(nn.Module):
    def forward(self, members: Tensor) -> Tensor:
        return members.mean(0)


@stored
class LinearHead(nn.Module):
    """A linear layer reads all the logits of an image and gives each branch a weight."""

    def __init__(self, n: int, classes: int) -> None:
        super().__init__()
        self.gate = nn.Linear(n * classes, n)

    def forward(self, members: Tensor) -> Tensor:
        side_by_side = members.movedim(2, -1).movedim(0, -2).flatten(-2)
        return _weighted_sum(members, self.gate(side_by_side).movedim(-1, 0))


@stored
class AttentionHead(nn.Module):
    """A branch's weight is the attention that the mean logits pay to its own."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.query = nn.Linear(classes, ATTENTION_WIDTH, bias=False)
        self.key = nn.Linear(classes, ATTENTION_WIDTH, bias=False)

    def forward(self, members: Tensor) -> Tensor:
        classes_last = members.movedim(2, -1)
        query = self.query(classes_last.mean(0))
        return _weighted_sum(members, (self.key(classes_last) * query).sum(-1) * ATTENTION_WIDTH**-0.5)


def _weighted_sum(members: Tensor, scores: Tensor) -> Tensor:
    return (torch.softmax(scores, dim=0).unsqueeze(2) * members).sum(0)


def make_head(kind: str, n: int, classes: int) -> nn.Module:
    if kind == "linear":
        return LinearHead(n, classes)
    return AttentionHead(classes) if kind == "attention" else MeanHead()


@torch.no_grad()
def weigh_equally(head: nn.Module) -> None:
    """Start a learned head as the mean, from which it can still learn."""
    for layer in (getattr(head, name) for name in ("gate", "query") if hasattr(head, name)):
        for parameter in layer.parameters():
            parameter.zero_()


def head_cost(kind: str, n: int, classes: int, pixels: int = 1) -> Cost:
    if kind == "linear":
        return Cost(params=n * n * classes + n, macs=n * n * classes * pixels, activations=n * pixels)
    if kind == "attention":
        values = (n + 1) * ATTENTION_WIDTH * pixels
        return Cost(params=2 * ATTENTION_WIDTH * classes, macs=values * classes, activations=values)
    return Cost()
