"""Tell from its weights alone whether a model has been trained."""

from math import sqrt

import torch
from torch import Tensor, nn

from branchify._utils.introspect import own_tensors

_ROWS, _COLUMNS = 96, 512  # of each weight, which is enough to see a pattern in
_UNLIKELY = 12  # standard errors. The statistic is skewed in small layers, and a model has hundreds


def looks_trained(model: nn.Module) -> bool:
    """Initialisers set a norm's scales to one value, and draw weights independently. Training undoes both."""
    tensors = [(module, name, one) for module in model.modules() for name, one in own_tensors(module)]
    if any(tensor.is_meta or nn.parameter.is_lazy(tensor) for _, _, tensor in tensors):
        return False
    if any(_is_learned_scale(*held) for held in tensors):
        return True
    return any(_is_correlated(one) for _, _, one in tensors if isinstance(one, nn.Parameter) and one.ndim > 1)


def _is_learned_scale(module: nn.Module, name: str, tensor: Tensor) -> bool:
    if not (name == "gain" or (name == "weight" and tensor.ndim == 1)) or _is_constant(tensor):
        return False
    # Some recipes draw a BatchNorm's scales. Its statistics then show that it has seen no data.
    variance = getattr(module, "running_var", None)
    return variance is None or not _is_constant(variance)


def _is_constant(tensor: Tensor) -> bool:
    return not tensor.numel() or bool(tensor.min() == tensor.max())


def _is_correlated(weight: Tensor) -> bool:
    """Whether its rows are more alike than independent draws would be."""
    matrix = weight.detach().flatten(1)
    matrix = (matrix if len(matrix) <= matrix.shape[1] else matrix.T)[:_ROWS, :_COLUMNS]
    rows, columns = matrix.shape
    if rows < 4 or not matrix.is_floating_point():
        return False
    with torch.autocast("cpu", enabled=False):
        values = matrix.to("cpu", torch.float32)
        directions = nn.functional.normalize(values - values.mean(), dim=1)
        # Between independent rows the squared cosine averages 1 / columns.
        excess = columns * (directions @ directions.T).triu(1).square().sum() / (rows * (rows - 1) / 2) - 1
    if not excess > _UNLIKELY * sqrt(4 / (rows * (rows - 1))):
        return False
    # An identity, a bilinear kernel or repeated filters are patterns too, but of few values.
    return len(values.unique()) > min(
        0.6 * values.numel(), 1000 if weight.element_size() < 4 else values.numel()
    )
