"""What is learned from, and what is scored, never overlap."""

import hashlib
import shutil

import pytest
from PIL import Image

from branchify import BranchifyError
from branchify.data.datasets import open_dataset
from tests.training.support import make_folder


def pixels(samples):
    return {Image.open(sample.image).tobytes() for sample in samples}


def names(dataset, split):
    return sorted(sample.name for sample in dataset.splits[split])


@pytest.fixture
def twice(tmp_path):
    """Each image is there as a PNG and as a BMP."""
    for file in list(make_folder(tmp_path, images=20).glob("*/*.png")):
        Image.open(file).save(file.with_name(f"copy of {file.stem}.bmp"))
    return tmp_path


def test_copies_are_held_out_together(twice):
    splits = open_dataset(twice).for_training().splits
    assert (len(splits["train"]), len(splits["val"])) == (108, 12)
    assert pixels(splits["train"]).isdisjoint(pixels(splits["val"]))


def test_a_fingerprint_gives_its_division_back(twice):
    first = open_dataset(twice).for_training()
    again = open_dataset(twice).for_training(first.fingerprint)
    assert (again.splits, again.fingerprint) == (first.splits, first.fingerprint)


def test_a_run_that_divided_by_names_alone_keeps_its_training_images(twice):
    dataset, expected = open_dataset(twice), []
    for name in dataset.classes:
        own = [f"{name}/{file.name}" for file in (twice / name).iterdir()]
        expected += sorted(own, key=lambda each: hashlib.sha256(each.encode()).digest())[4:]
    resumed = dataset.for_training(dataset.fingerprint)
    assert names(resumed, "train") == sorted(expected) and resumed.fingerprint == dataset.fingerprint
    assert pixels(resumed.splits["train"]).isdisjoint(pixels(resumed.splits["val"]))


@pytest.mark.parametrize("suffix", ["heic", "tga"])
def test_a_run_that_knew_fewer_suffixes_keeps_its_division(suffix, tmp_path):
    before = open_dataset(make_folder(tmp_path, images=10)).for_training()
    for index in range(10):
        (tmp_path / f"red/{index}.{suffix}").touch()
    assert len(open_dataset(tmp_path).for_training().splits["train"]) == 36
    assert open_dataset(tmp_path).for_training(before.fingerprint) == before


def test_a_copy_in_another_group_is_not_validated_on(twice):
    """Each patient has one image, of which another patient most often has a copy."""
    make_folder(twice / "more", images=10, seed=1)
    files = sorted(file.relative_to(twice) for file in twice.rglob("*.*"))
    rows = [f"{file},{file.parent.name},{patient}" for patient, file in enumerate(files)]
    (twice / "labels.csv").write_text("\n".join(["image,label,patient", *rows]))
    dataset = open_dataset(twice / "labels.csv").for_training()
    assert pixels(dataset.splits["train"]).isdisjoint(pixels(dataset.splits["val"]))
    assert dataset.left_out["val"] + len(dataset.splits["val"]) == 15


@pytest.mark.parametrize(("split", "needs_val"), [("val", False), ("test", False), ("test", True)])
def test_copies_of_training_images_are_left_out_and_counted(split, needs_val, tmp_path):
    make_folder(tmp_path / "train", images=10)
    make_folder(tmp_path / split, images=2, seed=1)
    clean = names(open_dataset(tmp_path), split)
    Image.open(tmp_path / "train/red/3.png").save(tmp_path / split / "blue/new.tif")
    dataset = open_dataset(tmp_path)
    divided = dataset.for_training(needs_val=needs_val)
    assert (names(divided, split), divided.left_out) == (clean, {split: 1})
    assert divided.fingerprint == dataset.fingerprint
    assert len(divided.splits["train"]) == (27 if needs_val else 30)


def test_a_val_of_copies_alone_is_refused(tmp_path):
    shutil.copytree(make_folder(tmp_path / "train", images=2), tmp_path / "val")
    with pytest.raises(BranchifyError, match=r"Every val image is a copy.*val/blue/0.png is of train/blue/0"):
        open_dataset(tmp_path).for_training()


def test_a_class_that_only_val_has_is_refused(tmp_path):
    make_folder(tmp_path / "train", images=2)
    (make_folder(tmp_path / "val", images=2, seed=1) / "red").rename(tmp_path / "val/reds")
    with pytest.raises(BranchifyError, match=r"'reds' of val/reds/0.png.*Did you mean red"):
        open_dataset(tmp_path).for_training()
