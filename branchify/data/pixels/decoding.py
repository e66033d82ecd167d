"""Open an image file as people see it: upright, opaque, and with 8 bits a channel."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from branchify.data.folders import HEIC_SUFFIXES
from branchify.data.pixels.deep_pixels import PixelRange, deep_pixels, to_8_bits
from branchify.errors import BranchifyError, missing_extra, summarise

_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


@cache
def can_read_heic() -> bool:
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return False
    register_heif_opener()
    return True


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Damaged files make decoders raise exceptions of every kind."""
    try:
        yield
    except BranchifyError:
        raise
    except Exception as error:
        raise BranchifyError(
            f"Cannot read the image {name} ({summarise(error)}). Replace or remove it."
        ) from error


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    # Asked for every file, since phones also give HEIC photos the suffix .jpg.
    if not can_read_heic() and path.suffix.lower() in HEIC_SUFFIXES:
        raise missing_extra(f"Reading {path}", "heic")
    with reading(path), Image.open(path) as file:
        yield file


def upright_size(path: Path) -> tuple[int, int]:
    with opened(path) as file:
        # Pillow turns a TIFF by itself.
        is_turned = file.format != "TIFF" and file.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (file.height, file.width) if is_turned else file.size


def decode(source: Path | Image.Image, channels: int, pixel_range: PixelRange | None = None) -> Image.Image:
    """In mode "L" or "RGB". An image of the caller's is left as it is."""
    if isinstance(source, Path):
        with opened(source) as file:
            return _plain(file, channels, pixel_range)
    with reading(getattr(source, "filename", "") or "in memory"):
        return _plain(source, channels, pixel_range)


def _plain(image: Image.Image, channels: int, pixel_range: PixelRange | None) -> Image.Image:
    # Over its whole range, Pillow reduces 16-bit colour by itself.
    values = deep_pixels(image, colour=pixel_range is not None)
    if values is not None:
        alpha = ImageOps.exif_transpose(image).getchannel("A") if image.mode == "RGBA" else None
        image = Image.fromarray(np.ascontiguousarray(to_8_bits(values, pixel_range)))
        if alpha is not None:
            image.putalpha(alpha)
    elif image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        # On grey, so that neither black nor white strokes vanish.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "grey"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")
