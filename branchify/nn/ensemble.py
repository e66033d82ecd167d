"""The module that `transform` returns."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from branchify.nn.plan import Plan


class Ensemble(nn.Module):
    """A shared trunk, N branches and a head that combines their logits. Make one with `transform`."""

    # Present when the source had them.
    pretrained_cfg: dict[str, Any]
    default_cfg: dict[str, Any]
    # Present after `train`.
    class_names: list[str]
    preprocessing: dict[str, Any]  # arguments of timm.data.create_transform
    held_out_from: str | None  # the fingerprint of the data, if `train` had to divide it

    def __init__(
        self, trunk: nn.Module, branches: Iterable[nn.Module], head: nn.Module, plan: Plan, num_classes: int
    ) -> None:
        super().__init__()
        self.trunk = trunk
        self.branches = nn.ModuleList(branches)
        self.head = head
        self.plan = plan
        self.num_classes = num_classes

    def forward(self, x: Tensor, members: bool = False) -> Tensor:
        """The combined logits, (B, classes), or with `members` each branch's, (N, B, classes)."""
        features = self.trunk(x)
        logits = torch.stack([branch(features) for branch in self.branches])
        result: Tensor = logits if members else self.head(logits)
        return result
