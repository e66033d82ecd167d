"""Image files of every depth and colour mode."""

import numpy as np
import pillow_heif
import pytest
from PIL import Image, TiffImagePlugin

from branchify import BranchifyError
from branchify.data.datasets import Sample
from branchify.data.depth import find_pixel_range
from branchify.data.pixels.decoding import decode
from tests.data.support import write_48_bit_png

LEVELS = np.arange(256).reshape(16, 16)
COLOURS = np.stack([LEVELS, LEVELS.T, 255 - LEVELS], -1)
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
    sample = Sample("", "", write_48_bit_png(tmp_path / "a.png", COLOURS * 16))
    pixel_range = find_pixel_range([sample])
    assert np.array_equal(open_image(sample, 3, pixel_range), COLOURS)
    with Image.open(sample.image) as image:
        image.load()
        assert np.array_equal(decode(image, 3, pixel_range), COLOURS)


def test_twelve_bit_colour_that_pillow_cut_short_is_refused(tmp_path):
    with Image.open(write_48_bit_png(tmp_path / "a.png", COLOURS * 16)) as image:
        cropped = image.crop((0, 0, 8, 8))
        image.thumbnail((8, 8))
        for changed in (cropped, image):
            with pytest.raises(BranchifyError, match=r"to 8 bits.*path of its file"):
                decode(changed, 3, (0, 4080))


def test_a_tiff_in_which_zero_is_white_is_shown_as_such(tmp_path):
    sample = saved(tmp_path / "a.tif", (65535 - 257 * LEVELS).astype("<u2"), tiffinfo={262: 0})
    assert np.array_equal(open_image(sample, 1), LEVELS)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_a_file_of_several_pages_is_refused(suffix, tmp_path):
    first, *others = (Image.new("L", (4, 4), level) for level in (0, 100, 200))
    first.save(file := tmp_path / f"a.{suffix}", save_all=True, append_images=others)
    with pytest.raises(BranchifyError, match="has 3 pages"):
        decode(file, 1)


def test_a_photo_with_a_second_view_or_a_preview_is_one_image(tmp_path):
    first, preview = Image.new("L", (4, 4), 200), Image.new("L", (2, 2))
    first.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[preview])
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", new=True) as tiff:
        for is_preview, image in enumerate((first, preview)):
            image.save(tiff, "TIFF", tiffinfo={254: is_preview})
            tiff.newFrame()
    for name in ("a.jpg", "a.tif"):
        assert np.array_equal(decode(tmp_path / name, 1), first)


def test_no_training_image_lies_outside_the_range(tmp_path, monkeypatch):
    monkeypatch.setattr("branchify.data.depth._MOST_MEASURED", 1)
    samples = [saved(tmp_path / f"{low}.png", (LEVELS + low).astype("<u2")) for low in (0, 1000, 2000)]
    pixel_range = find_pixel_range(samples)
    dark, middle, light = (np.median(open_image(sample, 1, pixel_range)) for sample in samples)
    assert dark < 20 < middle < 235 < light


def test_images_saved_at_two_scales_are_refused(tmp_path):
    samples = [saved(tmp_path / f"{step}.png", (LEVELS * step).astype("<u2")) for step in (15, 16, 257)]
    with pytest.raises(BranchifyError, match=r"257\.png has values from 0 to 65535.*one scale"):
        find_pixel_range(samples)


def test_one_range_serves_all_images_whatever_a_hot_pixel_says(tmp_path):
    dark, light = (LEVELS + 1000).astype("<u2"), (LEVELS + 1256).astype("<u2")
    light[0, 0] = 65535
    samples = [saved(tmp_path / "dark.png", dark), saved(tmp_path / "light.png", light)]
    assert find_pixel_range(samples) == (1000, 1511 + 510)
    assert find_pixel_range([saved(tmp_path / "plain.png", LEVELS.astype("u1"))]) is None


@pytest.mark.parametrize(
    ("values", "pixel_range", "message"),
    [
        (16 * LEVELS, None, "only 0 to 4080 of its 16 bits"),
        (64 * LEVELS, None, "only 0 to 16320"),
        (0 * LEVELS + 3800, None, "only 3800 to 3800"),
        (16 * LEVELS, (0, 1000), "outside the range"),
        (LEVELS, (1000, 2000), "outside the range"),
    ],
)
def test_an_image_at_another_scale_than_the_models_is_refused(values, pixel_range, message, tmp_path):
    with pytest.raises(BranchifyError, match=rf"a\.png .*{message}"):
        open_image(saved(tmp_path / "a.png", values.astype("<u2")), 1, pixel_range)


def test_heic_photos_are_read(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (16, 16), (200, 40, 40))).save(tmp_path / "a.HEIC", quality=-1)
    pixels = np.asarray(open_image(Sample("", "", tmp_path / "a.HEIC"), 3))
    assert np.abs(pixels - np.array([200, 40, 40])).max() <= 2
