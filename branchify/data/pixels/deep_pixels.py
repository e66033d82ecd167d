"""Pixels of more than 8 bits, which Pillow's own conversions would clip or cut short."""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, TiffImagePlugin

PixelRange = tuple[float, float]

_16_BIT_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LEVELS_OF_12_BITS, _LEVELS_OF_14_BITS = 2**12, 2**14
_MARGIN = 0.1  # of the trained range; values this far beyond it are still nearly black or white
_WHITE_IS_ZERO = 0
_GIVE_THE_FILE = "Give the path of its file."


class ScaleError(Exception):
    """The values do not suit the model's range. The message follows the image's name."""


def deep_pixels(image: Image.Image) -> NDArray[Any] | None:
    """The upright values, (H, W) or (H, W, 3), in the type that the file holds. None for 8-bit images."""
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        return _16_bit_colour(image)
    values = np.asarray(ImageOps.exif_transpose(image)).astype(_stored_type(image))
    # Pillow inverts such TIFFs only up to 8 bits.
    if getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        return -values if image.mode == "F" else ~values
    return values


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
    path = getattr(image, "filename", None)
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA") or not path:
        return None
    is_loaded = not getattr(image, "tile", None)
    if not (Path(path).is_file() if is_loaded else _has_16_bit_colour(image)):
        return None
    with Image.open(path) as high_bytes, Image.open(path) as low_bytes:
        for half in (high_bytes, low_bytes):
            half.seek(image.tell())
        if not _has_16_bit_colour(high_bytes):
            return None
        low_bytes.tile = [_with_other_byte_order(tile) for tile in low_bytes.tile]
        high, low = (np.asarray(ImageOps.exif_transpose(half))[..., :3] for half in (high_bytes, low_bytes))
    if is_loaded and not np.array_equal(np.asarray(ImageOps.exif_transpose(image))[..., :3], high):
        raise ScaleError(f"was changed after Pillow cut its 16-bit colours to 8 bits. {_GIVE_THE_FILE}")
    values: NDArray[np.uint16] = high.astype(np.uint16) << 8 | low
    return values


def _has_16_bit_colour(file: Any) -> bool:
    return bool(_16_BIT_COLOUR.fullmatch(str(_arguments(file.tile[0])[0])))


def refuse_high_bytes_alone(image: Image.Image, pixel_range: PixelRange | None) -> None:
    """A copy of a 12-bit colour image has no file to read again. It shows only by being nearly black."""
    if pixel_range is None or pixel_range[1] >= _LEVELS_OF_14_BITS or image.mode not in ("RGB", "RGBA"):
        return
    if not getattr(image, "filename", None) and 0 < np.asarray(image)[..., :3].max() <= pixel_range[1] / 256:
        raise ScaleError(f"seems to be one of 16-bit colours that Pillow cut to 8 bits. {_GIVE_THE_FILE}")


def _arguments(tile: Any) -> tuple[Any, ...]:
    """A decoder's arguments. For PNG and TIFF, the first is the layout of a pixel."""
    return tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)


def _with_other_byte_order(tile: Any) -> Any:
    layout, *others = _arguments(tile)
    return tile._replace(args=(layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]], *others))


def to_8_bits(values: NDArray[Any], pixel_range: PixelRange | None) -> NDArray[np.uint8]:
    """The ends of `pixel_range` become black and white. By default they are those of the values' type."""
    low, high = pixel_range or _whole_range(values)
    scaled = (values.astype(np.float64) - low) * (255 / (high - low))
    if np.mean(np.abs(scaled - 127.5) > 255 * (0.5 + _MARGIN)) > 0.5:
        raise ScaleError(
            f"lies mostly outside the range of the training images, {low:g} to {high:g}, and would be black "
            "or white. Save it at their scale."
        )
    levels: NDArray[np.uint8] = np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
    return levels


def _whole_range(values: NDArray[Any]) -> PixelRange:
    """For a model that learned from 8 bits. Nothing says which value of a 12-bit scan is white."""
    advice = "Scale it to 8 bits, or train on such images."
    if values.itemsize > 2:
        raise ScaleError(f"has 32-bit pixels, which have no standard range. {advice}")
    least, most = int(values.min()), int(values.max())
    is_narrow = max(most, -least) < _LEVELS_OF_14_BITS or 0 < most - least < _LEVELS_OF_12_BITS
    was_widened = not (values % 257).any()
    if is_narrow and not was_widened:
        raise ScaleError(
            f"uses only {least} to {most} of its 16 bits, and the model knows no range for it. {advice}"
        )
    limits = np.iinfo(values.dtype)
    return limits.min, limits.max
