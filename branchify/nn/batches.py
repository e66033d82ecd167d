"""Inputs and labels, from batches as data loaders give them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.introspect import first_weight
from branchify.errors import BranchifyError, summarise
from branchify.nn.stack import logits_of

Batches = Iterable[Any]

_INPUT_KEYS = ("image", "images", "img", "input", "inputs", "pixel_values", "x", "data")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")


def inputs_of(batch: Any) -> Tensor:
    return batch if isinstance(batch, Tensor) else _part(batch, 0, _INPUT_KEYS)


def labels_of(batch: Any) -> Tensor:
    return _part(batch, 1, _LABEL_KEYS).cpu()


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


@torch.no_grad()
def forward(model: nn.Module, inputs: Tensor) -> Tensor:
    like = first_weight(model)
    try:
        output = model(inputs.to(like.device, like.dtype if inputs.is_floating_point() else None))
    except (RuntimeError, ValueError, AssertionError) as error:
        raise BranchifyError(
            f"The model does not run on a batch of shape {tuple(inputs.shape)} ({summarise(error)})."
        ) from error
    if not isinstance(logits := logits_of(output), Tensor):
        raise BranchifyError(
            f"The model returns a {type(output).__name__}. Wrap it in a module that returns the logits."
        )
    return logits


def predict(model: nn.Module, data: Batches) -> tuple[Tensor, Tensor]:
    """Log-probabilities and labels, on the CPU."""
    pairs = [(forward(model, inputs_of(b)).float().log_softmax(-1).cpu(), labels_of(b)) for b in data]
    if not pairs:
        raise BranchifyError("The data gave no batches. Pass a DataLoader or a list that is not empty.")
    log_probs, labels = (torch.cat(parts) for parts in zip(*pairs, strict=True))
    if log_probs.ndim != 2:
        raise BranchifyError(f"The model must give (batch, classes) logits; got {tuple(log_probs.shape)}.")
    classes = log_probs.shape[1]
    if (
        labels.shape != (len(log_probs),)
        or labels.is_floating_point()
        or not 0 <= labels.min() <= labels.max() < classes
    ):
        raise BranchifyError(f"The labels must be class indices from 0 to {classes - 1}, one for each input.")
    return log_probs, labels.long()


def repeatable(data: Batches) -> Batches:
    """A generator is kept in memory, since it would be empty on the second pass."""
    if not isinstance(data, Iterable) or isinstance(data, str | Tensor):
        raise BranchifyError(f"Expected batches, such as a DataLoader; got {type(data).__name__}.")
    return list(data) if hasattr(data, "__next__") else data
