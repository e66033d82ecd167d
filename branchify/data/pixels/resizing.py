"""Bring an image to a model's input size."""

from collections.abc import Callable

from PIL import Image
from timm.data import create_transform
from torch import Tensor

from branchify.nn.preprocessing import Preprocessing


def make_resize(preprocessing: Preprocessing) -> Callable[[Image.Image], Tensor]:
    """timm's own scaling and cropping, up to (C, H, W) bytes."""
    resize: Callable[[Image.Image], Tensor]
    resize = create_transform(**preprocessing.timm_arguments(), use_prefetcher=True)
    return resize
