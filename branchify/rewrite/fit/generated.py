"""Inputs to fit on when the user has none."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from branchify._utils.checks import InputSize
from branchify._utils.introspect import first_weight, private_copy
from branchify.core.info import ModelInfo
from branchify.rewrite.fit.inputs import Sample
from branchify.rewrite.fit.norms import is_batch_norm

_MOST_INPUTS, _LEAST_INPUTS, _VALUES = 512, 32, 40_000_000  # 256 images of 224 px
_KINDS, _LAYERS = 16, 6  # pictures of one kind have patches of the same sizes
# The usual ways to scale values between 0 and 1, as a mean and a standard deviation.
_SCALES = ((0.45, 0.225), (0.5, 0.5), (0.0, 1.0), (0.0, 1 / 255))


def generated_sample(source: nn.Module, size: InputSize) -> Sample:
    count = min(max(_VALUES // prod(size), _LEAST_INPUTS), _MOST_INPUTS)
    together = count // _KINDS
    with torch.device("cpu"):
        pictures = torch.cat([_pictures((together, *size)) for _ in range(_KINDS)])
        pictures = pictures[torch.randperm(len(pictures))]
        mean, spread = _scale(source, pictures)
    return Sample.of(list(pictures.sub_(mean).div_(spread).to(first_weight(source).dtype)), is_generated=True)


def _pictures(shape: tuple[int, ...]) -> Tensor:
    """Textured patches of all sizes that hide each other, as the things in a photo do. Values are 0 to 1."""
    pictures = _textures(shape)
    for _ in range(_LAYERS):
        outlines = _noise(shape, bumps=2 + 8 * torch.rand(()).item() ** 2)
        pictures.lerp_(_textures(shape), (20 * (outlines - 0.6)).sigmoid())
    return pictures.clamp_(0, 1)


def _textures(shape: tuple[int, ...]) -> Tensor:
    count, channels, *lengths = shape
    each, each_channel = ((count, width, *[1] * len(lengths)) for width in (1, channels))
    colours = 0.15 + 0.7 * torch.rand(each) + 0.15 * torch.randn(each_channel)
    grain = _noise(shape, bumps=max(lengths) ** (0.3 + 0.65 * torch.rand(()).item()))
    if torch.rand(()) < 0.5:
        grain = (8 * torch.rand(each) * grain).sin()  # stripes
    return colours.addcmul(grain, 0.3 * torch.rand(each) * (1 + 0.4 * torch.randn(each_channel)))


def _noise(shape: tuple[int, ...], bumps: float) -> Tensor:
    """Smooth, of one channel, and with about that many bumps along each axis."""
    count, _, *lengths = shape
    cells = (bumps * 2 ** (0.5 * torch.randn(len(lengths)))).clamp_min(2).long().tolist()
    mode = ("linear", "bilinear", "trilinear")[len(lengths) - 1]
    return F.interpolate(torch.randn(count, 1, *cells), lengths, mode=mode)


def _scale(source: nn.Module, pictures: Tensor) -> tuple[Any, ...]:
    """The one that the model records, else the one that its first BatchNorm's statistics suggest."""
    info = ModelInfo.of(source)
    recorded = vars(info.preprocessing) if info.preprocessing else info.pretrained_cfg or {}
    if len(recorded.get("mean", ())) == len(recorded.get("std", ())) == pictures.shape[1]:
        return tuple(
            torch.tensor(recorded[key]).view(-1, *[1] * (pictures.ndim - 2)) for key in ("mean", "std")
        )
    probe, gaps = private_copy(source).eval(), list[float]()
    if (norm := next(filter(is_batch_norm, probe.modules()), None)) is None:
        return _SCALES[0]

    def compare(norm: Any, args: tuple[Tensor, ...]) -> None:
        variance, mean = torch.var_mean(args[0].transpose(0, 1).flatten(1).float(), 1)
        spread, expected = ((one.float() + norm.eps).sqrt() for one in (variance, norm.running_var))
        gaps.append(
            ((spread / expected).log().abs() + (mean - norm.running_mean).abs() / expected).mean().item()
        )

    norm.register_forward_pre_hook(compare)

    def gap(scale: tuple[float, float]) -> float:
        gaps.clear()
        probe(((pictures[:4] - scale[0]) / scale[1]).to(first_weight(probe)))
        return sum(gaps)

    return min(_SCALES, key=gap)
