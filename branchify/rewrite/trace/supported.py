"""Refuse the models that plainly cannot be branched, and say which can."""

import inspect
import re

from torch import nn

from branchify._utils.introspect import convs_of
from branchify.errors import BranchifyError

SUPPORTED = (
    "Supported are floating-point CNNs for images, videos, volumes and signals that end in classes, tags, "
    "masks, numbers or features, and torchvision's detectors."
)
_DETECTOR_PARTS = re.compile("Anchor|BoxGenerator|RoI")


def require_cnn(model: nn.Module) -> None:
    name, convs = type(model).__name__, len(convs_of(model))
    linears = sum(isinstance(module, nn.Linear) for module in model.modules())
    kinds = {path: type(module).__name__ for path, module in model.named_modules()}
    signature = inspect.signature(model.forward)

    boxes = next((path for path, kind in kinds.items() if _DETECTOR_PARTS.search(kind)), None)
    if boxes and "targets" in signature.parameters:
        raise BranchifyError(
            f"{name} is a detector (boxes at {boxes}), and lists of boxes cannot be averaged. "
            f"Name its CNN, as in part='backbone'. {SUPPORTED}"
        )
    attention = next((path for path, kind in kinds.items() if "Attention" in kind), None)
    if attention and linears > 4 * convs:
        raise BranchifyError(
            f"{name} is a vision transformer (attention at {attention}), and only "
            "convolutional networks can be branched. Choose a CNN such as resnet50 or convnext_tiny, "
            f"or name a CNN inside it as part. {SUPPORTED}"
        )
    quantized = (path for path, module in model.named_modules() if ".quantized" in type(module).__module__)
    if path := next(quantized, None):
        raise BranchifyError(
            f"{name} is quantized (at {path}). Transform the model that it was made from, and quantize the "
            f"ensemble with export's int8. {SUPPORTED}"
        )
    if not convs:
        raise BranchifyError(f"{name} has no nn.Conv2d, nn.Conv1d or nn.Conv3d layer. {SUPPORTED}")
    try:
        signature.bind("images")
    except TypeError as error:
        raise BranchifyError(
            f"{name}.forward must take the images alone ({error}). Wrap it in a module that does, or "
            f"transform a CNN inside it and put that in its place. {SUPPORTED}"
        ) from None
