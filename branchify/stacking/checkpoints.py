"""Read checkpoints one at a time: checked, matched to the model, and each counted once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import isfinite
from pathlib import Path

import torch
from torch import nn

from branchify._utils.introspect import private_copy, unwrap
from branchify.errors import BranchifyError
from branchify.stacking.matching import Matcher, State, slots
from branchify.stacking.reading import read


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: State  # may be mapped from the file
    norms: dict[str, float]
    losses: dict[str, float]


class Checkpoints:
    """The files of one model, which is never changed."""

    def __init__(self, model: nn.Module, ema: bool | None = None, key: str | None = None) -> None:
        self.model = unwrap(model)
        self.matcher = Matcher(self.model, ema, key)
        self._stamps: dict[Path, tuple[int, int]] = {}

    def read(self, path: Path) -> Checkpoint:
        contents = read(path)
        state = self.matcher.match(path, contents.tensors)
        norms = {name: _norm(tensor) for name, tensor in state.items() if tensor.is_floating_point()}
        for name, norm in norms.items():
            # A mask may hold infinity by design.
            if not isfinite(norm) and (
                state[name].isnan().any() or self.matcher.slots[name].isfinite().all()
            ):
                raise BranchifyError(f"{path} has NaN or infinity in {name}. Leave that file out.")
        stat = path.stat()
        stamp = stat.st_mtime_ns, stat.st_size
        if self._stamps.setdefault(path, stamp) != stamp:
            raise BranchifyError(f"{path} changed after it was first read. Use a copy, or leave it out.")
        return Checkpoint(path, state, norms, contents.losses)

    def distinct(self, paths: Iterable[Path]) -> Iterator[Checkpoint]:
        seen: dict[tuple[float, ...], list[Path]] = {}
        for checkpoint in map(self.read, paths):
            alike = seen.setdefault(tuple(checkpoint.norms.values()), [])
            if not any(_equal(checkpoint, self.read(earlier)) for earlier in alike):
                alike.append(checkpoint.path)
                yield checkpoint

    def blank(self) -> nn.Module:
        """A copy of the model to put weights in."""
        if any(tensor.is_meta for tensor in self.matcher.slots.values()):
            raise BranchifyError("The model is on the meta device. Build it on the CPU or a GPU.")
        return private_copy(self.model).eval()


def put(model: nn.Module, state: State) -> nn.Module:
    for name, slot in slots(model).items():
        slot.copy_(state[name])
    return model


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.float()))


def _equal(a: Checkpoint, b: Checkpoint) -> bool:
    return all(torch.equal(a.state[name].cpu(), b.state[name].cpu()) for name in a.norms)
