"""Know torchvision's detectors by their parts, branched or not."""

from typing import Any

from torch import nn

from branchify._utils.checks import InputSize
from branchify.errors import BranchifyError


def is_detector(model: nn.Module) -> bool:
    kinds = type(model._modules.get("transform")).__mro__
    return "backbone" in model._modules and any(kind.__name__ == "GeneralizedRCNNTransform" for kind in kinds)


def is_two_stage(detector: nn.Module) -> bool:
    return "roi_heads" in detector._modules


def usual_image_size(detector: Any) -> InputSize:
    """A square that its own resizing leaves as it is, unless it has a fixed size."""
    transform = detector.transform
    width, height = transform.fixed_size or (min(transform.min_size[-1], transform.max_size),) * 2
    return len(transform.image_mean), height, width


def boxes_are_not_read() -> BranchifyError:
    return BranchifyError(
        "The model is a detector, and branchify does not read or score boxes. Train and run it in your own "
        "loop, as in examples/detector.py. transform, audit, save, load and export take detectors."
    )
