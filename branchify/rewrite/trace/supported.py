"""Refuse the models that plainly cannot be branched, and say which can."""

import inspect
import re

from torch import nn

from branchify._utils.introspect import convs_of
from branchify.errors import BranchifyError

SUPPORTED = (
    "Supported are CNNs for images, videos, volumes and signals that end in classes, tags, masks or numbers, "
    "with one head or several."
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
            f"{name} is a detector (boxes at {boxes}), and lists of boxes cannot be averaged. {SUPPORTED}"
        )
    attention = next((path for path, kind in kinds.items() if "Attention" in kind), None)
    if attention and linears > 4 * convs:
        raise BranchifyError(
            f"{name} is a vision transformer (attention at {attention}), and only "
            "convolutional networks can be branched. Choose a CNN such as resnet50 or convnext_tiny."
        )
    if not convs:
        raise BranchifyError(f"{name} has no nn.Conv2d, nn.Conv1d or nn.Conv3d layer. {SUPPORTED}")
    if getattr(model, "num_classes", None) == 0:
        raise bare_backbone("it has num_classes=0")
    try:
        signature.bind("images")
    except TypeError as error:
        raise BranchifyError(
            f"{name}.forward must take the images alone ({error}). Wrap it in a module that does."
        ) from None


def bare_backbone(evidence: str) -> BranchifyError:
    return BranchifyError(
        f"The model has no classifier: {evidence}. The features of different branches cannot be averaged. "
        f"{SUPPORTED} Build it with num_classes above 0 and without features_only, or wrap it in a module "
        "that adds a head."
    )
