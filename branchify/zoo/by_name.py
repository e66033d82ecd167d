"""Turn a MODEL argument of the command line into a module."""

import fnmatch
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn

from branchify._utils.introspect import unwrap
from branchify.core.detectors import boxes_are_not_read
from branchify.errors import BranchifyError, did_you_mean, summarise
from branchify.files.origins import HUB_PREFIXES, Origin, is_on_the_hub, origin_of
from branchify.files.saving import load
from branchify.zoo import hugging_face, torchvision_models
from branchify.zoo.paper import NETWORKS

_TRANSFORMERS = "transformers"
_CATALOGUES: dict[str, Callable[[], list[str]]] = {
    "timm": timm.list_models,
    "torchvision": torchvision_models.names,
    "paper": lambda: list(NETWORKS),
    _TRANSFORMERS: list,  # the hub's names are not listed
}


def is_file(spec: str) -> bool:
    return origin_of(spec) is not Origin.NAME


def _parse(spec: str) -> tuple[str, str]:
    if is_on_the_hub(spec):
        return _TRANSFORMERS, spec
    library, _, name = ("", "", spec) if spec.startswith(HUB_PREFIXES) else spec.rpartition(":")
    return library or "timm", name


def is_library_name(spec: str) -> bool:
    return not is_file(spec) and _parse(spec)[0] in _CATALOGUES


def expand(spec: str) -> list[str] | None:
    """The models that a pattern such as `resnet*` or `torchvision:vgg??` names. None if it is no pattern."""
    library, name = _parse(spec)
    if is_file(spec) or library not in _CATALOGUES or not set(name) & set("*?["):
        return None
    matches = fnmatch.filter(_CATALOGUES[library](), name)
    if not matches:
        raise BranchifyError(f"No {library} model matches {name!r}. Try a wider pattern.")
    return [spec.removesuffix(name) + match for match in matches]


def build_for_counting(spec: str, num_classes: int | None, in_chans: int | None) -> nn.Module:
    """The model, on the meta device if it comes from a library, so that its size does not matter."""
    if is_file(spec):
        if num_classes is not None:
            raise BranchifyError("A saved model's classes are fixed. Leave out num_classes.")
        return load(spec)
    constructor = _configured(spec, num_classes, in_chans)
    if _parse(spec)[0] not in _CATALOGUES:
        return _call(spec, constructor)
    try:
        with torch.device("meta"):
            return _call(spec, constructor)
    except BranchifyError:
        # Some constructors compute with tensors, which the meta device cannot do.
        return _call(spec, constructor).to("meta")


def build_for_timing(spec: str, num_classes: int | None, in_chans: int | None) -> nn.Module:
    """The model with real weights, untrained if it comes from a library."""
    if is_file(spec):
        return build_for_counting(spec, num_classes, in_chans)
    return _call(spec, _configured(spec, num_classes, in_chans))


def build_for_training(
    spec: str, num_classes: int | None, in_chans: int | None, pretrained: bool
) -> nn.Module:
    """With `pretrained`, a library's weights and a new classifier. A file or factory supplies its own."""
    if is_file(spec):
        return load(spec)
    library, constructor = _parse(spec)[0], _configured(spec, num_classes, in_chans)
    if library not in _CATALOGUES and not _takes_num_classes(constructor.func):
        return _call(spec, constructor.func)
    if library == "torchvision" and _parse(spec)[1] in torchvision.models.list_models(
        torchvision.models.detection
    ):
        raise boxes_are_not_read()
    if not pretrained or library not in _CATALOGUES:
        return _call(spec, constructor)
    if library == "paper":
        raise BranchifyError("The paper's networks have no pretrained weights. Leave out pretrained=True.")
    if library in ("timm", _TRANSFORMERS):
        return _call(spec, partial(constructor, pretrained=True))
    return _call(spec, partial(torchvision_models.pretrained, _parse(spec)[1], num_classes))


def own_layers(spec: str | None) -> nn.Module | None:
    """The source that `load` needs for a file with layers of the user's own."""
    if not spec:
        return None
    try:
        return build_for_counting(spec, None, None)
    except BranchifyError:
        # `train` gives a factory its num_classes, so it may need one. Any will do: no weights are used.
        return build_for_training(spec, 2, None, pretrained=False)


def _takes_num_classes(factory: Callable[..., nn.Module]) -> bool:
    parameters = inspect.signature(factory).parameters.values()
    return any(p.name == "num_classes" or p.kind is p.VAR_KEYWORD for p in parameters)


def _configured(spec: str, num_classes: int | None, in_chans: int | None) -> "partial[nn.Module]":
    library, name = _parse(spec)
    options = {} if num_classes is None else {"num_classes": num_classes}
    if library not in _CATALOGUES:
        return partial(_import_factory(library, name), **options)
    if library in ("timm", "paper") and in_chans is not None:
        options["in_chans"] = in_chans
    return partial(_constructor(library, name), **options)


def _constructor(library: str, name: str) -> Callable[..., nn.Module]:
    if library == _TRANSFORMERS:
        return partial(hugging_face.from_hub, name)
    if library == "timm" and (timm.is_model(name) or name.startswith(HUB_PREFIXES)):
        return partial(timm.create_model, name)
    if name in _CATALOGUES[library]():
        return NETWORKS[name] if library == "paper" else partial(torchvision_models.untrained, name)
    elsewhere = [f"{other}:{name}" for other, names in _CATALOGUES.items() if name in names()]
    hint = (
        f" Did you mean {elsewhere[0]}?" if elsewhere else did_you_mean(name.lower(), _CATALOGUES[library]())
    )
    hint = (
        hint
        or " Give a timm name, torchvision:NAME, paper:NAME, OWNER/NAME on the Hugging Face hub, "
        "package.module:factory or a saved model."
    )
    raise BranchifyError(f"{library} has no model {name!r}.{hint}")


def _import_factory(module: str, name: str) -> Callable[..., nn.Module]:
    # As `python -m` would: a console script does not look in the working directory by itself.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        factory: Callable[..., nn.Module] = attrgetter(name)(importlib.import_module(module))
    except Exception as error:
        raise BranchifyError(
            f"Cannot import {name!r} from {module!r} ({summarise(error)})."
            f"{did_you_mean(module, _CATALOGUES)} "
            "Write package.module:factory, or put timm:, torchvision: or paper: before a name."
        ) from error
    if not callable(factory) or isinstance(factory, nn.Module):
        raise BranchifyError(
            f"{module}:{name} is not a factory. Name a function or class that builds the model."
        )
    return factory


def _call(spec: str, constructor: Callable[[], nn.Module]) -> nn.Module:
    try:
        # torchvision's notices about its future defaults are not the user's concern.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            built = constructor()
    except BranchifyError:
        raise
    except Exception as error:
        raise BranchifyError(
            f"Building {spec} raised {summarise(error)}. Check its name and options."
        ) from error
    return unwrap(built)
