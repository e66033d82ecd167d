"""A run records the images that it owes something to, and is neither scored nor calibrated on them."""

import shutil

import pytest
import timm
import torch

import branchify
from branchify import BranchifyError
from branchify.core.info import ModelInfo
from branchify.data.digests import digest_of
from branchify.workflows.train.setup import networks
from tests.training.support import COLOURS, make_folder, tiny_net, train

pytestmark = pytest.mark.filterwarnings("ignore:No input will be accepted")


def folders_in(record, root):
    """How many images of each folder under `root` the record holds."""
    files = {folder.name: list(folder.rglob("*.png")) for folder in root.iterdir() if folder.is_dir()}
    counts = {name: sum(record.holds(map(digest_of, own))) if record else 0 for name, own in files.items()}
    return {name: count for name, count in counts.items() if count}


@pytest.fixture(scope="module")
def first(data, tmp_path_factory):
    train(data, run := tmp_path_factory.mktemp("first"), epochs=1, n=1)
    return run


def test_every_file_records_the_training_images_and_only_the_best_its_choice(first, data):
    for name, chosen in (("model", {}), ("best", {"val": 21})):
        info = ModelInfo.of(branchify.load(first / f"{name}.safetensors"))
        assert folders_in(info.learned_from, data) == {"train": 48}
        assert folders_in(info.chosen_by, data) == chosen


def test_a_window_of_snapshots_is_a_choice(data, tmp_path):
    result = train(data, tmp_path, epochs=1, n=1, snapshots=1, snapshot_window=1)
    assert folders_in(ModelInfo.of(result.model).chosen_by, data) == {"val": 21}


@pytest.mark.parametrize("role", ["checkpoint", "teacher"])
def test_what_the_start_or_the_teacher_has_seen_is_left_out_and_carried_on(role, first, data, tmp_path):
    new = tmp_path / "data"
    make_folder(new / "train", 4, seed=2), make_folder(new / "val", 2, seed=3)
    shutil.copy(data / "train/red/0.png", new / "val/red/learned.png")
    shutil.copy(data / "val/red/0.png", new / "val/red/chose.png")
    best = first / "best.safetensors"
    options = {"checkpoint": best} if role == "checkpoint" else {"teacher": branchify.load(best), "n": 1}
    result = train(new, tmp_path / "run", epochs=0, **options)
    assert result.evaluation.left_out == 2
    assert set(result.evaluation.names) == {f"val/{name}/{index}.png" for name in COLOURS for index in (0, 1)}
    info = ModelInfo.of(result.model)
    assert (len(info.learned_from), len(info.chosen_by)) == (48 + 12 * (role == "teacher"), 21)


def test_with_nothing_new_to_validate_on_the_test_split_scores_or_the_run_is_refused(first, data, tmp_path):
    for start, images in ((first, data / "train"), (first / "best.safetensors", data)):
        with pytest.raises(BranchifyError, match="No image is left to validate on"):
            train(images, tmp_path / "run", start, epochs=0)
    make_folder(shutil.copytree(data, tmp_path / "data") / "test", 2, seed=4)
    result = train(tmp_path / "data", tmp_path / "run", first / "best.safetensors", epochs=1)
    assert (result.evaluation.split, result.best_epoch, result.predictor) == ("test", None, None)


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory):
    """A tenth is enough for a promise."""
    return make_folder(tmp_path_factory.mktemp("unsplit"), 200)


def test_weights_without_a_record_get_no_promise_until_the_user_says_that_the_data_is_new(unsplit, tmp_path):
    torch.save(tiny_net().state_dict(), tmp_path / "old.pt")
    options = {"checkpoint": tmp_path / "old.pt", "epochs": 0, "n": 1}
    doubted = train(unsplit, tmp_path / "doubted", **options)
    assert doubted.evaluation.split != "val" and "unseen=True" in doubted.why_not_calibrated
    with pytest.raises(BranchifyError, match="split='all'"):
        branchify.evaluate(tmp_path / "doubted", unsplit)
    assert train(unsplit, tmp_path / "new", unseen=True, **options).predictor is not None
    assert len(branchify.evaluate(tmp_path / "doubted", unsplit, split="all").names) == 600
    again = train(unsplit, tmp_path / "again", tmp_path / "new", epochs=0, unseen=True)
    assert again.predictor is not None and len(again.evaluation.names) == 60
    assert not ModelInfo.of(again.model).records_all_it_learned

    branchify.save(tiny_net(), tmp_path / "again/model.safetensors")
    with pytest.raises(BranchifyError, match="calibrated for another model"):
        branchify.load(tmp_path / "again")


def test_a_step_on_the_other_images_does_not_clear_the_tenth(unsplit, tmp_path):
    options = {"pretrained": True, "epochs": 1, "batch_size": 540, "lr": 1e-9, "n": 1}
    stepped = train(unsplit, tmp_path / "run", tiny_net(), **options)
    assert stepped.predictor is None
    with pytest.raises(BranchifyError, match="trained on"):
        branchify.evaluate(tmp_path / "run", unsplit)
    train(unsplit, tmp_path / "new", tiny_net(), unseen=True, **options)
    assert len(branchify.evaluate(tmp_path / "new", unsplit).names) == 60
    assert train(unsplit, tmp_path / "again", tmp_path / "new", epochs=0).predictor is not None


@pytest.mark.parametrize(("classes", "n", "learned"), [(3, 1, 0), (3, 2, 128), (10, 1, 200), (10, 2, 200)])
def test_without_a_step_only_what_a_layer_was_fitted_on_is_learned(
    classes, n, learned, unsplit, tmp_path, monkeypatch
):
    monkeypatch.setattr(networks, "_FITTED_IMAGES", 128)
    monkeypatch.setattr(networks, "_PROBED_IMAGES", 200)
    result = train(unsplit, tmp_path, tiny_net(classes), pretrained=True, unseen=True, epochs=0, n=n)
    info = ModelInfo.of(result.model)
    assert (len(info.learned_from), info.learned_more) == (learned, True)


def test_a_librarys_weights_with_a_new_last_layer_ask_nothing(unsplit, tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))
    result = train(unsplit, tmp_path, "test_resnet", pretrained=True, epochs=0, n=1, input_size=(3, 16, 16))
    assert result.evaluation.split == "val" and result.predictor is not None
    assert ModelInfo.of(result.model).records_all_it_learned


def test_a_promise_counts_groups(unsplit, tmp_path):
    rows = [
        f"{unsplit}/{name}/{index}.png,{name},{'train' if index < 4 else 'val'},{name}{index // 4}"
        for name in COLOURS
        for index in range(28)
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["image,label,split,patient", *rows]))
    result = train(tmp_path / "labels.csv", tmp_path / "run", epochs=0, n=1)
    assert len(result.evaluation.names) == 72 and "groups, and there are 18" in result.why_not_calibrated
