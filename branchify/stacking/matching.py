"""Find a model's weights among the tensors of a file, under whatever prefix they have."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from branchify.errors import BranchifyError
from branchify.nn.ensemble import Ensemble

State = dict[str, Tensor]

_AVERAGED = re.compile(r"(?<![a-z])(ema|swa)", re.IGNORECASE)
# Lightning's WeightAveraging puts the average in `state_dict`, and the raw weights here.
_RAW = "current_model_state"
_COUNTER = "num_batches_tracked"  # old checkpoints lack it
# The second is tried only if the first finds nothing, because `module` may be the user's own name.
_WRAPPERS = ({"_orig_mod"}, {"_orig_mod", "module"})
_LEGACY_ADVICE = 'If the first release of branchify made it, transform with widths="legacy".'


class OtherArchitecture(BranchifyError):
    """The file is sound, and its weights are not those of this model."""


def slots(model: nn.Module) -> State:
    """The model's own tensors, a shared one under its first name only."""
    first = {tensor: name for name, tensor in reversed(_state(model).items())}
    return {name: tensor if is_lazy(tensor) else tensor.detach() for tensor, name in reversed(first.items())}


def _state(model: nn.Module) -> State:
    return {name: t for name, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}


class Matcher:
    def __init__(self, model: nn.Module, ema: bool | None, key: str | None) -> None:
        self.ema, self.key, self.slots = ema, key, slots(model)
        if not self.slots:
            raise BranchifyError("The model has no weights. Pass the classifier that the checkpoints are of.")
        names: dict[Tensor, list[str]] = {}
        for name, tensor in _state(model).items():
            names.setdefault(tensor, []).append(name)
        self.aliases = {name: same for same in names.values() for name in same}
        self.known = {*self.aliases, *dict(model.named_buffers())}
        self.children = set(dict(model.named_children()))
        self.is_branched = any(isinstance(module, Ensemble) for module in model.modules())
        self.told = False

    def match(self, path: Path, tensors: State) -> State:
        """The file's tensor for each of the model's slots."""
        try:
            return self._with_shapes_checked(path, self.by_name(path, tensors))
        except OtherArchitecture as error:
            if not self.is_branched:
                raise
            raise OtherArchitecture(f"{error} {_LEGACY_ADVICE}") from None

    def _with_shapes_checked(self, path: Path, found: State) -> State:
        for name, tensor in found.items():
            if tensor is self.slots[name]:
                continue  # a counter that the file lacks
            if is_lazy(tensor) or tensor.is_meta or tensor.is_nested:
                raise BranchifyError(
                    f"{path} has no values for {name}: it was saved from a lazy layer, the meta device or a "
                    "nested tensor. Save it again from a model that has run, or leave it out."
                )
            if is_lazy(slot := self.slots[name]):
                slot.materialize(tensor.shape)
                self.slots[name] = slot.detach().zero_()
            if tensor.shape != self.slots[name].shape:
                raise OtherArchitecture(
                    f"{path} is of another architecture: its {name} is {tuple(tensor.shape)}, and the "
                    f"model's {tuple(self.slots[name].shape)}. Build the model as it was trained."
                )
        return found

    def by_name(self, path: Path, tensors: State) -> State:
        for wrappers in _WRAPPERS:
            plain = _without(wrappers)
            available = {plain(name): tensor for name, tensor in tensors.items()}
            sets = {
                prefix: self._under(prefix, available, plain) for prefix in self._prefixes(available, plain)
            }
            if complete := [prefix for prefix, found in sets.items() if not self._missing(found)]:
                prefix = self._choose(path, complete)
                self._refuse_more_layers(path, prefix, available, plain)
                return self.slots | sets[prefix]
        missing = self._missing(max(sets.values(), key=len, default={}))
        if len(missing) == 1:
            raise OtherArchitecture(f"{path} lacks the key {missing[0]}. Build the model as it was trained.")
        raise OtherArchitecture(
            f"{path} lacks {len(missing)} of the model's keys, such as {missing[0]}. It may be of another "
            f"architecture: its own keys are like {next(iter(tensors), 'none')}."
        )

    def _prefixes(self, available: State, plain: Callable[[str], str]) -> list[str]:
        # Both ends, so that a file with one key missing is still recognised.
        first, *_, last = 2 * [name for name in self.slots if not name.endswith(_COUNTER)]
        ends = {f".{plain(alias)}" for name in (first, last) for alias in self.aliases[name]}
        found = (f".{key}".removesuffix(end) for key in available for end in ends if f".{key}".endswith(end))
        return list(dict.fromkeys(f"{prefix}."[1:] for prefix in found))

    def _under(self, prefix: str, available: State, plain: Callable[[str], str]) -> State:
        keys = ((name, prefix + plain(alias)) for name in self.slots for alias in self.aliases[name])
        return {name: available[key] for name, key in keys if key in available}

    def _missing(self, found: State) -> list[str]:
        return [name for name in self.slots if name not in found and not name.endswith(_COUNTER)]

    def _choose(self, path: Path, prefixes: list[str]) -> str:
        listed = " and ".join(repr(prefix.rstrip(".")) for prefix in prefixes)
        if self.key is not None:
            key = self.key.rstrip(".")
            exact = [prefix for prefix in prefixes if prefix.rstrip(".") == key]
            chosen = exact or [prefix for prefix in prefixes if f".{key}." in f".{prefix}"]
        else:
            chosen = self._averaged_or_raw(path, [p for p in prefixes if not p.startswith("callbacks.")])
        if len(chosen) != 1:
            raise BranchifyError(f"{path} has the model's weights under {listed}. Choose one with key=.")
        return chosen[0]

    def _averaged_or_raw(self, path: Path, prefixes: list[str]) -> list[str]:
        raw_is_named = any(_RAW in prefix for prefix in prefixes)
        averaged = [p for p in prefixes if _AVERAGED.search(p) or (raw_is_named and _RAW not in p)]
        raw = [prefix for prefix in prefixes if prefix not in averaged]
        if self.ema is None:
            if averaged and raw and not self.told:
                self.told = True
                warnings.warn(
                    f"Using the EMA weights ({averaged[0].rstrip('.')}) of {path.name} and files like it. "
                    "For the raw ones, pass ema=False.",
                    stacklevel=2,
                )
            return averaged or raw
        if not (wanted := averaged if self.ema else raw):
            raise BranchifyError(f"{path} has no {'EMA' if self.ema else 'raw'} weights. Leave out ema.")
        return wanted

    def _refuse_more_layers(
        self, path: Path, prefix: str, available: State, plain: Callable[[str], str]
    ) -> None:
        """A ResNet-34 has every key of a ResNet-18. Keys outside the model, such as a loss's, are fine."""
        known = set(map(plain, self.known))
        for key, tensor in available.items():
            name = key.removeprefix(prefix)
            child = name.partition(".")[0]
            inside = child in self.children or (child.isdigit() and "0" in self.children)
            if key.startswith(prefix) and inside and name not in known and tensor.numel() > 1:
                raise OtherArchitecture(
                    f"{path} is of another architecture: it has {name}, and the model has not. "
                    "Build the model as it was trained."
                )


def _without(wrappers: set[str]) -> Callable[[str], str]:
    return lambda name: ".".join(part for part in name.split(".") if part not in wrappers)
