"""One range of values for all of a data set's deep images, so that brightness still tells them apart."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from branchify.data.pixels.decoding import opened
from branchify.data.pixels.deep_pixels import PixelRange, deep_pixels
from branchify.data.samples import Sample
from branchify.data.threads import map_ahead, usual_threads
from branchify.errors import BranchifyError

_JPEG = (".jpg", ".jpeg")  # never deep, so a million photos need not be opened
_MOST_MEASURED = 256
_STRAY_SHARE = 0.001  # of an image's pixels, at each end
_FEW_LEVELS = 16


class _Levels(NamedTuple):
    least: float
    usual_low: float  # without stray pixels
    median: float
    usual_high: float
    most: float


def find_pixel_range(samples: Sequence[Sample]) -> PixelRange | None:
    """The values to show as black and white. None if the images have 8 bits."""
    files = [s.image for s in samples if isinstance(s.image, Path) and s.image.suffix.lower() not in _JPEG]
    # Samples come class by class, and the first few must meet them all.
    files = [files[index] for index in np.random.default_rng(0).permutation(len(files))]
    measured = zip(files, map_ahead(_levels, files, usual_threads()), strict=True)
    deep = {file: levels for file, levels in measured if levels}
    if not deep:
        return None
    # A few hundred settle the range, or a large set's would be that of its oddest image.
    least, usual_low, _, usual_high, most = np.array(list(deep.values())[:_MOST_MEASURED]).T
    low, high = least.min(), most.max()
    # A few dead or saturated pixels may at most double the range at each end.
    if usual_span := usual_high.max() - usual_low.min():
        low, high = max(low, usual_low.min() - usual_span), min(high, usual_high.max() + usual_span)
    medians = [levels.median for levels in deep.values()]
    low, high = float(min(low, *medians)), float(max(high, *medians))
    _require_one_scale(deep, high - low)
    return low, high if high > low else low + 1


def _require_one_scale(deep: dict[Path, _Levels], span: float) -> None:
    """Beside a few images of 16 bits, those of 12 would be left with 16 levels."""
    by_span = sorted(deep, key=lambda file: deep[file].most - deep[file].least)
    typical, widest = deep[by_span[(len(deep) - 1) // 2]], deep[by_span[-1]]
    is_crushed = 0 < typical.most - typical.least < span * _FEW_LEVELS / 255
    if is_crushed and widest.usual_high - widest.usual_low > span / 2:
        raise BranchifyError(
            f"{by_span[-1]} has values from {widest.least:g} to {widest.most:g}, and a typical image from "
            f"{typical.least:g} to {typical.most:g}, which would keep under {_FEW_LEVELS} of 256 levels. "
            "Save them all at one scale, or with 8 bits."
        )


def _levels(path: Path) -> _Levels | None:
    with opened(path) as file:
        values = deep_pixels(file)
    if values is None or not len(values := values[np.isfinite(values)]):
        return None
    last = len(values) - 1
    stray = min(int(np.ceil(_STRAY_SHARE * len(values))), last // 2)
    ranks = [0, stray, last // 2, last - stray, last]
    return _Levels(*np.partition(values, ranks)[ranks].tolist())
