"""A model in eval mode as a graph of tensor operations with a free batch size."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from branchify.ensemble import Ensemble
from branchify.errors import BranchifyError, summarise
from branchify.introspect import default_input_size
from branchify.limits import InputSize, check_input_size
from branchify.mixture import Stack, logits_of, mix


def has_members(model: nn.Module) -> bool:
    return isinstance(model, Ensemble | Stack)


def input_size_of(model: nn.Module) -> InputSize:
    """The size that a model was trained at, else planned for, else configured with."""
    if "input_size" in getattr(model, "preprocessing", {}):
        return check_input_size(vars(model)["preprocessing"]["input_size"])
    if isinstance(model, Stack):
        return input_size_of(model.members[0])
    return model.plan.input_size if isinstance(model, Ensemble) else default_input_size(model)


class Outputs(nn.Module):
    """Gives the logits, or with `members` those and the members' logits from the same pass."""

    def __init__(self, model: nn.Module, members: bool) -> None:
        super().__init__()
        self.model, self.members = model, members
        self.eval()

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if not self.members:
            return logits_of(self.model(images))
        logits = self.model(images, members=True)
        if isinstance(self.model, Stack):
            return mix(logits, self.model.weights), logits
        return self.model.get_submodule("head")(logits), logits


def batch_of(example: Tensor, size: int) -> Tensor:
    """The example's images, repeated or cut short."""
    return example[torch.arange(size) % len(example)].contiguous()


def capture(model: Outputs, example: Tensor) -> ExportedProgram:
    try:
        # From a batch of one, torch.export would conclude that every batch is.
        with torch.no_grad(), quietly():
            return torch.export.export(model, (batch_of(example, 2),), dynamic_shapes=({0: Dim.DYNAMIC},))
    except Exception as error:
        raise BranchifyError(
            f"torch.export cannot follow the model at every batch size ({summarise(error)}). "
            "Python code in its forward must not read a tensor's values or loop over the batch."
        ) from error


@contextmanager
def quietly() -> Iterator[None]:
    """torch's exporters warn about their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
