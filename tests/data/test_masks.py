"""Folders of images with masks."""

import numpy as np
import pytest
import torch
from PIL import Image

from branchify import BranchifyError
from branchify.core.info import ModelInfo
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


@pytest.mark.parametrize("names", [("{}", "{}annot"), ("img/{}", "ann/{}"), ("{}/rgb", "{}/gt")])
def test_named_folders_bring_their_other_splits(names, tmp_path):
    for split in ("train", "val", "Test"):
        pairs(tmp_path, [[0, 1, 11, 2]] * 2, *(name.format(split) for name in names))
    images, masks = (name.format("train") for name in names)
    dataset = open_dataset(tmp_path, LabelOptions(images=images, masks=masks, ignore_index=11))
    assert (list(dataset.splits), dataset.classes) == (["train", "val", "test"], ("0", "1", "2"))
    assert dataset.splits["val"][0].mask.path == tmp_path / names[1].format("val") / "a.png"
    assert (first_batch(dataset)[1].tolist(), dataset.ignored_value) == ([[0, 1, 255, 2]] * 2, 11)


@pytest.mark.parametrize(
    ("text", "row", "ignored", "expected"),
    [
        ("sky\nsea\nvoid", [0, 1, 2, 2], 2, [0, 1, 255, 255]),
        ("void\nsky\nsea", [0, 1, 2, 2], 0, [255, 0, 1, 1]),
        ("sky\nsea", [0, 1, 2, 2], 0, [255, 0, 1, 1]),
        ("7: sea\n1: sky\n", [1, 1, 7, 255], None, [0, 0, 1, 255]),
    ],
)
def test_names_fall_on_their_values(text, row, ignored, expected, tmp_path):
    (pairs(tmp_path, [row] * 2) / "classes.txt").write_text(text)
    dataset = open_dataset(tmp_path, LabelOptions(ignore_index=ignored))
    assert (dataset.classes, first_batch(dataset)[1][0].tolist()) == (("sky", "sea"), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": "photos"}, "photos is no folder of pictures.*images, masks"),
        ({"images": "masks"}, "both name"),
        ({"ignore_index": -100}, "from 0 to 255"),
    ],
)
def test_a_wrong_option_is_named(options, message, tmp_path):
    with pytest.raises(BranchifyError, match=message):
        open_dataset(pairs(tmp_path, BANDS), LabelOptions(**options))


def test_mask_options_are_refused_for_class_folders(data):
    with pytest.raises(BranchifyError, match="No masks were found"):
        open_dataset(data, LabelOptions(ignore_index=0))


TRAINED = ModelInfo(class_names=("ground", "leaf", "stem"), mask_values=(1, 2, 3))


@pytest.mark.parametrize("names", [None, "ground\nleaf\nstem\n"])
def test_values_keep_the_classes_that_a_model_learned(names, tmp_path):
    pairs(tmp_path, [[1, 1, 2, 255]] * 2)
    if names:
        (tmp_path / "classes.txt").write_text(names)
    dataset = open_dataset(tmp_path, model=TRAINED)
    assert (dataset.classes, first_batch(dataset)[1][0].tolist()) == (TRAINED.class_names, [0, 0, 1, 255])


@pytest.mark.parametrize(
    ("row", "names", "message"),
    [
        ([0, 1, 2, 2], "ground\nleaf\nstem", r"the value 0, and the model learned from masks of \[1, 2, 3\]"),
        ([1, 255, 1, 1], "ground\nleaf\nstem", "the value 255"),
        ([1, 2, 3, 3], "leaf\nground\nstem", "calls the value 1 'leaf'"),
    ],
)
def test_masks_numbered_otherwise_than_the_models_are_refused(row, names, message, tmp_path):
    (pairs(tmp_path, [row] * 2) / "classes.txt").write_text(names)
    with pytest.raises(BranchifyError, match=message):
        open_dataset(tmp_path, model=TRAINED)


@pytest.mark.parametrize("shades", [(0, 255), (0, 100), (0, 128, 255)])
@pytest.mark.parametrize("sampling", ["NEAREST", "BOX", "BILINEAR"])
def test_masks_that_were_averaged_are_refused(shades, sampling, tmp_path):
    distance = np.hypot(*np.mgrid[-32:32, -32:32])
    rings = Image.fromarray(np.uint8(shades)[(distance < 25) * 1 + (distance < 12) * (len(shades) - 2)])
    write(tmp_path / "masks/a.png", rings.resize((32, 32), Image.Resampling[sampling]))
    write(tmp_path / "images/a.png", np.zeros((32, 32)))
    if sampling == "NEAREST":
        assert open_dataset(tmp_path).mask_values == shades
    else:
        with pytest.raises(BranchifyError, match=r"smoothed.*nearest"):
            open_dataset(tmp_path)


def test_a_value_that_only_val_has_is_refused(tmp_path):
    pairs(tmp_path / "train", BANDS.clip(0, 1))
    pairs(tmp_path / "val", BANDS)
    with pytest.raises(BranchifyError, match=r"No training image has the class '2' of val/images/a"):
        open_dataset(tmp_path).for_training()
