"""Read checkpoints one at a time: checked, matched to the model, and each counted once."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any

import torch
from torch import nn

from branchify._utils.introspect import private_copy, tensors_of, unwrap
from branchify.core.running import answer_to
from branchify.errors import BranchifyError
from branchify.stacking.decoding import decoded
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
        self.model = _with_own_lazy_layers(unwrap(model))
        self.matcher = Matcher(self.model, ema, key)
        self._stamps: dict[Path, tuple[int, int]] = {}

    @property
    def is_lazy(self) -> bool:
        """Lazy layers take their shapes from the first file that is read."""
        return any(map(nn.parameter.is_lazy, self.matcher.slots.values()))

    def wake_lazy_layers(self, inputs: torch.Tensor) -> None:
        """They become ordinary layers, which can be saved, only when they first run."""
        if _has_lazy_layers(self.model):
            answer_to(self.model.eval(), inputs[:2])

    def load(self, path: Path) -> nn.Module:
        """A copy of the model with the file's weights."""
        state = self.read(path).state
        return put(self.blank(), state)

    def read(self, path: Path) -> Checkpoint:
        contents = read(path, verify=path not in self._stamps)
        found = self.matcher.match(path, contents.tensors)
        state = decoded(path, found, self.matcher.slots, contents.tensors)
        norms = {name: _norm(tensor) for name, tensor in state.items() if is_continuous(tensor)}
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


def is_continuous(tensor: torch.Tensor) -> bool:
    """Whether a mean of such tensors makes sense, as it does not for a counter."""
    return tensor.is_floating_point() or tensor.is_complex()


def _has_lazy_layers(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.lazy.LazyModuleMixin) for layer in model.modules())


def _with_own_lazy_layers(model: nn.Module) -> nn.Module:
    """Reading a file gives lazy layers their shapes, which must not happen to the caller's."""
    lazy: list[Any] = [tensor for _, tensor in tensors_of(model) if nn.parameter.is_lazy(tensor)]
    fresh = {id(t): type(t)(t.requires_grad, t.data.device, t.data.dtype) for t in lazy}
    return copy.deepcopy(model, fresh) if _has_lazy_layers(model) else model


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor if tensor.is_complex() else tensor.float()))


def _equal(a: Checkpoint, b: Checkpoint) -> bool:
    return all(torch.equal(a.state[name].cpu(), b.state[name].cpu()) for name in a.norms)
