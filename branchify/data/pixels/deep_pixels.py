"""Pixels of more than 8 bits, which Pillow's own conversions would clip or cut short."""

import re
import sys
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, TiffImagePlugin

PixelRange = tuple[float, float]

_16_BIT_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_MOST_12_BIT = 4095


def deep_pixels(image: Image.Image, colour: bool = True) -> NDArray[Any] | None:
    """The upright values, (H, W) or (H, W, 3), in the type that the file holds. None for 8-bit images."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        return np.asarray(ImageOps.exif_transpose(image)).astype(_stored_type(image))
    return _16_bit_colour(image) if colour else None


def _stored_type(image: Image.Image) -> type[np.number[Any]]:
    if image.mode == "F":
        return np.float32
    # Pillow widens 16-bit PGMs and signed TIFFs to its 32-bit mode "I".
    if image.mode != "I" or image.format in ("PPM", "PNG"):
        return np.uint16
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        if image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE) == (16,):
            return np.int16
        if image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (1,)) == (1,):
            return np.uint32
    return np.int32


def _16_bit_colour(image: Image.Image) -> NDArray[np.uint16] | None:
    """Pillow keeps each value's high byte. Told the opposite byte order, it keeps the low one."""
    tiles, path = getattr(image, "tile", None), getattr(image, "filename", None)
    if not tiles or not path or not _16_BIT_COLOUR.fullmatch(str(_arguments(tiles[0])[0])):
        return None
    with Image.open(path) as high_bytes, Image.open(path) as low_bytes:
        low_bytes.tile = [_with_other_byte_order(tile) for tile in low_bytes.tile]
        high, low = (np.asarray(ImageOps.exif_transpose(half))[..., :3] for half in (high_bytes, low_bytes))
    values: NDArray[np.uint16] = high.astype(np.uint16) << 8 | low
    return values


def _arguments(tile: Any) -> tuple[Any, ...]:
    """A decoder's arguments. For PNG and TIFF, the first is the layout of a pixel."""
    return tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)


def _with_other_byte_order(tile: Any) -> Any:
    layout, *others = _arguments(tile)
    return tile._replace(args=(layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]], *others))


def to_8_bits(values: NDArray[Any], pixel_range: PixelRange | None) -> NDArray[np.uint8]:
    """The ends of `pixel_range` become black and white. By default they are those of the values' type."""
    low, high = pixel_range or _whole_range(values)
    if pixel_range is None and np.ptp(values.astype(np.int32)) in range(1, _MOST_12_BIT + 1):
        warnings.warn(
            "Some 16-bit images use under a sixteenth of their range, and this model scales the whole range "
            "to 256 levels, so they lose most of their contrast. Train on such images, or rescale them.",
            stacklevel=1,
        )
    scaled = (values.astype(np.float64) - low) * (255 / (high - low))
    if np.mean((scaled < -1) | (scaled > 256)) > 0.5:
        warnings.warn(
            f"Some images lie mostly outside the range of the training images, {low:g} to {high:g}, "
            "and become black or white. Save them at the scale of the training images.",
            stacklevel=1,
        )
    levels: NDArray[np.uint8] = np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
    return levels


def _whole_range(values: NDArray[Any]) -> PixelRange:
    if values.itemsize > 2:
        raise ValueError("32-bit pixels have no standard range; save it with 8 or 16 bits")
    limits = np.iinfo(values.dtype)
    return limits.min, limits.max
