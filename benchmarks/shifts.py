"""Images unlike those of training. Each shift takes and gives pixels between 0 and 1."""

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

CIFAR_SIDE = 32
BLUR, NOISE = 1.0, 0.08  # standard deviations: in pixels of the 32 px image, and as a share of the range


def blurred(pixels: Tensor) -> Tensor:
    sigma = BLUR * pixels.shape[-1] / CIFAR_SIDE
    return gaussian_blur(pixels, [2 * round(3 * sigma) + 1] * 2, [sigma] * 2)


def noisy(pixels: Tensor) -> Tensor:
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
    return (pixels + NOISE * noise).clamp(0, 1)


SHIFTS = {"clean": lambda pixels: pixels, "blurred": blurred, "noisy": noisy}
