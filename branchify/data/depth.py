"""One range of values for all of a data set's deep images, so that brightness still tells them apart."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from branchify.data.pixels.decoding import opened
from branchify.data.pixels.deep_pixels import PixelRange, deep_pixels
from branchify.data.samples import Sample

_MAY_BE_DEEP = (".png", ".tif", ".tiff", ".pgm")
_MOST_OPENED = 2048
_MOST_MEASURED = 256
_STRAY_SHARE = 0.001  # of an image's pixels, at each end
_FEW_LEVELS = 16


def find_pixel_range(samples: Sequence[Sample]) -> PixelRange | None:
    """The values to show as black and white. None if the images have 8 bits."""
    measured = list(islice(_extremes(samples), _MOST_MEASURED))
    if not measured:
        return None
    least, usual_low, usual_high, most = np.array(measured).T
    low, high = least.min(), most.max()
    # A few dead or saturated pixels may at most double the range at each end.
    if usual_span := usual_high.max() - usual_low.min():
        low, high = max(low, usual_low.min() - usual_span), min(high, usual_high.max() + usual_span)
    if high == low:
        return float(low), float(low + 1)
    levels = np.median(most - least) / (high - low) * 255
    if 0 < levels < _FEW_LEVELS:
        warnings.warn(
            f"The images' values range from {low:g} to {high:g}, and a typical one spans {levels:.0f} of the "
            "256 levels that this range becomes. If they were saved at different scales, bring them to one.",
            stacklevel=2,
        )
    return float(low), float(high)


def _extremes(samples: Sequence[Sample]) -> Iterator[tuple[float, float, float, float]]:
    """Each deep image's least value, its ends without stray pixels, and its greatest value."""
    files = [s.image for s in samples if isinstance(s.image, Path) and s.image.suffix.lower() in _MAY_BE_DEEP]
    # Samples come class by class, and the survey must meet them all.
    for index in np.random.default_rng(0).permutation(len(files))[:_MOST_OPENED]:
        with opened(files[index]) as file:
            values = deep_pixels(file)
        if values is not None and len(values := values[np.isfinite(values)]):
            stray = min(int(np.ceil(_STRAY_SHARE * len(values))), (len(values) - 1) // 2)
            ranks = [0, stray, len(values) - 1 - stray, len(values) - 1]
            least, usual_low, usual_high, most = np.partition(values, ranks)[ranks].tolist()
            yield least, usual_low, usual_high, most
