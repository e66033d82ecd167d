"""Open an image file as people see it: upright, opaque, and with 8 bits a channel."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from branchify.data.folders import FOREIGN_SUFFIXES, HEIC_SUFFIXES
from branchify.data.pixels.deep_pixels import (
    PixelRange,
    ScaleError,
    deep_pixels,
    refuse_high_bytes_alone,
    to_8_bits,
)
from branchify.errors import BranchifyError, missing_extra, summarise

_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_HAVE_PARTS = ("MPO", "PSD", "HEIF")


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
    except ScaleError as error:
        raise BranchifyError(f"The image {name} {error}") from None
    except Exception as error:
        raise BranchifyError(
            f"Cannot read the image {name} ({summarise(error)}). Replace or remove it."
        ) from error


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    # Asked for every file, since phones also give HEIC photos the suffix .jpg.
    if not can_read_heic() and path.suffix.lower() in HEIC_SUFFIXES:
        raise missing_extra(f"Reading {path}", "heic")
    if path.suffix.lower() in FOREIGN_SUFFIXES:
        raise BranchifyError(f"{path} is in a format that cannot be read. Convert it to PNG, or remove it.")
    with reading(path), Image.open(path) as file:
        if (pages := _pages(file)) > 1:
            raise BranchifyError(
                f"{path} has {pages} pages or frames, and a file must be one image. Save each as its own."
            )
        yield file


def _pages(file: Image.Image) -> int:
    """Without the layers, depth maps and previews that go with one picture."""
    frames: int = 1 if file.format in _HAVE_PARTS else getattr(file, "n_frames", 1)
    if frames == 1 or not isinstance(file, TiffImagePlugin.TiffImageFile):
        return frames
    previews = 0
    for frame in range(1, frames):
        file.seek(frame)
        previews += file.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1
    file.seek(0)
    return frames - previews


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
        refuse_high_bytes_alone(source, pixel_range)
        return _plain(source, channels, pixel_range)


def _plain(image: Image.Image, channels: int, pixel_range: PixelRange | None) -> Image.Image:
    values = deep_pixels(image)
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
