"""Bring an image to a model's input size."""

from collections.abc import Callable

from PIL import Image
from timm.data import create_transform
from torch import Tensor

from branchify.core.preprocessing import Preprocessing


def make_resize(preprocessing: Preprocessing) -> Callable[[Image.Image], Tensor]:
    """timm's own scaling and cropping, up to (C, H, W) bytes."""
    resize: Callable[[Image.Image], Tensor]
    resize = create_transform(**preprocessing.timm_arguments(), use_prefetcher=True)
    return resize


def margins_cut(preprocessing: Preprocessing, size: tuple[int, int]) -> tuple[int, ...]:
    """What the crop takes from the left, right, top and bottom of an image of this width and height.

    They are in pixels of the scaled image, and negative where a border is added instead.
    """
    scale, *_ = create_transform(**preprocessing.timm_arguments(), use_prefetcher=True).transforms
    margins: list[int] = []
    for scaled, kept in zip(scale(Image.new("1", size)).size, preprocessing.input_size[:0:-1], strict=True):
        first = round((scaled - kept) / 2) if scaled >= kept else -((kept - scaled) // 2)
        margins += first, scaled - kept - first
    return tuple(margins)
