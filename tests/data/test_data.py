"""Folders as people keep them, and the images in them."""

import shutil
import struct

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from branchify import BranchifyError
from branchify.data.augment import Augment
from branchify.data.datasets import Sample, open_dataset
from branchify.data.images import open_image
from branchify.nn.preprocessing import Preprocessing
from branchify.training.recipe import make_recipe
from tests.training.support import COLOURS, make_folder, train


def contents(dataset):
    return {
        split: [(s.class_name, s.image.stem) for s in samples] for split, samples in dataset.splits.items()
    }


@pytest.mark.parametrize("held_out", ["val", "Valid", "VALIDATION", "val_set", "eval"])
def test_an_untidy_folder_reads_as_the_clean_one(data, tmp_path, held_out):
    shutil.copytree(data / "train", tmp_path / "Train")
    shutil.copytree(data / "val", tmp_path / held_out)
    (tmp_path / held_out / "red").rename(tmp_path / held_out / "rED")
    (tmp_path / "Train/red/3.png").rename(tmp_path / "Train/red/3.PNG")
    hidden = ["Train/.ipynb_checkpoints/0.png", "Train/red/._0.png", "__MACOSX/a/0.png"]
    for junk in (*hidden, "Train/red/Thumbs.db", "Train/notes/a.txt", "test/unknown/0.png", "labels.csv"):
        (tmp_path / junk).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / junk).write_text("junk")
    (tmp_path / "Train/red/loop").symlink_to(tmp_path / "Train/red")
    with pytest.warns(UserWarning, match="test is left out"):
        untidy = open_dataset(tmp_path)
    assert untidy.classes == tuple(COLOURS)
    assert contents(untidy) == contents(open_dataset(data))


def test_a_class_missing_from_one_split_keeps_its_index(data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    shutil.rmtree(tmp_path / "data/val/green")
    evaluation = train(tmp_path / "data", tmp_path / "run", epochs=1).evaluation
    assert evaluation.classes == ("blue", "green", "red")
    assert evaluation.labels.unique().tolist() == [0, 2]


def test_with_no_split_a_tenth_of_each_class_is_held_out(tmp_path):
    splits = open_dataset(make_folder(tmp_path, images=20)).for_training().splits
    assert sorted(sample.class_name for sample in splits["val"]) == sorted([*COLOURS] * 2)
    assert (
        len({sample.name for samples in splits.values() for sample in samples})
        == 60
        == len(splits["train"]) + 6
    )


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/a", "train/b", "val/a", "valid/a"], "both the val split"),
        (["Cat", "cat"], "'Cat' and 'cat'"),
        (["wrapper/a", "wrapper/b"], "one class, 'wrapper'"),
        (["val/a", "val/b"], "no train folder"),
        (["."], "no class folders"),
    ],
)
def test_an_ambiguous_folder_is_explained(folders, message, tmp_path):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "0.png").touch()
    with pytest.raises(BranchifyError, match=message):
        open_dataset(tmp_path).for_training()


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


@pytest.mark.parametrize("crop", ["cifar", "imagenet"])
def test_mixed_sizes_train(crop, data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    Image.new("L", (50, 9)).save(tmp_path / "data/train/red/wide.jpg")
    result = train(tmp_path / "data", tmp_path / "run", recipe=crop, epochs=1)
    assert result.model.preprocessing["input_size"] == (3, 16, 16)


def test_an_unreadable_image_is_named_and_no_run_is_left(data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    cut = tmp_path / "data/val/red/2.png"
    cut.write_bytes(cut.read_bytes()[:200])
    with pytest.raises(BranchifyError, match=r"Cannot read the image .*val/red/2\.png"):
        train(tmp_path / "data", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_fashion_mnist_comes_from_torchvisions_files(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    monkeypatch.setattr(torchvision.datasets.FashionMNIST, "mirrors", [])
    with pytest.raises(BranchifyError, match=r"Cannot get fashion-mnist.*datasets"):
        open_dataset("fashion-mnist")
    raw = tmp_path / "datasets/FashionMNIST/raw"
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 20, 28, 28) + bytes(range(20)) * 784
        )
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 20) + bytes(range(10)) * 2)
    result = train("fashion-mnist", tmp_path / "run", epochs=1)
    assert result.model.class_names[9] == "Ankle boot"
    assert result.evaluation.labels.tolist() == [*range(10)] * 2


UNCHANGED = Preprocessing((1, 8, 8), (0,), (1 / 255,))


def test_padded_crops_are_the_shifts_and_mirrors_of_the_image():
    image = torch.arange(1, 65, dtype=torch.uint8).view(1, 1, 8, 8)
    crops, _ = Augment(make_recipe("cifar"), UNCHANGED, 2)(image.repeat(300, 1, 1, 1), torch.zeros(300))
    padded = torch.nn.functional.pad(image[0, 0], (1, 1, 1, 1))
    shifts = [padded[i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    expected = {tuple(view.flatten().tolist()) for shift in shifts for view in (shift, shift.flip(1))}
    assert {tuple(crop.round().flatten().tolist()) for crop in crops} == expected


def test_resized_crops_stay_inside_the_image_and_vary():
    ramp = torch.arange(0, 256, 4, dtype=torch.uint8).expand(200, 1, 64, 64)
    crops, _ = Augment(make_recipe("imagenet", flip=False), UNCHANGED, 2)(ramp, torch.zeros(200))
    steps = crops.diff(dim=3)
    assert (steps - steps[..., :1]).abs().max() < 0.01
    widths = steps[:, 0, 0, 0] * 8 / 256
    assert 0.24 < widths.min() < 0.4 and 0.9 < widths.max() <= 1.001


@pytest.mark.parametrize("mix", ["cutmix", "mixup"])
def test_mixed_labels_follow_the_mixed_pixels(mix):
    labels = torch.tensor([0, 1] * 4)
    pixels = labels.to(torch.uint8).view(-1, 1, 1, 1).repeat(1, 1, 8, 8)
    images, target = Augment(make_recipe("imagenet", mix=mix), UNCHANGED, 2)(pixels, labels)
    torch.testing.assert_close(images.mean((1, 2, 3)), target[:, 1])
