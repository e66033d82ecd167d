"""A model in eval mode as a graph of tensor operations with a free batch size."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from branchify._utils.checks import InputSize, check_input_size
from branchify._utils.introspect import default_input_size
from branchify.errors import BranchifyError, summarise
from branchify.nn.ensemble import Ensemble
from branchify.nn.info import ModelInfo
from branchify.nn.stack import Stack, logits_of, mix

_PROBED = (*range(4, 66), 129, 257)


def has_members(model: nn.Module) -> bool:
    return isinstance(model, Ensemble | Stack)


def input_size_of(model: nn.Module) -> InputSize:
    """The size that a model was trained at, else planned for, else configured with."""
    if preprocessing := ModelInfo.of(model).preprocessing:
        return check_input_size(preprocessing.input_size)
    if isinstance(model, Stack):
        return input_size_of(model.members[0])
    return model.plan.input_size if isinstance(model, Ensemble) else default_input_size(model)


class TupleOutputs(nn.Module):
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


def capture(model: TupleOutputs, example: Tensor) -> ExportedProgram:
    try:
        # From a batch of one, torch.export would conclude that every batch is.
        with torch.no_grad(), quietly():
            return torch.export.export(model, (batch_of(example, 2),), dynamic_shapes=({0: Dim.DYNAMIC},))
    except Exception as error:
        raise BranchifyError(
            f"torch.export cannot follow the model at every batch size ({summarise(error)}). "
            "Python code in its forward must not read a tensor's values or loop over the batch."
        ) from error


def doubtful_batches(program: ExportedProgram) -> list[int]:
    """The first batch size at which the trace's assumptions fail, if any.

    The model may take another path there, or torch merely another kernel. Only running it can tell.
    """
    batch = program.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0].node
    deferred = chain(*batch.shape_env.deferred_runtime_asserts.values())
    guards = {g.expr for g in chain(batch.shape_env.guards, deferred) if g.expr.free_symbols == {batch.expr}}
    failing = (size for size in _PROBED if not all(guard.subs(batch.expr, size) for guard in guards))
    return list(islice(failing, 1))


@contextmanager
def ordinary_modes(device: torch.device) -> Iterator[None]:
    """Whatever the caller's inference mode and autocast, and leaving their generator alone."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        yield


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
