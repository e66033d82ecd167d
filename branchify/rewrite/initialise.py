"""Draw a branch's weights the way the source's were drawn, read from the source's own tensors."""

from collections.abc import Callable
from functools import cached_property
from math import prod, sqrt

import torch
from torch import Tensor, nn

from branchify.errors import BranchifyError
from branchify.introspect import own_tensors
from branchify.models.untrained import untrained_tensors

_RESET = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}

# The usual laws for a weight's spread: (fan in, fan out within a group) -> standard deviation.
_LAWS: tuple[Callable[[float, float], float], ...] = (
    lambda fan_in, fan_out: sqrt(2 / fan_out),
    lambda fan_in, fan_out: sqrt(2 / fan_in),
    lambda fan_in, fan_out: sqrt(1 / (3 * fan_in)),
    lambda fan_in, fan_out: sqrt(1 / (3 * fan_out)),
    lambda fan_in, fan_out: sqrt(1 / fan_in),
    lambda fan_in, fan_out: sqrt(2 / (fan_in + fan_out)),
    lambda fan_in, fan_out: 0.02,
    lambda fan_in, fan_out: 0.01,
    lambda fan_in, fan_out: 0.001,
)


def fit_to(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A copy, cropped or tiled to a shape."""
    result = tensor.detach()
    for axis, length in enumerate(shape):
        if length != result.shape[axis]:
            result = result.index_select(
                axis, torch.arange(length, device=result.device) % result.shape[axis]
            )
    return result.clone()


class FreshWeights:
    """Values are drawn on the CPU, so that a seed gives the same ones for every device."""

    def __init__(self, source: nn.Module) -> None:
        self.source = source

    @cached_property
    def _references(self) -> dict[str, tuple[nn.Module, Tensor]]:
        """Each tensor as it was before training, with its module."""
        current = {
            f"{path}.{name}".lstrip("."): (module, tensor)
            for path, module in self.source.named_modules()
            for name, tensor in own_tensors(module)
        }
        return current | untrained_tensors(self.source) if _looks_trained(self.source) else current

    def draw(self, path: str, old: Tensor, shape: tuple[int, ...], groups: int) -> Tensor:
        name = path.rpartition(".")[2]
        if old.is_meta:
            return old.new_empty(shape)
        if name in _RESET:
            return old.new_full(shape, _RESET[name])
        if not old.is_floating_point() or not (isinstance(old, nn.Parameter) or name in ("weight", "bias")):
            return fit_to(old, shape)
        module, reference = self._references[path]
        values = reference.detach().to("cpu", torch.float32)
        if values.numel() == old.numel():
            values = values.reshape(old.shape)  # as its rule describes it, if it is stored flat
        if not values.isfinite().all():
            raise BranchifyError(
                f"{path} holds NaN or infinity, so it shows no way to initialise. Reload it."
            )
        if _is_constant(values):
            return torch.full(shape, reference.flatten()[0].item(), dtype=old.dtype, device="cpu")
        mean, spread = values.mean().item(), values.std().item()
        is_uniform = (values - mean).abs().max() < 1.9 * spread
        # A mean within sampling error of zero is zero.
        mean *= abs(mean) > 4 * spread / sqrt(values.numel())
        if name == "weight" and values.ndim == len(shape) > 1:
            spread = _new_spread(values, getattr(module, "groups", 1), shape, groups)
        noise = torch.empty(shape, dtype=torch.float32, device="cpu")
        return (noise.uniform_(-sqrt(3), sqrt(3)) if is_uniform else noise.normal_()) * spread + mean


def _fans(shape: tuple[int, ...], groups: int) -> tuple[float, float]:
    return prod(shape[1:]), shape[0] * prod(shape[2:]) / groups


def _new_spread(weight: Tensor, old_groups: int, shape: tuple[int, ...], groups: int) -> float:
    """Apply the law that explains the old weight. With none, keep the size of the layer's output."""
    spread, old_shape = weight.std().item(), tuple(weight.shape)
    sampling_error = 3 / sqrt(2 * weight.numel()) + 0.005
    # torch's own initialisers take no account of groups in the fan out.
    for old, new in ((old_groups, groups), (1, 1)):
        for law in _LAWS:
            if abs(law(*_fans(old_shape, old)) / spread - 1) < sampling_error:
                return law(*_fans(shape, new))
    return spread * sqrt(prod(old_shape[1:]) / prod(shape[1:]))


def _is_constant(tensor: Tensor) -> bool:
    return bool(tensor.min() == tensor.max())


def _looks_trained(model: nn.Module) -> bool:
    """Per-channel scales start out constant, and no training leaves them so."""
    return any(
        not _is_constant(tensor)
        for module in model.modules()
        for name, tensor in own_tensors(module)
        if name == "gain" or (name == "weight" and tensor.ndim == 1)
    )
