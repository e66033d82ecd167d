"""The module that `stacking.stack` returns."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class Stack(nn.Module):
    """Whole models whose probabilities are mixed by weight. Make one with `stacking.stack`."""

    weights: Tensor

    def __init__(self, members: Iterable[nn.Module], weights: Tensor) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.register_buffer("weights", weights)

    def forward(self, x: Tensor, members: bool = False) -> Tensor:
        """The log of the mixed probabilities, (B, classes), or with `members` each model's logits."""
        logits = torch.stack([logits_of(member(x)) for member in self.members])
        return logits if members else mix(logits, self.weights)


def mix(member_logits: Tensor, weights: Tensor) -> Tensor:
    return (member_logits.log_softmax(-1) + weights.log()[:, None, None]).logsumexp(0)


def logits_of(output: Any) -> Tensor:
    """Some libraries wrap the logits in a record or a dict."""
    logits: Tensor = (
        output.get("logits", output) if isinstance(output, dict) else getattr(output, "logits", output)
    )
    return logits
