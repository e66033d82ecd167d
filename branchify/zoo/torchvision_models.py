"""torchvision's classifiers, segmentation networks, video networks and detectors, by name."""

import inspect
from typing import Any

import torch
from torch import nn
from torchvision import models

_WEIGHTED = (nn.Linear, nn.modules.conv._ConvNd)


def names() -> list[str]:
    groups = (models, models.segmentation, models.video, models.detection)
    return [name for group in groups for name in models.list_models(group)]


def untrained(name: str, **options: Any) -> nn.Module:
    """Nothing is downloaded, though a segmentation builder would by default fetch its backbone's weights."""
    builder = models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None
    model: nn.Module = builder(**options)
    return model


def pretrained(name: str, num_classes: int | None) -> nn.Module:
    """With the default weights, and new output layers if the class count is another."""
    weights = models.get_model_weights(name).DEFAULT
    model: nn.Module = models.get_model(name, weights=weights)
    if getattr(model, "aux_classifier", None) is not None:
        model.aux_classifier = None  # type: ignore[assignment]  # the untrained network has none
    # torchvision refuses another class count together with its weights.
    fresh = untrained(name, num_classes=num_classes or len(weights.meta["categories"]))
    for path, layer in list(model.named_modules()):
        if isinstance(layer, _WEIGHTED) and layer.weight.shape != fresh.get_parameter(f"{path}.weight").shape:
            model.set_submodule(path, fresh.get_submodule(path))
    vars(model)["pretrained_cfg"] = _timm_config(weights)
    return model


def _timm_config(weights: Any) -> dict[str, Any]:
    """How the weights' images were prepared, in the words that timm uses."""
    preset = weights.transforms()
    config = {
        "num_classes": len(weights.meta["categories"]),
        "mean": tuple(preset.mean),
        "std": tuple(preset.std),
        "interpolation": preset.interpolation.value,
    }
    if len(getattr(preset, "crop_size", ())) == 1:  # only an image classifier has one side for both
        (side,), (scaled_to,) = preset.crop_size, preset.resize_size
        config |= {"input_size": (3, side, side), "crop_pct": min(side / scaled_to, 1.0)}
    return config


def name_of(model: nn.Module) -> str | None:
    """torchvision's models do not record their name, so find the builder whose result has the same shapes."""
    module = type(model).__module__
    if not module.startswith("torchvision.models."):
        return None
    for name in names():
        if models.get_model_builder(name).__module__ != module:
            continue
        try:
            with torch.device("meta"):
                candidate = untrained(name)
        except (RuntimeError, NotImplementedError):
            continue  # some constructors compute with tensors, which the meta device cannot do
        if _inner_shapes(candidate) == _inner_shapes(model):
            return name
    return None


def _inner_shapes(model: nn.Module) -> list[tuple[int, ...]]:
    """Without the first and last conv, which change with the input's channels and the class count."""
    convs = [layer for layer in model.modules() if isinstance(layer, nn.modules.conv._ConvNd)]
    return [tuple(conv.weight.shape) for conv in convs[1:-1]]
