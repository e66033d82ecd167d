"""A module tree as JSON and a flat dict of tensors. No constructor runs when it is read back."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

from branchify._utils.closures import rebound
from branchify._utils.introspect import own_tensors
from branchify.core.info import plain_attribute
from branchify.errors import BranchifyError
from branchify.files import limits
from branchify.files.names import Names, NeedsSource, name_of
from branchify.files.programs import NotAllowed, check_programs
from branchify.files.values import NotData, decode, encode, encode_anchors
from branchify.nn.backbone import Backbone
from branchify.nn.detector import Detector
from branchify.nn.early_exit import EarlyExit
from branchify.nn.ensemble import Ensemble
from branchify.nn.layers import Scope
from branchify.nn.predictor import Predictor
from branchify.nn.programs.subnet import Subnet
from branchify.nn.stack import Stack

Record = dict[str, Any]

# The bookkeeping that every module has, which is rebuilt and never read from a file.
_INTERNALS = {*vars(nn.Module()), "_compiled_call_impl"} - {"training"}
_ANCHORS: dict[type, tuple[str]] = {AnchorGenerator: ("cell_anchors",), DefaultBoxGenerator: ("_wh_pairs",)}


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class Writer:
    """Tensors are keyed by their `state_dict` names. A shared tensor or module is written once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._seen: dict[Tensor | nn.Module, str] = {}

    def module(self, module: nn.Module, path: str = "") -> Record:
        if module in self._seen:
            return {"same_as": self._seen[module]}
        self._seen[module] = path
        _check_weights_are_data(module, path)
        state = {name: value for name, value in module.__getstate__().items() if name not in _INTERNALS}
        if isinstance(module, Ensemble):
            state.pop("config", None)  # of transformers. What the ensemble needs of it is held apart
        if isinstance(module, Subnet):
            _check_saveable(module, path)
        record: Record = {"class": name_of(type(module)), "attributes": {}, "from_source": []}
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        for name in (name for name in state if name not in tensors):
            try:
                are_anchors = name in _ANCHORS.get(type(module), ())
                record["attributes"][name] = (encode_anchors if are_anchors else encode)(state[name])
            except NotData:
                if (plain := plain_attribute(module, name)) is None:
                    record["from_source"].append(name)
                else:
                    record["attributes"][name] = encode(plain)
        for kind, held in (
            ("parameters", module._parameters),
            ("buffers", module._buffers),
            ("tensors", tensors),
        ):
            record[kind] = {name: self._tensor(tensor, _join(path, name)) for name, tensor in held.items()}
        record["frozen"] = [
            name for name, p in module._parameters.items() if p is not None and not p.requires_grad
        ]
        record["transient"] = sorted(module._non_persistent_buffers_set)
        record["children"] = {
            name: None if child is None else self.module(child, _join(path, name))
            for name, child in module._modules.items()
        }
        return {key: value for key, value in record.items() if value}

    def _tensor(self, tensor: Tensor | None, key: str) -> str | None:
        if tensor is None:
            return None
        if tensor.is_meta:
            raise BranchifyError(
                f"{key} is on the meta device and has no values. Build the model on the CPU."
            )
        if tensor.layout != torch.strided:
            raise BranchifyError(f"{key} is sparse, and a file holds dense tensors. Use its to_dense().")
        if tensor not in self._seen:
            self._seen[tensor] = key
            # safetensors takes neither channels_last tensors nor views of a shared storage.
            self.tensors[key] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return self._seen[tensor]


def _check_saveable(subnet: Subnet, path: str) -> None:
    """The check that loading makes, so that no file is written which cannot be read."""
    try:
        check_programs(subnet)
    except NotAllowed as error:
        raise BranchifyError(
            f"{path or 'The model'} cannot be saved: {error}. "
            "Move that code into a function decorated with torch.fx.wrap."
        ) from None


def _check_weights_are_data(module: nn.Module, path: str) -> None:
    tensors = *module._parameters.values(), *module._buffers.values()
    if any(tensor is not None and nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise BranchifyError(f"{path or 'The model'} is lazy and has no shape yet. Run the model once first.")
    # On these a hook cannot be what makes a layer's weight.
    only_calls_others = isinstance(module, Scope | Ensemble)
    if (module._forward_pre_hooks and not only_calls_others) or nn.utils.parametrize.is_parametrized(module):
        raise BranchifyError(
            f"{path or 'The model'} has a forward pre-hook or a parametrisation (weight norm, pruning), "
            "which is code and cannot be saved. Remove it first, or save the state_dict."
        )


class Reader:
    def __init__(self, read_tensor: Callable[[str], Tensor], source: nn.Module | None) -> None:
        self._tensor, self._names = cache(read_tensor), Names(source)
        self._source = dict(source.named_modules(remove_duplicate=False)) if source is not None else {}
        self._modules: dict[str, nn.Module] = {}
        self._parameters: dict[str, nn.Parameter] = {}
        self._sizes: dict[nn.Module, int] = {}
        self._whole_models: set[str] = set()
        self._borrowed: list[tuple[nn.Module, str]] = []  # attributes that may still hold the source's layers

    def module(self, record: Record, path: str = "", source_path: str = "", root: str = "") -> nn.Module:
        if "same_as" in record:
            return self._modules[record["same_as"]]
        kind = self._names.module_class(record["class"])
        self._whole_models.update(_join(path, inner) for inner in _wrapped_models(kind, record))
        # A trunk, a branch and a wrapped model each hold their layers under the source's own paths.
        source_path = "" if path in self._whole_models else root if kind is Subnet else source_path
        if issubclass(kind, Ensemble):  # a backbone may have been a part of the source
            root = source_path if kind is Backbone and source_path in self._source else ""
        borrowed_earlier = len(self._borrowed)
        module = kind.__new__(kind)
        nn.Module.__init__(module)
        self._add_tensors(module, record)
        for name, child in record.get("children", {}).items():
            inner = (
                None
                if child is None
                else self.module(child, _join(path, name), _join(source_path, name), root)
            )
            module._modules[name] = inner
        self._count(module)

        state = self._attributes(kind, record, path)
        state |= {name: self._from_source(source_path, name) for name in record.get("from_source", ())}
        vars(module).update(state)
        self._borrowed += [(module, name) for name in record.get("from_source", ())]
        if not source_path or kind is Subnet:
            self._rebind(module, source_path, borrowed_earlier)
        if isinstance(module, Subnet):
            check_programs(module)
        # torch's layers fill in attributes that an older version did not have here, as for a pickle.
        module.__setstate__(dict(vars(module)))
        self._modules[path] = module
        return module

    def _add_tensors(self, module: nn.Module, record: Record) -> None:
        frozen = set(record.get("frozen", ()))
        for name, key in record.get("parameters", {}).items():
            if key is not None and key not in self._parameters:
                self._parameters[key] = nn.Parameter(self._tensor(key), name not in frozen)
            module._parameters[name] = self._parameters.get(key)
        for name, key in record.get("buffers", {}).items():
            module._buffers[name] = None if key is None else self._tensor(key)
        module._non_persistent_buffers_set.update(record.get("transient", ()))

    def _count(self, module: nn.Module) -> None:
        """A shared module counts at each use, or a few of them could stand for a tree that never ends."""
        self._sizes[module] = 1 + sum(self._sizes[m] for m in module._modules.values() if m is not None)
        limits.require("modules", self._sizes[module], limits.MAX_MODULES)

    def _attributes(self, kind: type[nn.Module], record: Record, path: str) -> Record:
        state = {name: decode(value, self._names) for name, value in record["attributes"].items()}
        state |= {name: self._tensor(key) for name, key in record.get("tensors", {}).items()}
        for name in state:
            if name in _INTERNALS or name.startswith("__") or callable(getattr(kind, name, None)):
                raise NotAllowed(f"{path or 'the model'} replaces {name:.80}, which belongs to its class")
        limits.check_declared_sizes(state)
        return state

    def _from_source(self, path: str, name: str) -> Any:
        if path not in self._source or name in _INTERNALS or name not in vars(self._source[path]):
            raise NeedsSource(_join(path, name))
        return vars(self._source[path])[name]

    def _rebind(self, root: nn.Module, source_path: str, first: int) -> None:
        """A replaced forward, or a plain list of layers, would otherwise run with the source's weights."""
        borrowed, self._borrowed = self._borrowed[first:], self._borrowed[:first]
        twins = self._twins(root, source_path) if borrowed else {}
        for module, name in borrowed:
            vars(module)[name] = pytree.tree_map(lambda value: rebound(value, twins), vars(module)[name])

    def _twins(self, root: nn.Module, source_path: str) -> dict[int, object]:
        """The loaded module or tensor that stands for each one of the source, by the latter's id."""
        twins: dict[int, object] = {}
        for path, module in root.named_modules(prefix=source_path, remove_duplicate=False):
            original = self._source.get(path)
            if original is not None and type(original) is type(module):
                loaded = dict(own_tensors(module))
                twins[id(original)] = module
                twins |= {id(old): loaded[name] for name, old in own_tensors(original) if name in loaded}
        return twins


def _wrapped_models(kind: type[nn.Module], record: Record) -> list[str]:
    if kind is Stack:
        return [f"members.{index}" for index in record["children"]["members"].get("children", ())]
    return {Predictor: ["model"], EarlyExit: ["model"], Detector: ["backbone"]}.get(kind, [])
