"""Recover how a trained model was initialised, by building it again."""

import warnings
from collections.abc import Iterator

import timm
import torch
from torch import Tensor, nn

from branchify._utils.introspect import own_tensors, private_copy
from branchify._utils.randomness import OwnRandomness
from branchify.zoo import torchvision_models


def untrained_tensors(model: nn.Module) -> dict[str, tuple[nn.Module, Tensor]]:
    """Each tensor's path, with its module and its values in an untrained twin of the model.

    Parts that come from timm or torchvision are built by their library, with its default options. The rest
    get their layers' `reset_parameters`.
    """
    with OwnRandomness(), torch.device("cpu"), warnings.catch_warnings(action="ignore"):
        reset = private_copy(model, "cpu").float()
        for module in reset.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]
        twins = [("", reset), *_library_twins(model, "")]
    return {
        f"{path}.{name}".lstrip("."): (module, tensor)
        for prefix, twin in twins
        for path, module in twin.named_modules(prefix=prefix)
        for name, tensor in own_tensors(module)
    }


def _library_twins(model: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    twin = _rebuild(model)
    if twin is not None:
        yield path, twin
    elif not type(model).__module__.startswith("torchvision.models."):
        for name, child in model.named_children():
            yield from _library_twins(child, f"{path}.{name}".lstrip("."))


def _rebuild(model: nn.Module) -> nn.Module | None:
    config = getattr(model, "pretrained_cfg", None)
    name = config.get("architecture", "") if isinstance(config, dict) else ""
    twin: nn.Module | None = None
    if timm.is_model(name):
        twin = timm.create_model(name)
    elif name := torchvision_models.name_of(model):
        twin = torchvision_models.untrained(name)
    return twin if type(twin) is type(model) else None
