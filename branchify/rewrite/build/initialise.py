"""Draw a branch's weights the way the source's were drawn, read from the source's own tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import isfinite, prod, sqrt

import torch
from torch import Tensor, nn

from branchify._utils.introspect import own_tensors
from branchify.errors import BranchifyError
from branchify.rewrite.analyse.learning import looks_trained
from branchify.zoo.untrained import untrained_tensors

_ENOUGH_VALUES = 2**18  # to read a spread to half a percent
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


@dataclass(frozen=True)
class _Pattern:
    """What an untrained tensor shows of how it was drawn."""

    shape: tuple[int, ...]
    groups: int
    mean: float
    spread: float
    is_uniform: bool = False


class FreshWeights:
    """Values are drawn on the CPU, so that a seed gives the same ones for every device."""

    def __init__(self, source: nn.Module) -> None:
        self.source = source
        self._patterns: dict[str, _Pattern] = {}

    @cached_property
    def _references(self) -> dict[str, tuple[nn.Module, Tensor]]:
        """Each tensor as it was before training, with its module."""
        current = {
            f"{path}.{name}".lstrip("."): (module, tensor)
            for path, module in self.source.named_modules()
            for name, tensor in own_tensors(module)
        }
        return current | untrained_tensors(self.source) if looks_trained(self.source) else current

    def draw(self, path: str, old: Tensor, shape: tuple[int, ...], groups: int) -> Tensor:
        name = path.rpartition(".")[2]
        if old.is_meta:
            return torch.empty(shape, dtype=old.dtype, device="meta")
        if name in _RESET:
            return old.new_full(shape, _RESET[name])
        if not old.is_floating_point() or not (isinstance(old, nn.Parameter) or self._is_frozen_norm(path)):
            return fit_to(old, shape)
        if path not in self._patterns:
            self._patterns[path] = self._read_pattern(path, old)
        pattern = self._patterns[path]
        mean, spread = pattern.mean, pattern.spread
        if not spread:
            return torch.full(shape, mean, dtype=old.dtype, device="cpu")
        if name == "weight" and len(pattern.shape) == len(shape) > 1:
            spread = _new_spread(pattern, shape, groups)
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        if pattern.is_uniform:
            return values.uniform_(mean - sqrt(3) * spread, mean + sqrt(3) * spread)
        return values.normal_(mean, spread)

    def _is_frozen_norm(self, path: str) -> bool:
        """It keeps in buffers what was learned. Other buffers are constants."""
        owner, _, name = path.rpartition(".")
        return name in ("weight", "bias") and hasattr(self.source.get_submodule(owner), "running_var")

    def _read_pattern(self, path: str, old: Tensor) -> _Pattern:
        module, reference = self._references[path]
        # A tensor that is stored flat has the shape that its rule gives it.
        shape = tuple(old.shape if old.numel() == reference.numel() else reference.shape)
        groups = getattr(module, "groups", 1)
        low, high = (bound.item() for bound in reference.detach().aminmax())
        if not isfinite(high - low):
            raise BranchifyError(
                f"{path} holds NaN or infinity, so it shows no way to initialise. Reload it."
            )
        if low == high:
            return _Pattern(shape, groups, low, 0)
        values = reference.detach().float()
        mean = values.mean().item()
        spread = values.flatten()[:_ENOUGH_VALUES].std().item() or values.std().item()
        is_uniform = max(high - mean, mean - low) < 1.9 * spread
        # A mean within sampling error of zero is zero.
        mean *= abs(mean) > 4 * spread / sqrt(values.numel())
        return _Pattern(shape, groups, mean, spread, is_uniform)


def _fans(shape: tuple[int, ...], groups: int) -> tuple[float, float]:
    return prod(shape[1:]), shape[0] * prod(shape[2:]) / groups


def _new_spread(old: _Pattern, shape: tuple[int, ...], groups: int) -> float:
    """Apply the law that explains the old weight. With none, keep the size of the layer's output."""
    sampling_error = 3 / sqrt(2 * min(prod(old.shape), _ENOUGH_VALUES)) + 0.005
    # torch's own initialisers take no account of groups in the fan out.
    for old_groups, new_groups in ((old.groups, groups), (1, 1)):
        for law in _LAWS:
            if abs(law(*_fans(old.shape, old_groups)) / old.spread - 1) < sampling_error:
                return law(*_fans(shape, new_groups))
    return old.spread * sqrt(prod(old.shape[1:]) / prod(shape[1:]))
