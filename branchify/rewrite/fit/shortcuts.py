"""Let the last layer before a residual sum make up for the error of the other term."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from branchify.rewrite.fit.linear_maps import linear_map
from branchify.rewrite.fit.walk import LiveResults, Walk, reads

_SUMS = ("operator.add", "operator.iadd", "torch.add", "add", "add_")
# Of the mean squared scale. A channel that a norm all but turns off cannot make up for much.
_DAMPING = 1e-3


@dataclass(frozen=True)
class Shortcut:
    """By step: a layer, its output after any norm, scale or permutation, and what is added to that."""

    layer: int
    scaled: int
    other: int

    def as_output(self, walk: Walk, values: LiveResults, like: Tensor, damping: float) -> Tensor:
        """The output of the layer that would add as much to the sum as the other term does."""
        scale, weighted = self.gradients(walk, torch.zeros_like(like), values[self.other])
        return weighted.float() / (scale.float().square() + damping)

    @torch.enable_grad()
    def gradients(self, walk: Walk, output: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        """Each output's scale, and the other term times that scale, both laid out as the output is."""
        output = output.detach().requires_grad_()

        def value_of(index: int) -> Any:
            return output.clone() if index == self.layer else walk.compute(index, value_of)

        scaled = value_of(self.scaled)
        (scale,) = torch.autograd.grad(scaled, output, torch.ones_like(scaled), retain_graph=True)
        (weighted,) = torch.autograd.grad(scaled, output, other)
        return scale, weighted


def find_shortcut(source: Walk, layer: int) -> tuple[Shortcut, float] | None:
    """With its damping. `source` has just run the layer."""
    scaled = layer
    while len(source.readers[scaled]) == 1:
        (index,) = source.readers[scaled]
        step = source.steps[index]
        others = [earlier for earlier in reads(step) if earlier != scaled and earlier in source.from_input]
        if step.op != "call_module" and step.target in _SUMS and len(others) == 1 and not step.kwargs:
            return _if_linear(source, Shortcut(layer, scaled, others[0])) if others[0] < layer else None
        if others or linear_map(source.module(index)):
            break
        scaled = index
    return None


def _if_linear(source: Walk, shortcut: Shortcut) -> tuple[Shortcut, float] | None:
    output, other = (source.batches[0][index] for index in (shortcut.layer, shortcut.other))
    if not isinstance(other, Tensor) or other.numel() != output.numel():
        return None
    try:
        here, elsewhere = (shortcut.gradients(source, at, other) for at in (output, -2 * output))
    except RuntimeError:  # the terms differ in shape, or a step has no gradient
        return None
    damping = _DAMPING * here[0].float().square().mean().item()
    is_linear = all(map(torch.allclose, here, elsewhere))
    return (shortcut, damping) if is_linear and damping > 0 else None
