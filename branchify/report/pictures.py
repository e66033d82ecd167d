"""Thumbnails of the worst images, as the model saw them, for embedding in the page."""

import base64
import colorsys
import io
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from branchify.core.answer import Answer
from branchify.data.masks import UNLABELLED
from branchify.metrics.members import probabilities_and_uncertainty

_SIDE = 160
_GOLDEN_TURN = 0.618  # of the colour wheel, which keeps any number of hues apart
Pictures = dict[str, str]  # data URLs, by title


def pictures_of(pixels: Tensor, labels: Tensor, answer: Answer) -> Iterator[Pictures]:
    """For each image of a batch. For a mask, the true one, the model's and its uncertainty come too."""
    for index, planes in enumerate(pixels):
        photo = Image.fromarray(planes.permute(1, 2, 0).squeeze(2).numpy())
        masks = _masks(labels[index], answer, index) if answer.has_pixels else {}
        yield {title: _embedded(picture) for title, picture in ({"Image": photo} | masks).items()}


def palette() -> list[int]:
    """Black for 0, white for what is unlabelled, and a hue for each class between."""
    hues = (colorsys.hsv_to_rgb(index * _GOLDEN_TURN % 1, 0.75, 1) for index in range(254))
    return [0, 0, 0, *(round(255 * part) for colour in hues for part in colour), 255, 255, 255]


def mask_colours(classes: Sequence[str]) -> dict[str, str]:
    """CSS colours. A model with one output draws its class on a black background."""
    colours, first = palette(), int(len(classes) == 1)
    indices = dict(zip(classes, range(first, UNLABELLED), strict=False))
    return {name: "#" + bytes(colours[3 * index : 3 * index + 3]).hex() for name, index in indices.items()}


def _masks(label: Tensor, answer: Answer, index: int) -> dict[str, Image.Image]:
    probs, uncertainty = probabilities_and_uncertainty(answer, index)
    return {
        "Label": _indexed(label.reshape(label.shape[-2:])),
        "Prediction": _indexed(probs.argmax(0)),
        "Uncertainty": Image.fromarray((255 * uncertainty.clamp(0, 1)).round().byte().cpu().numpy()),
    }


def _indexed(mask: Tensor) -> Image.Image:
    picture = Image.fromarray(np.ascontiguousarray(mask.to("cpu", torch.uint8).numpy()))
    picture.putpalette(palette())
    return picture


def _embedded(picture: Image.Image) -> str:
    is_large_photo = picture.mode != "P" and max(picture.size) > _SIDE / 2
    picture.thumbnail((_SIDE, _SIDE))
    kind, content = "jpeg" if is_large_photo else "png", io.BytesIO()
    picture.save(content, kind)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
