"""The unlabelled inputs of a distillation: some are held out to judge it, and the rest are blended."""

from collections.abc import Iterator

import torch
from torch import Tensor

from branchify.core.batches import Batches, first_and_all
from branchify.core.seen import digests_of_inputs

_ONE_IN = 8  # is held out
_MOST_HELD_OUT = 512


class UnlabelledInputs:
    """`data` must be repeatable. The first pass chooses what is held out."""

    def __init__(self, data: Batches, most_batches_held: int, seed: int) -> None:
        self.data, self.most_batches_held = data, most_batches_held
        self.generator = torch.Generator().manual_seed(seed)
        self.held_out: list[Tensor] = []
        self.digests: list[int] = []  # of the first pass
        self._held: set[int] = set()
        self._is_first_pass = True

    def __iter__(self) -> Iterator[Tensor]:
        for inputs, *_ in first_and_all(self.data)[1]:
            digests = digests_of_inputs(inputs)
            if self._is_first_pass:
                self._hold_out(inputs, digests)
            if kept := [row for row, digest in enumerate(digests) if digest not in self._held]:
                yield self._blended(inputs[kept])
        self._is_first_pass = False

    def _hold_out(self, inputs: Tensor, digests: list[int]) -> None:
        rows = list(range(-len(self.digests) % _ONE_IN, len(inputs), _ONE_IN))
        if (
            rows
            and len(self._held) < _MOST_HELD_OUT
            and len(self.held_out) < _ONE_IN * self.most_batches_held
        ):
            self.held_out.append(inputs[rows])
            self._held.update(digests[row] for row in rows)
        self.digests += digests

    def _blended(self, inputs: Tensor) -> Tensor:
        """Teachers agree on what they were trained on. A blend of two such inputs has more to teach."""
        if not inputs.is_floating_point():
            return inputs
        shares = torch.rand(len(inputs), generator=self.generator).to(inputs) / 2
        partners = inputs[torch.randperm(len(inputs), generator=self.generator)]
        return inputs.lerp(partners, shares.view(-1, *[1] * (inputs.ndim - 1)))
