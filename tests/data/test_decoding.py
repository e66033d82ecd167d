"""Image files of every depth and colour mode."""

import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from branchify import BranchifyError
from branchify.data.datasets import Sample
from branchify.data.depth import find_pixel_range
from branchify.data.pixels.decoding import decode

LEVELS = np.arange(256).reshape(16, 16)
SIGNED = {"tiffinfo": {339: 2}}


def open_image(sample, channels, pixel_range=None):
    return decode(sample.image, channels, pixel_range)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16"])
def test_colour_modes_give_the_same_pixels(mode, tmp_path):
    grey = np.arange(0, 256, 16, dtype=np.uint8).reshape(4, 4)
    image = (
        Image.fromarray(grey.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(grey).convert(mode)
    )
    image.save(tmp_path / "image.tiff")
    assert np.array_equal(open_image(Sample("", "", tmp_path / "image.tiff"), 3), np.stack([grey] * 3, -1))


def test_strokes_on_a_transparent_ground_stay_visible(tmp_path):
    Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8)).save(tmp_path / "icon.png")
    assert np.asarray(open_image(Sample("", "", tmp_path / "icon.png"), 1)).tolist() == [[0, 128]]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_with_no_standard_range_are_refused(dtype, tmp_path):
    Image.fromarray(np.ones((2, 2), dtype)).save(tmp_path / "scan.tif")
    with pytest.raises(BranchifyError, match=r"scan\.tif.*no standard range"):
        open_image(Sample("", "", tmp_path / "scan.tif"), 1)


def test_a_photo_is_turned_as_its_camera_says(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "photo.jpg", exif=exif)
    assert open_image(Sample("", "", tmp_path / "photo.jpg"), 3).size == (4, 8)


def saved(path, values, **options):
    Image.fromarray(values).save(path, **options)
    return Sample(path.name, "a", path)


@pytest.mark.parametrize(
    ("name", "low", "step", "dtype", "options"),
    [
        ("a.png", 0, 16, "<u2", {}),
        ("a.tif", 30000, 2, ">u2", {}),
        ("a.pgm", 0, 4, "<u2", {}),
        ("a.tif", -1024, 16, "<u2", SIGNED),
        ("a.tif", -5, 1000, "<i4", {}),
        ("a.tif", 0, 1 / 256, "<f4", {}),
    ],
)
def test_deep_images_keep_every_level(name, low, step, dtype, options, tmp_path):
    sample = saved(tmp_path / name, (low + step * LEVELS).astype(dtype), **options)
    pixel_range = find_pixel_range([sample])
    assert pixel_range == (low, low + step * 255)
    assert np.array_equal(open_image(sample, 1, pixel_range), LEVELS)


@pytest.mark.parametrize(("name", "low", "options"), [("a.pgm", 0, {}), ("a.tif", -32768, SIGNED)])
def test_without_a_range_the_whole_one_is_used(name, low, options, tmp_path):
    sample = saved(tmp_path / name, (low + 257 * LEVELS).astype("<u2"), **options)
    assert np.array_equal(open_image(sample, 1), LEVELS)


def test_twelve_bit_colour_keeps_every_level(tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    colours = np.stack([LEVELS, LEVELS.T, 255 - LEVELS], -1)
    rows = b"".join(b"\0" + row.tobytes() for row in (colours * 16).astype(">u2"))
    header = chunk(b"IHDR", struct.pack(">2I5B", 16, 16, 16, 2, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )
    sample = Sample("", "", tmp_path / "a.png")
    assert np.array_equal(open_image(sample, 3, find_pixel_range([sample])), colours)


def test_one_range_serves_all_images_whatever_a_hot_pixel_says(tmp_path):
    dark, light = (LEVELS + 1000).astype("<u2"), (LEVELS + 1256).astype("<u2")
    light[0, 0] = 65535
    samples = [saved(tmp_path / "dark.png", dark), saved(tmp_path / "light.png", light)]
    assert find_pixel_range(samples) == (1000, 1511 + 510)
    assert find_pixel_range([saved(tmp_path / "plain.png", LEVELS.astype("u1"))]) is None


@pytest.mark.parametrize(("pixel_range", "message"), [(None, "contrast"), ((0, 1000), "outside the range")])
def test_an_image_at_another_scale_than_the_models_is_noticed(pixel_range, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        open_image(saved(tmp_path / "a.png", (16 * LEVELS).astype("<u2")), 1, pixel_range)


def test_heic_photos_are_read(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (16, 16), (200, 40, 40))).save(tmp_path / "a.HEIC", quality=-1)
    pixels = np.asarray(open_image(Sample("", "", tmp_path / "a.HEIC"), 3))
    assert np.abs(pixels - np.array([200, 40, 40])).max() <= 2
