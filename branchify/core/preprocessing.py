"""How an image becomes a model's input."""

from dataclasses import asdict, dataclass, replace
from math import floor
from typing import Any

import torch
from torch import Tensor

from branchify._utils.checks import InputSize

SMALL_SIDE = 128


def usual_crop(size: InputSize, crop_mode: str | None = None) -> float:
    """timm's. Small images are not cropped, and a squash or a border means the whole image."""
    return 0.875 if max(size[1:], default=0) > SMALL_SIDE and crop_mode in (None, "center") else 1.0


@dataclass(frozen=True)
class Preprocessing:
    """All fields but `pixel_range` are arguments of `timm.data.create_transform`."""

    input_size: InputSize
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float = 1.0
    interpolation: str = "bilinear"
    crop_mode: str = "center"
    # The values that become black and white in files of more than 8 bits. None is the whole range.
    pixel_range: tuple[float, float] | None = None

    def timm_arguments(self) -> dict[str, Any]:
        arguments = asdict(self)
        del arguments["pixel_range"]
        if self.crop_mode == "center":
            del arguments["crop_mode"]
        return arguments

    def uncropped(self) -> "Preprocessing":
        """The same scale, with the margin left on for random crops."""
        channels, height, width = self.input_size
        size = (channels, floor(height / self.crop_pct), floor(width / self.crop_pct))
        return replace(self, input_size=size, crop_pct=1.0)

    def normalise(self, pixels: Tensor) -> Tensor:
        """From values between 0 and 255."""
        # A blocking copy would make each training step wait for CUDA. On MPS only a blocking one is safe.
        mean, std = (
            torch.tensor(values).view(-1, 1, 1).to(pixels.device, non_blocking=pixels.is_cuda) * 255
            for values in (self.mean, self.std)
        )
        return (pixels - mean) / std

    def pixels_of(self, inputs: Tensor) -> Tensor:
        """Undoes `normalise`, on the CPU."""
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return (255 * (inputs.cpu() * std + mean)).round().byte()
