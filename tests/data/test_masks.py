"""Folders of images with masks."""

import numpy as np
import pytest
import torch
from PIL import Image

from branchify import BranchifyError
from branchify.core.preprocessing import Preprocessing
from branchify.data.datasets import open_dataset
from branchify.data.images import Images
from branchify.data.options import LabelOptions

BANDS = np.array([[0, 1, 2, 2]] * 2)
PALETTE = [0, 0, 0, 200, 0, 0, 0, 200, 0] + [9] * 759


def write(path, values, palette=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.asarray(values, np.uint8))
    if palette:
        image.putpalette(palette)
    image.save(path)


def pairs(root, mask, images="images", masks="masks", ending="", palette=None):
    for name in "ab":
        write(root / images / f"{name}.bmp", BANDS * 50 + ord(name))
        write(root / masks / f"{name}{ending}.png", mask, palette)
    return root


def first_batch(dataset, size=(1, 2, 4), **options):
    samples = next(iter(dataset.splits.values()))
    images = Images(samples, dataset.classes, Preprocessing(size, (0,), (1,), **options), reused=True)
    pixels, masks = next(images.batches([torch.tensor([0])]))
    assert images.labels[:1].equal(masks)
    return pixels[0, 0], masks[0]


@pytest.mark.parametrize(
    ("row", "palette", "classes", "expected"),
    [
        ([0, 1, 2, 2], None, ("0", "1", "2"), [0, 1, 2, 2]),
        ([0, 1, 2, 255], PALETTE, ("0", "1", "2"), [0, 1, 2, 255]),
        ([0, 255, 255, 0], None, ("0", "255"), [0, 1, 1, 0]),
        ([0, 128, 255, 0], None, ("0", "128", "255"), [0, 1, 2, 0]),
        ([1, 3, 12, 255], None, ("1", "3", "12"), [0, 1, 2, 255]),
    ],
)
def test_values_become_classes(row, palette, classes, expected, tmp_path):
    dataset = open_dataset(pairs(tmp_path, [row] * 2, palette=palette))
    assert dataset.has_masks and dataset.task.ignore_index == 255
    assert (dataset.classes, first_batch(dataset)[1].tolist()) == (classes, [expected] * 2)


@pytest.mark.parametrize(("images", "masks"), [("{}/images", "{}/masks"), ("Images/{}", "annotations/{}")])
def test_splits_lie_above_or_below(images, masks, tmp_path):
    for split in ("train", "valid"):
        pairs(tmp_path, BANDS, images.format(split), masks.format(split), ending="_mask")
    write(tmp_path / images.format("test") / "c.png", BANDS)
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfsky\r\nsea\r\nsand\r\nship\r\n\r\n")
    with pytest.warns(UserWarning, match="test.* has no masks"):
        dataset = open_dataset(tmp_path)
    assert dataset.classes == ("sky", "sea", "sand", "ship")
    assert [sample.mask.path.name for sample in dataset.splits["val"]] == ["a_mask.png", "b_mask.png"]


def test_a_label_file_may_list_masks(tmp_path):
    (pairs(tmp_path, BANDS) / "list.csv").write_text("image,mask,patient\na.bmp,a.png,1\nb.bmp,b.png,2\n")
    dataset = open_dataset(tmp_path / "list.csv").for_training()
    assert first_batch(dataset)[1].tolist() == BANDS.tolist()


def test_a_model_with_one_output_gets_one_plane(tmp_path):
    dataset = open_dataset(pairs(tmp_path, [[0, 255, 255, 0]] * 2), LabelOptions("multilabel"))
    assert (dataset.classes, first_batch(dataset)[1].tolist()) == (("255",), [[[0, 1, 1, 0]] * 2])


@pytest.mark.parametrize(
    ("crop_mode", "expected"),
    [
        ("center", [[1, 1, 2, 2]] * 4),
        ("squash", [[0, 1, 2, 2]] * 4),
        ("border", [[255] * 4, [0, 1, 2, 2], [0, 1, 2, 2], [255] * 4]),
    ],
)
def test_a_mask_is_cropped_as_its_image_is(crop_mode, expected, tmp_path):
    dataset = open_dataset(pairs(tmp_path, BANDS))
    pixels, mask = first_batch(dataset, (1, 4, 4), crop_mode=crop_mode, interpolation="nearest")
    assert mask.tolist() == expected
    assert pixels.long().equal((mask * 50 + ord("a")).where(mask != 255, 0))


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_a_mask_has_the_size_of_the_upright_photo(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (2, 4)).save(pairs(tmp_path, BANDS) / f"images/c.{suffix}", exif=exif)
    write(tmp_path / "masks/c.png", BANDS)
    assert open_dataset(tmp_path).splits["all"][2].size() == (4, 2)


@pytest.mark.parametrize(
    ("file", "values", "palette", "message"),
    [
        ("masks/b.png", BANDS[:, :3], None, r"b\.png is 3 x 2 pixels, and its image .*b\.bmp is 4 x 2"),
        ("images/c.png", BANDS, None, r"c\.png has no mask"),
        ("masks/c.png", BANDS, None, r"c\.png has no image"),
        ("masks/b_mask.png", BANDS, None, "both masks of"),
        ("images/b.png", BANDS, None, "would share a mask"),
        ("masks/b.png", np.stack([BANDS, BANDS, BANDS * 9], -1), None, r"b\.png is in colour"),
        ("masks/b.png", [[0, 90, 251, 255]] * 2, None, r"b\.png has shades"),
        ("masks/b.png", [[0, 0, 255, 255]] * 2, None, r"a\.png marks its object with 1"),
        ("masks/b.png", BANDS, PALETTE[::-1], "one colour in"),
    ],
)
def test_a_fault_is_named(file, values, palette, message, tmp_path):
    write(pairs(tmp_path, BANDS.clip(0, 1), palette=PALETTE) / file, values, palette)
    with pytest.raises(BranchifyError, match=message):
        open_dataset(tmp_path)
