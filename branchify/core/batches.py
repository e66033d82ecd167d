"""Inputs and labels, from batches as data loaders give them."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.introspect import first_weight
from branchify.core.outputs import main_output, with_batch_axis
from branchify.errors import BranchifyError, summarise

Batches = Iterable[Any]

_INPUT_KEYS = ("image", "images", "img", "input", "inputs", "pixel_values", "x", "data")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")


def inputs_of(batch: Any) -> Tensor:
    return batch if isinstance(batch, Tensor) else _part(batch, 0, _INPUT_KEYS)


def labels_of(batch: Any) -> Tensor:
    labels = _part(batch, 1, _LABEL_KEYS).cpu()
    return labels if labels.ndim else labels[None]  # squeeze() leaves no axis to a batch of one


def _part(batch: Any, position: int, keys: tuple[str, ...]) -> Tensor:
    part = None
    if isinstance(batch, Mapping):
        part = next((batch[key] for key in keys if key in batch), None)
    elif isinstance(batch, list | tuple) and len(batch) > position:
        part = batch[position]
    if not isinstance(part, Tensor):
        raise BranchifyError(
            f"A batch must be (inputs, labels) as tensors, or a dict with one of the keys {', '.join(keys)}."
        )
    return part


def forward(model: nn.Module, inputs: Tensor) -> Tensor:
    """The model's main output, with its batch axis."""
    return with_batch_axis(main_output(call(model, inputs)), len(inputs))


@torch.no_grad()
def call(model: nn.Module, inputs: Tensor, **options: Any) -> Any:
    """On inputs from any device and in any precision."""
    like = first_weight(model)
    # A copy, since a model may normalise its input in place.
    given = inputs.to(like.device, like.dtype if inputs.is_floating_point() else None, copy=True)
    try:
        return model(given, **options)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise BranchifyError(
            f"The model does not run on a batch of shape {tuple(inputs.shape)} ({summarise(error)})."
        ) from error


def class_indices(labels: Tensor, count: int, classes: int) -> Tensor:
    """As (count,) integers. A column, and whole numbers held as floats, are how one logit is labelled."""
    flat = labels.reshape(-1)
    are_whole = len(labels) == len(flat) == count and bool((flat == flat.long()).all())
    if not are_whole or ((flat.long() < 0) | (flat.long() >= classes)).any():
        raise BranchifyError(f"The labels must be class indices from 0 to {classes - 1}, one for each input.")
    return flat.long()


def repeatable(data: Batches) -> Batches:
    """A generator is kept in memory, since it would be empty on the second pass."""
    _require_batches(data)
    return list(data) if hasattr(data, "__next__") else data


def first_and_all(data: Batches) -> tuple[Any, Iterator[Any]]:
    """A look at the first batch that does not use it up. Batches that a filter emptied are left out."""
    _require_batches(data)
    batches = (batch for batch in data if inputs_of(batch).numel())
    if (first := next(batches, None)) is None:
        raise _no_batches()
    return first, chain([first], batches)


def _require_batches(data: object) -> None:
    if not isinstance(data, Iterable) or isinstance(data, str | Tensor):
        raise BranchifyError(f"Expected batches, such as a DataLoader; got {type(data).__name__}.")


def _no_batches() -> BranchifyError:
    return BranchifyError("The data gave no batches. Pass a DataLoader or a list that is not empty.")
