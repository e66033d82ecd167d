"""Random crops, flips and mixes for a whole batch at once, each image with its own draw."""

from collections.abc import Callable
from functools import partial
from math import log
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

from branchify.core.preprocessing import Preprocessing
from branchify.core.task import Task
from branchify.data.masks import UNLABELLED
from branchify.errors import BranchifyError

_PADDING = 1 / 8  # of each side: the usual 4 pixels at 32
_LEAST_AREA = 0.08
_LEAST_AREA_WITH_TAGS = 0.6  # a small crop would lose the thing that a tag names
_LEAST_AREA_WITH_MASKS = 0.4  # masks are predicted for whole images, so the scale must stay near theirs
_LOG_ASPECT = log(4 / 3)


class AugmentSettings(Protocol):
    """The part of a training recipe that concerns the images."""

    @property
    def crop(self) -> str: ...
    @property
    def flip(self) -> bool: ...
    @property
    def mix(self) -> str: ...


class Augment:
    """A batch from `Images` in; the model's input and its target out. Masks move with their images."""

    def __init__(
        self, recipe: AugmentSettings, preprocessing: Preprocessing, classes: int, task: Task | None = None
    ) -> None:
        self.recipe, self.preprocessing, self.task = recipe, preprocessing, task or Task()
        check_mix(recipe.mix, self.task)
        mixers = {"cutmix": v2.CutMix(num_classes=classes), "mixup": v2.MixUp(alpha=0.2, num_classes=classes)}
        chosen = [mixer for name, mixer in mixers.items() if recipe.mix in (name, "both")]
        self.mix = v2.RandomChoice(chosen) if chosen else None

    def __call__(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if labels.ndim > 2:
            return self._with_masks(pixels, labels)
        least_area = _LEAST_AREA_WITH_TAGS if labels.ndim == 2 else _LEAST_AREA
        images = self.preprocessing.normalise(self._draw(pixels, least_area)(pixels))
        return self.mix(images, labels) if self.mix else (images, labels)

    def _with_masks(self, pixels: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        move = self._draw(pixels, _LEAST_AREA_WITH_MASKS)
        images = self.preprocessing.normalise(move(pixels))
        planes = move(masks.reshape(len(masks), 1, *masks.shape[-2:]), is_mask=True)
        if self.recipe.mix == "cutmix":
            # As one more channel, the mask is cut and pasted with the image.
            pasted, _ = v2.CutMix()(torch.cat([images, planes.float()], 1), torch.zeros(len(images), 1))
            images, planes = pasted[:, :-1], pasted[:, -1:]
        return images, (planes if masks.ndim == 4 else planes[:, 0]).to(masks.dtype)

    def _draw(self, pixels: Tensor, least_area: float) -> Callable[..., Tensor]:
        """One random crop and flip for each image, as a function that can be applied to its mask too."""
        size = self.preprocessing.input_size[1:]
        # Zooming would change the very sizes and counts that numbers often are.
        if self.recipe.crop == "padded" or self.task.kind == "regression":
            crop = partial(_shifted, size=size, corners=_draw_corners(pixels, size))
        else:
            crop = partial(_zoomed, grid=_draw_grid(pixels, size, least_area))
        flipped = torch.rand(len(pixels), 1, 1, 1, device=pixels.device) < 0.5 if self.recipe.flip else None

        def move(planes: Tensor, is_mask: bool = False) -> Tensor:
            cropped = crop(planes, is_mask=is_mask)
            return cropped if flipped is None else torch.where(flipped, cropped.flip(3), cropped)

        return move


def check_mix(mix: str, task: Task) -> None:
    if task.kind == "regression" and mix != "none":
        raise BranchifyError(
            f"A mix of two images has no true number, so {mix} cannot be used. Leave it out."
        )
    if task.ignore_index is not None and mix in ("mixup", "both"):
        raise BranchifyError("MixUp would give a pixel two classes, which masks cannot hold. Use cutmix.")


def _margins(size: tuple[int, ...]) -> list[int]:
    return [round(side * _PADDING) for side in size]


def _draw_corners(pixels: Tensor, size: tuple[int, ...]) -> list[Tensor]:
    sides = zip(pixels.shape[2:], _margins(size), size, strict=True)
    positions = [whole + 2 * margin - side + 1 for whole, margin, side in sides]
    return [torch.randint(count, (len(pixels),), device=pixels.device) for count in positions]


def _shifted(planes: Tensor, size: tuple[int, ...], corners: list[Tensor], is_mask: bool) -> Tensor:
    (down, across), (rows, columns) = _margins(size), corners
    padded = F.pad(planes, (across, across, down, down), value=UNLABELLED if is_mask else 0)
    windows = padded.unfold(2, size[0], 1).unfold(3, size[1], 1)
    return windows[torch.arange(len(planes), device=planes.device), :, rows, columns]


def _draw_grid(pixels: Tensor, size: tuple[int, ...], least_area: float) -> Tensor:
    batch, empty = len(pixels), partial(torch.empty, device=pixels.device)
    area = empty(batch, 1).uniform_(least_area, 1)
    aspect = empty(batch, 1).uniform_(-_LOG_ASPECT, _LOG_ASPECT).exp()
    sides = torch.cat([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
    centres = (1 - sides) * empty(batch, 2).uniform_(-1, 1)
    affine = torch.cat([sides.diag_embed(), centres[..., None]], 2)
    return F.affine_grid(affine, [batch, 1, *size], align_corners=False)


def _zoomed(planes: Tensor, grid: Tensor, is_mask: bool) -> Tensor:
    mode = "nearest" if is_mask else "bilinear"
    return F.grid_sample(planes.float(), grid, mode, padding_mode="border", align_corners=False)
