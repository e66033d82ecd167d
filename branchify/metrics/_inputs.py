"""Tensors, arrays and lists as checked float64 tensors on the CPU."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from branchify.core.batches import class_indices
from branchify.errors import BranchifyError, summarise

Values = Tensor | ArrayLike
# bfloat16 rounds each probability to three digits.
_SUM_TOLERANCE = 0.02


def as_tensor(values: Values) -> Tensor:
    """On the CPU. A list of tensors, such as a deep ensemble's outputs, is stacked."""
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            values = torch.stack(list(values))
        return values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise BranchifyError(f"Expected numbers in a tensor or an array ({summarise(error)}).") from error


def as_finite(values: Values) -> Tensor:
    tensor = as_tensor(values)
    if not tensor.numel() or not tensor.isfinite().all():
        raise BranchifyError("The predictions are empty, or hold NaN or infinity. Check what made them.")
    return tensor


def as_scores(values: Values, *ndims: int) -> Tensor:
    tensor = as_finite(values).double()
    if tensor.ndim not in ndims:
        wanted = " or ".join({1: "(B,)", 2: "(B, classes)", 3: "(N, B, classes)"}[ndim] for ndim in ndims)
        raise BranchifyError(f"Expected values of shape {wanted}; got {tuple(tensor.shape)}.")
    return tensor


def are_probabilities(values: Tensor) -> bool:
    return bool(values.min() >= 0 and (values.sum(-1) - 1).abs().max() <= _SUM_TOLERANCE)


def as_probabilities(values: Values, *ndims: int) -> Tensor:
    p = as_scores(values, *ndims)
    if not are_probabilities(p):
        raise BranchifyError(
            "Expected probabilities that sum to 1 on the last axis. Pass logits.softmax(-1)."
        )
    return p


def as_labels(labels: Values, scores: Tensor) -> Tensor:
    return class_indices(torch.atleast_1d(as_tensor(labels)), *scores.shape)


def require_several(members: Tensor) -> Tensor:
    if len(members) < 2:
        raise BranchifyError("This needs two members or more; got one.")
    return members
