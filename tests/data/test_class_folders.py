"""Folders as people keep them."""

import shutil
import struct

import pytest
import torch
import torchvision
from PIL import Image

from branchify import BranchifyError
from branchify.data.datasets import open_dataset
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
        (["train", "val"], "train has no folder for each class"),
        (["train/a", "train/b", "val/images"], "val has no folder for each class"),
        (["train", "trainannot", "val", "valannot"], "images='train' and masks='trainannot'.*ignore_index"),
        (["imagesTr", "labelsTr"], "images='imagesTr' and masks='labelsTr'"),
        (["a/train", "a/test", "b/train", "b/test"], "a holds splits"),
        (["."], "no class folders"),
    ],
)
def test_an_ambiguous_folder_is_explained(folders, message, tmp_path):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "0.png").touch()
    with pytest.raises(BranchifyError, match=message):
        open_dataset(tmp_path).for_training()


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
    for first, split in enumerate(("train", "t10k")):
        pixels = b"".join(bytes([2 * image + first]) * 784 for image in range(20))
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 20, 28, 28) + pixels)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 20) + bytes(range(10)) * 2)
    result = train("fashion-mnist", tmp_path / "run", epochs=1)
    assert result.model.class_names[9] == "Ankle boot"
    assert result.evaluation.labels.tolist() == [*range(10)] * 2


def touch(root, *folders):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        (root / folder / "0.png").touch()
    return root


@pytest.mark.parametrize(
    "classes",
    [
        ("bus", "freight_train"),
        ("blood_test", "x_ray"),
        ("freight train", "passenger train"),
        ("blood_test", "bus", "freight_train"),
        ("bus", "car", "train"),
    ],
)
def test_a_class_named_like_a_split_is_asked_about_if_it_has_subfolders(classes, tmp_path):
    assert open_dataset(touch(tmp_path / "flat", *classes)).classes == classes
    touch(tmp_path / "data/train", *(f"{name}/{year}" for name in classes for year in (2023, 2024)))
    with pytest.raises(BranchifyError, match=r"may be a split, or a class.*new folder called train"):
        open_dataset(tmp_path / "data/train")
    assert open_dataset(tmp_path / "data").classes == classes


def test_a_split_may_have_a_prefix(tmp_path):
    touch(tmp_path, *(f"seg_{name}/{c}" for name in ("train", "test", "pred") for c in "ab"))
    with pytest.warns(UserWarning, match="seg_pred is left out"):
        assert list(open_dataset(tmp_path).splits) == ["test", "train"]


@pytest.mark.parametrize("classes", [("with_mask", "without_mask"), ("bullet train", "cat", "ski mask")])
def test_classes_may_be_about_masks(classes, tmp_path):
    assert open_dataset(touch(tmp_path, *classes)).classes == classes


def test_every_picture_is_found_and_none_is_left_out_unsaid(tmp_path):
    touch(tmp_path, "a", "b")
    for name in ("a/1.jpe", "a/2.TGA", "a/3.pnm", "a/4.jp2", "a/5.dcm", "a/notes.pdf", "a/model.h5", "x.jpg"):
        (tmp_path / name).touch()
    with pytest.warns(UserWarning, match=r"x\.jpg is in no class's folder"):
        assert [s.image.stem for s in open_dataset(tmp_path).splits["all"]] == [*"0123450"]


def test_a_run_inside_the_data_is_no_class(tmp_path):
    touch(tmp_path, "a", "b", "runs/first", "second")
    for run in ("runs/first", "second"):
        (tmp_path / run / "run.json").write_text("{}")
        (tmp_path / run / "model.safetensors").touch()
    assert open_dataset(tmp_path).classes == ("a", "b")


def test_without_the_extra_a_heic_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("branchify.data.pixels.decoding.can_read_heic", lambda: False)
    (make_folder(tmp_path / "data", images=2) / "red/photo.heic").touch()
    with pytest.raises(BranchifyError, match=r"photo\.heic needs the heic extra"):
        train(tmp_path / "data", tmp_path / "run")
