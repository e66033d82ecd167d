"""A batch that a model takes, where the user gave none."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn

from branchify._utils.introspect import private_copy
from branchify.core.info import input_size_of
from branchify.core.running import in_eval_mode, run_batch
from branchify.errors import BranchifyError

_LONGEST_SIDE_TRIED = 320


def made_up_inputs(model: nn.Module) -> Tensor:
    model = in_eval_mode(model)
    for size in _likely_input_sizes(model):
        with suppress(Exception):  # a guess, on which the user's code may raise anything
            run_batch(model, inputs := torch.zeros(2, *size))
            return inputs
    raise BranchifyError(
        "The model records no task or input size, so it cannot be run to see whether it ends in a softmax. "
        "Give a batch of its inputs as example=, or in the command its input_size."
    )


def _likely_input_sizes(model: nn.Module) -> Iterator[tuple[int, ...]]:
    first = next((p for p in model.parameters() if p.ndim > 1), None)
    if first is not None and first.ndim == 2:
        yield (first.shape[1],)
    channels, *sides = input_size_of(model)
    yield channels, *(32 for _ in sides)  # quick, and what most networks take
    yield channels, *sides
    # A network that flattens its maps takes one size. Without weights, each try costs next to nothing.
    empty = private_copy(model, "meta")
    for side in range(1, _LONGEST_SIDE_TRIED):
        with suppress(Exception):
            empty(torch.empty(2, *(size := (channels, *(side for _ in sides))), device="meta"))
            yield size
