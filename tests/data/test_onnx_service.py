"""The example service prepares an image as branchify does, or refuses it."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from branchify.core.preprocessing import Preprocessing
from branchify.data.streaming import ImageReader
from tests.data.support import write_48_bit_png

Service = runpy.run_path(Path(__file__).parents[2] / "examples" / "onnx_service.py")["Service"]
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (23, 37, 3), np.uint8))


def prepared(file, preprocessing):
    service = Service.__new__(Service)
    service.preprocessing = preprocessing.timm_arguments()
    return service.prepare(file)


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
@pytest.mark.parametrize("size", [(3, 14, 14), (3, 10, 21), (1, 21, 10)])
@pytest.mark.parametrize("mode", ["RGB", "L", "P", "CMYK", "1"])
def test_plain_images_give_the_same_input(mode, size, crop_mode, tmp_path):
    NOISE.convert(mode).save(file := tmp_path / "a.tif")
    preprocessing = Preprocessing(size, (0.4,) * size[0], (0.2,) * size[0], 0.875, "bicubic", crop_mode)
    expected = preprocessing.normalise(ImageReader(preprocessing).prepare(file, "")[0])
    np.testing.assert_allclose(prepared(file, preprocessing), expected, atol=1e-5)


@pytest.mark.parametrize(
    "write",
    [
        lambda file: NOISE.save(file, transparency=(0, 0, 0)),
        lambda file: NOISE.save(file, save_all=True, append_images=[NOISE.rotate(90)]),
        lambda file: NOISE.convert("L").convert("I;16").save(file),
        lambda file: write_48_bit_png(file, np.asarray(NOISE)),
        lambda file: Image.new("RGB", (40_000, 1)).save(file),
    ],
)
def test_other_images_are_refused(write, tmp_path):
    write(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"a\.png"):
        prepared(tmp_path / "a.png", Preprocessing((3, 8, 8), (0,) * 3, (1,) * 3))
