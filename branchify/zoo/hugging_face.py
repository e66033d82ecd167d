"""The models of transformers: by their names on the hub, and what their config and image processor say."""

from contextlib import suppress
from typing import Any

from timm.data.transforms import interp_mode_to_str
from torch import nn
from torchvision.transforms.functional import _interpolation_modes_from_int

from branchify._utils.checks import InputSize
from branchify._utils.introspect import default_input_size
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.errors import BranchifyError, summarise

_UNCROPPED_FROM = 384  # ConvNeXt's processor, which ResNets use too, squashes images from this size on


def is_from_transformers(model: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def from_hub(name: str, pretrained: bool = False, num_classes: int | None = None) -> nn.Module:
    """No code from the hub is run."""
    try:
        import transformers
    except ImportError:
        raise BranchifyError(
            f"{name} does not exist here. A name on the Hugging Face hub needs: pip install transformers"
        ) from None
    auto: Any = transformers.AutoModelForImageClassification
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        raise BranchifyError(
            f"{name} does not exist here, and the Hugging Face hub gave no such model ({summarise(error)}). "
            "Check the path or the name."
        ) from error
    if "timm" in config.model_type:
        raise BranchifyError(f"{name} is one of timm's models. Write hf-hub:{name}.")
    config.num_labels = num_classes or config.num_labels
    if pretrained:
        model = auto.from_pretrained(
            name, config=config, ignore_mismatched_sizes=True, trust_remote_code=False
        )
    else:
        model = auto.from_config(config, trust_remote_code=False)
    built: nn.Module = info_of(model).attach_to(model)
    return built


def info_of(model: Any) -> ModelInfo:
    """`ModelInfo.of`, with what it leaves open filled in for a model of transformers."""
    info = ModelInfo.of(model)
    if not is_from_transformers(model):
        return info
    names = model.config.id2label if hasattr(model, "num_labels") else {}
    is_named = any(name != f"LABEL_{index}" for index, name in names.items())
    return info.with_changes(
        num_classes=info.num_classes or getattr(model, "num_labels", None),
        class_names=info.class_names or (tuple(names[i] for i in sorted(names)) if is_named else None),
        preprocessing=info.preprocessing or _preprocessing_at(model.config.name_or_path),
    )


def configured_size(model: nn.Module) -> InputSize:
    """`default_input_size`, which a model of transformers leaves to its image processor."""
    preprocessing = info_of(model).preprocessing if is_from_transformers(model) else None
    return preprocessing.input_size if preprocessing else default_input_size(model)


def _preprocessing_at(place: str) -> Preprocessing | None:
    """That of the folder or repository which the model came from. The hub is asked last."""
    from transformers import AutoImageProcessor

    for is_local in (True, False) if place else ():
        with suppress(OSError, ValueError, ImportError, KeyError, TypeError):
            options = {"local_files_only": is_local, "trust_remote_code": False}
            return preprocessing_of(AutoImageProcessor.from_pretrained(place, **options))
    return None


def preprocessing_of(processor: Any) -> Preprocessing | None:
    """None where it does what a `Preprocessing` cannot say."""

    def setting(name: str) -> Any:
        return getattr(processor, name, None)

    size, crop = dict(processor.size), dict(processor.crop_size) if setting("do_center_crop") else None
    side, crop_pct = size.get("shortest_edge"), 1.0
    if not setting("do_resize") or size.get("longest_edge") or setting("do_flip_channel_order"):
        return None
    shape = (side, side) if side else (size["height"], size["width"])
    is_squashed = not side
    if side and setting("crop_pct"):
        is_squashed = side >= _UNCROPPED_FROM
        crop_pct = 1.0 if is_squashed else processor.crop_pct
    elif crop and crop["height"] <= shape[0] and crop["height"] * shape[1] == crop["width"] * shape[0]:
        shape, crop_pct = (crop["height"], crop["width"]), crop["height"] / shape[0]
    elif crop or side:
        return None
    mean, std = _mean_and_std(processor)
    interpolation = interp_mode_to_str(_interpolation_modes_from_int(int(processor.resample)))
    return Preprocessing(
        (3, *shape), mean, std, crop_pct, interpolation, "squash" if is_squashed else "center"
    )


def _mean_and_std(processor: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Its rescaling and each of its normalisations are affine, so together they are one."""
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    offset = bool(processor.do_rescale and getattr(processor, "rescale_offset", False))
    means, stds = [], []
    for mean, std in zip(_three(processor.image_mean), _three(processor.image_std), strict=True):
        shift, divisor = (mean, std) if processor.do_normalize else (0, 1)
        means.append((shift + offset) / scale)
        stds.append(divisor * (std if getattr(processor, "include_top", False) else 1) / scale)
    return tuple(means), tuple(stds)


def _three(values: Any) -> list[float]:
    return [values] * 3 if isinstance(values, int | float) else list(values)
