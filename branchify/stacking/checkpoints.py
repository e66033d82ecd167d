"""Read checkpoints one at a time: checked, matched to the model, and each counted once."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from math import isfinite
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from branchify._utils.introspect import private_copy, tensors_of, unwrap
from branchify.core.answer import without_thresholds, wrong_kind
from branchify.core.info import ModelInfo
from branchify.core.running import run_batch
from branchify.errors import BranchifyError
from branchify.nn.stack import Stack
from branchify.stacking.agreement import agreed_info, filled, without_history
from branchify.stacking.decoding import decoded
from branchify.stacking.matching import Matcher, OtherArchitecture, State, slots
from branchify.stacking.reading import read, recorded_info, saved_model_of


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: State  # may be mapped from the file
    norms: dict[str, float]
    losses: dict[str, float]


class Checkpoints:
    """The files of one model, which is never changed. Its thresholds hold for none of them, and are dropped.

    `others` has the reader of each file that is of another architecture.
    """

    others: Mapping[Path, "Checkpoints"] = MappingProxyType({})

    def __init__(self, model: nn.Module, ema: bool | None = None, key: str | None = None) -> None:
        network = without_thresholds(unwrap(model))
        if isinstance(network, Stack):
            raise wrong_kind(network, "stacking", "Give one of its members.")
        self.model = _with_own_lazy_layers(network)
        self.matcher = Matcher(self.model, ema, key)
        self._stamps: dict[Path, tuple[int, int]] = {}

    @property
    def is_lazy(self) -> bool:
        """Lazy layers take their shapes from the first file that is read."""
        return any(map(nn.parameter.is_lazy, self.matcher.slots.values()))

    @cached_property
    def infos(self) -> dict[Path, ModelInfo]:
        """What `info_of` has found. Whoever knows better may change it."""
        return {}

    def info_of(self, path: Path) -> ModelInfo:
        """What the file records, and where it is silent what the model does."""
        if path not in self.infos:
            recorded, own = recorded_info(path), ModelInfo.of(self.reader_of(path).model)
            if saved_model_of(path):  # which images it saw is not a matter of its architecture
                own = without_history(own)
            self.infos[path] = filled(recorded, own).with_changes(calibration=None)
        return self.infos[path]

    def agreed(self, paths: Iterable[Path]) -> ModelInfo:
        return agreed_info({str(path): self.info_of(path) for path in paths})

    def reader_of(self, path: Path) -> "Checkpoints":
        return self.others.get(path, self)

    def share_an_architecture(self, paths: Iterable[Path]) -> bool:
        return len(set(map(self.reader_of, paths))) == 1

    def wake_lazy_layers(self, inputs: torch.Tensor) -> None:
        """They become ordinary layers, which can be saved, only when they first run."""
        if _has_lazy_layers(self.model):
            run_batch(self.model.eval(), inputs[:2])

    def load(self, path: Path) -> nn.Module:
        """A copy of the model with the file's weights, and what is known about them."""
        state = self.read(path).state
        return self.info_of(path).attach_to(put(self.reader_of(path).blank(), state))

    def in_turn(self, paths: Iterable[Path]) -> Iterator[nn.Module]:
        """One module for each architecture, which holds each file's weights until the next is asked for."""
        blank = cache(Checkpoints.blank)
        for path in paths:
            state = self.read(path).state
            yield put(blank(self.reader_of(path)), state)

    def read(self, path: Path) -> Checkpoint:
        contents, matcher = read(path, verify=path not in self._stamps), self.reader_of(path).matcher
        if matcher.key is None and "weights" in contents.tensors and _holds_members(contents.tensors):
            raise BranchifyError(f"{path} is a stack, and not one checkpoint. Give its members' files.")
        state = decoded(path, matcher.match(path, contents.tensors), matcher.slots, contents.tensors)
        norms = {name: _norm(tensor) for name, tensor in state.items() if is_continuous(tensor)}
        for name, norm in norms.items():
            # A mask may hold infinity by design.
            if not isfinite(norm) and (state[name].isnan().any() or matcher.slots[name].isfinite().all()):
                raise BranchifyError(f"{path} has NaN or infinity in {name}. Leave that file out.")
        stat = path.stat()
        stamp = stat.st_mtime_ns, stat.st_size
        if self._stamps.setdefault(path, stamp) != stamp:
            raise BranchifyError(f"{path} changed after it was first read. Use a copy, or leave it out.")
        return Checkpoint(path, state, norms, contents.losses)

    def distinct(self, paths: Iterable[Path]) -> Iterator[Checkpoint]:
        """A copy counts once, unless it disagrees about what its weights mean."""
        seen: dict[tuple[object, ...], list[Path]] = {}
        for checkpoint in map(self.read, paths):
            alike = seen.setdefault((self.reader_of(checkpoint.path), *checkpoint.norms.values()), [])
            original = next((earlier for earlier in alike if _equal(checkpoint, self.read(earlier))), None)
            if original is None:
                alike.append(checkpoint.path)
                yield checkpoint
            else:
                self.infos[original] = self.agreed([original, checkpoint.path])

    def distinct_files(self, paths: Iterable[Path]) -> list[Path]:
        return [checkpoint.path for checkpoint in self.distinct(paths)]

    def blank(self) -> nn.Module:
        """A copy of the model to put weights in."""
        if any(tensor.is_meta for tensor in self.matcher.slots.values()):
            raise BranchifyError("The model is on the meta device. Build it on the CPU or a GPU.")
        return private_copy(self.model).eval()


def architecture_of(file: Path, architectures: Sequence[Checkpoints]) -> Checkpoints:
    """The one that the file fits. If there is no other, reading the file will say how it differs."""
    if len(architectures) == 1:
        return architectures[0]
    fitting = []
    for architecture in architectures:
        with suppress(OtherArchitecture):
            architecture.read(file)
            fitting.append(architecture)
    if not fitting:
        raise BranchifyError(f"{file} fits none of the {len(architectures)} models. Add its own to them.")
    if len(fitting) > 1:
        raise BranchifyError(f"{file} fits several of the models, so its own cannot be told. Leave one out.")
    return fitting[0]


def put(model: nn.Module, state: State) -> nn.Module:
    for name, slot in slots(model).items():
        slot.copy_(state[name])
    return model


def is_continuous(tensor: torch.Tensor) -> bool:
    """Whether a mean of such tensors makes sense, as it does not for a counter."""
    return tensor.is_floating_point() or tensor.is_complex()


def _holds_members(tensors: State) -> bool:
    return any(name.startswith("members.1.") for name in tensors)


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
