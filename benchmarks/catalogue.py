"""The classifiers of the installed timm and torchvision, and what kind of network each is."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def list_specs() -> list[str]:
    """Without timm's toy models, which exist for its own tests."""
    ours = [f"timm:{name}" for name in timm.list_models(exclude_filters="test_*")]
    return ours + [f"torchvision:{name}" for name in torchvision.models.list_models(torchvision.models)]


def family(spec: str) -> str:
    """The library file that defines the model."""
    library, name = spec.split(":")
    find = timm.models.model_entrypoint if library == "timm" else torchvision.models.get_model_builder
    return find(name).__module__.rpartition(".")[2]


def build(spec: str, **options: Any) -> nn.Module:
    library, _, name = spec.rpartition(":")
    create = torchvision.models.get_model if library == "torchvision" else timm.create_model
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return create(name, **options)


def build_weightless(spec: str) -> nn.Module:
    return weightless(partial(build, spec))


def weightless(create: Callable[[], nn.Module]) -> nn.Module:
    try:
        with torch.device("meta"):
            return create()
    except (RuntimeError, NotImplementedError):
        # Some constructors compute with tensors.
        return create().to("meta")


def input_size(model: nn.Module) -> tuple[int, int, int]:
    return getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))


def kind(model: nn.Module) -> str:
    """One of "cnn", "hybrid" (convs and attention) and "other" (no more convs than a patch embedding has)."""
    if sum(isinstance(module, nn.Conv2d) for module in model.modules()) < 5:
        return "other"
    if any("Attention" in type(module).__name__ for module in model.modules()):
        return "hybrid"
    image = torch.empty(2, *input_size(model), device="meta")
    with torch.no_grad(), _AttentionWatch() as watch:
        model.eval()(image)
    return "hybrid" if watch.seen else "cnn"


class _AttentionWatch(TorchFunctionMode):
    """Sees attention as a product of two activations that gives a matrix for each image."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__.strip("_") in ("matmul", "bmm", "einsum", "scaled_dot_product_attention"):
            learned = any(isinstance(arg, nn.Parameter) for arg in args)
            self.seen |= not learned and isinstance(result, Tensor) and min(result.shape[-2:]) > 1
        return result
