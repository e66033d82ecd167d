"""Scores and promises rest only on images that the model has not seen."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import branchify
from branchify import BranchifyError
from branchify.core.info import ModelInfo
from branchify.core.seen import SeenImages, all_of
from branchify.data.digests import digest_of
from branchify.stacking.agreement import agreed_info
from tests.evaluation.support import COLOURS, colour_net, described, write_photo


def having_seen(learned=None, chosen=None):
    records = [None if files is None else SeenImages.of(map(digest_of, files)) for files in (learned, chosen)]
    model = described(colour_net())
    return ModelInfo.of(model).with_changes(learned_from=records[0], chosen_by=records[1]).attach_to(model)


def write_photos(root, count, seed=0):
    random = np.random.default_rng(seed)
    return [write_photo(root / COLOURS[i % 3] / f"{i}.png", i % 3, random) for i in range(count)]


def names(files, root):
    return {file.relative_to(root).as_posix() for file in files}


def calibrated(command, model, data, *flags):
    branchify.save(model, file := data.parent / "model.safetensors")
    return command("calibrate", file, "--data", data, "--out", file.with_stem("out"), "--json", *flags)


def test_the_record_holds_what_it_was_given_in_five_bytes_each_and_survives_saving(tmp_path):
    digests = np.random.default_rng(0).integers(2**64, size=3000, dtype=np.uint64).tolist()
    record = all_of([SeenImages.of(digests[:1500]), None, SeenImages.of(digests[500:2000])])
    assert len(record.text) <= 2000 * 5 * 4 / 3 + 4
    model = ModelInfo(learned_from=record, chosen_by=SeenImages()).attach_to(colour_net())
    branchify.save(model, tmp_path / "model.safetensors")
    info = ModelInfo.of(branchify.load(tmp_path / "model.safetensors"))
    assert info.learned_from.holds(digests) == [True] * 2000 + [False] * 1000
    assert info.chosen_by == SeenImages() and all_of([None]) is None


def test_learned_images_are_left_out_under_any_name_and_format(tmp_path):
    files = write_photos(tmp_path, 12)
    model = having_seen(files[:8])
    Image.open(files[0]).save(tmp_path / "red/copy.bmp")
    evaluation = branchify.evaluate(model, tmp_path)
    assert (set(evaluation.names), evaluation.left_out) == (names(files[8:], tmp_path), 9)
    assert len(branchify.evaluate(model, tmp_path, split="train").names) == 9


def test_a_comparison_leaves_out_what_either_model_has_seen(tmp_path):
    files = write_photos(tmp_path, 12)
    evaluation = branchify.evaluate(having_seen(files[:3]), tmp_path, against=having_seen([], files[3:7]))
    assert set(evaluation.names) == set(evaluation.against.names) == names(files[7:], tmp_path)


def test_a_model_without_a_record_is_not_scored_on_copies_of_the_training_split(tmp_path, command):
    trained, new = write_photos(tmp_path / "data/train", 6), write_photos(tmp_path / "data/test", 6, seed=1)
    shutil.copy(trained[0], tmp_path / "data/test/red/copy.png")
    assert set(branchify.evaluate(having_seen(), tmp_path / "data").names) == names(new, tmp_path / "data")
    branchify.save(having_seen(), file := tmp_path / "model.safetensors")
    assert "Left out: 1 image" in command("evaluate", file, "--data", tmp_path / "data")[1]


def test_a_mix_with_one_unrecorded_model_is_not_taken_to_know_all_that_it_learned(tmp_path, command):
    recorded = having_seen(write_photos(tmp_path / "old", 6, seed=1))
    write_photos(photos := tmp_path / "photos", 60)
    infos = {"recorded": ModelInfo.of(recorded), "bare": ModelInfo.of(having_seen())}
    mixed = agreed_info(infos).attach_to(colour_net())
    assert "--split all" in calibrated(command, mixed, photos)[2]
    assert calibrated(command, mixed, photos, "--split", "all")[0] == 0
    assert calibrated(command, recorded, photos)[0] == 0


def test_images_that_chose_are_scored_only_when_their_split_is_named(tmp_path):
    write_photos(tmp_path / "train", 6, seed=1)
    model = having_seen([], write_photos(tmp_path / "val", 6))
    with pytest.raises(BranchifyError, match=r"chose.*split='val'"):
        branchify.evaluate(model, tmp_path)
    assert len(branchify.evaluate(model, tmp_path, split="val").names) == 6


def test_promises_rest_on_unseen_images_and_count_copies_once(tmp_path, command):
    files = write_photos(data := tmp_path / "data", 80)
    shutil.copy(files[-1], files[-1].with_stem("copy"))
    document = json.loads(calibrated(command, having_seen(files[:10], files[10:15]), data)[1])
    assert (document["inputs"], document["left_out"]) == (65, 15)
    status, _, error = calibrated(command, having_seen(files), data)
    assert status == 2 and "trained on" in error


def test_an_unsplit_folder_is_not_assumed_to_be_new_to_a_model_without_a_record(tmp_path, command):
    write_photos(data := tmp_path / "data", 60)
    assert "--split all" in calibrated(command, having_seen(), data)[2]
    assert json.loads(calibrated(command, having_seen(), data, "--split", "all")[1])["inputs"] == 60
    assert calibrated(command, having_seen(), data.rename(tmp_path / "validation"))[0] == 0


@pytest.mark.parametrize(("patients", "inputs"), [(6, None), (60, 59)])
def test_a_promise_counts_groups_and_leaves_out_a_patient_that_was_learned(
    patients, inputs, tmp_path, command
):
    files = write_photos(tmp_path / "photos", 120)
    with (sheet := tmp_path / "labels.csv").open("w", newline="") as table:
        rows = [(file, file.parent.name, f"p{index % patients}") for index, file in enumerate(files)]
        csv.writer(table).writerows([("image", "label", "patient"), *rows])
    _, printed, error = calibrated(command, having_seen(files[:1]), sheet)
    assert json.loads(printed)["inputs"] == inputs if inputs else "groups, and there are 5" in error


@pytest.mark.parametrize("trained_further", [False, True])
def test_training_in_ones_own_loop_leaves_a_gap_in_the_record(trained_further, tmp_path, command):
    branchify.save(having_seen(write_photos(tmp_path / "old", 6, seed=1)), file := tmp_path / "m.safetensors")
    write_photos(photos := tmp_path / "photos", 60)
    model = branchify.load(file).half()
    if trained_further:
        model[0].weight.data *= 1.01
    status, _, error = calibrated(command, model, photos)
    assert (status, "--split all" in error) == ((2, True) if trained_further else (0, False))
    assert command("evaluate", tmp_path / "model.safetensors", "--data", photos)[0] == status


def test_images_that_calibrated_are_known_among_others(tmp_path, command):
    write_photos(photos := tmp_path / "photos", 60)
    write_photos(tmp_path / "new", 30, seed=2)
    assert calibrated(command, having_seen([]), photos, "--risk", 0.2)[0] == 0
    next(photos.rglob("*.png")).unlink()
    for folder, expected in (("photos", True), ("new", False)):
        scores = branchify.evaluate(tmp_path / "out.safetensors", tmp_path / folder).to_dict()
        assert scores["calibrated"]["on_calibration_data"] is expected
