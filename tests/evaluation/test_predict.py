import csv
import json
import shutil
from dataclasses import replace
from itertools import count, islice
from math import log
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torch import nn

import branchify
from branchify import BranchifyError
from branchify.core.task import Task
from branchify.data.datasets import open_dataset
from tests.evaluation.support import (
    COLOURS,
    PREPROCESSING,
    colour_net,
    described,
    ensemble_of,
    pixel_net,
    prepared,
    write_photo,
)
from tests.support import Apply

RELEASE = Path(__file__).parents[1] / "release/format1"
WHOLE = replace(PREPROCESSING, mean=(0.5,) * 3, std=(0.25,) * 3, crop_pct=1.0, crop_mode="squash")


def table(text):
    return list(csv.DictReader(text.splitlines()))


def inputs_of(predictions):
    return prepared(each.image for each in predictions)


@pytest.mark.parametrize("file", ["plain.safetensors", "plain.onnx"])
def test_a_file_gives_the_answers_of_timms_preprocessing(file, model_file, photos):
    found = list(branchify.predict(model_file(file), photos, top_k=2, batch_size=7))
    assert [each.image for each in found] == sorted(map(str, photos.rglob("*.png")))
    values, indices = colour_net()(inputs_of(found)).softmax(1).topk(2)
    for each, top, classes in zip(found, values.tolist(), indices.tolist(), strict=True):
        assert each.top == pytest.approx({COLOURS[c]: p for c, p in zip(classes, top, strict=True)}, abs=1e-5)
        assert (each.prediction, each.confidence) == next(iter(each.top.items()))
        assert each.accept is None


@pytest.mark.parametrize("file", ["calibrated.safetensors", "calibrated.onnx"])
def test_a_calibrated_file_gives_its_decisions(file, model_file, photos, predictor):
    found = list(branchify.predict(model_file(file), photos))
    decision = predictor(inputs_of(found))
    assert [each.accept for each in found] == decision.accept.tolist()
    assert 0 < decision.accept.sum() < len(found)
    assert [[name in each.label_set for name in COLOURS] for each in found] == decision.label_set.tolist()
    assert [each.confidence for each in found] == pytest.approx(decision.confidence.tolist(), abs=1e-4)
    assert [each.novelty for each in found] == pytest.approx(decision.novelty.tolist(), abs=1e-3)


def test_a_run_of_the_first_release_agrees_with_evaluate():
    evaluation = branchify.evaluate(RELEASE / "finished", RELEASE / "data")
    found = branchify.predict(RELEASE / "finished", [RELEASE / "data" / name for name in evaluation.names])
    expected = evaluation.logits.softmax(1).amax(1).tolist()
    assert [each.confidence for each in found] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_preprocess_is_timms(crop_mode, photos):
    preprocessing, some = replace(PREPROCESSING, crop_mode=crop_mode), sorted(photos.glob("blue/*"))
    found = branchify.preprocess(described(colour_net(), preprocessing=preprocessing), some)
    torch.testing.assert_close(found, prepared(some, preprocessing))


def test_folders_files_lists_and_pil_images_mix(photos, tmp_path):
    first, second = photos / "red/00.png", photos / "green/01.png"
    (tmp_path / "list.csv").write_text(f"note;File name\r\nx;{second}\r\n", encoding="utf-8-sig")
    in_memory = Image.fromarray(np.array(Image.open(first)))
    given = [photos / "blue", str(first), tmp_path / "list.csv", in_memory, (each for each in [second])]
    found = list(branchify.predict(described(colour_net()), *given))
    assert [each.image for each in found[10:]] == [str(first), str(second), "image 0", str(second)]
    assert found[10].top == pytest.approx(found[12].top)
    assert found[11].top == pytest.approx(found[13].top)


def test_an_endless_stream_is_read_only_a_little_ahead():
    numbers = count()
    frames = (Image.new("RGB", (8, 8), "red") for _ in numbers)
    found = islice(branchify.predict(described(colour_net()), frames, batch_size=2), 5)
    assert [each.prediction for each in found] == ["red"] * 5
    assert next(numbers) < 30


def test_a_model_in_training_is_left_so(photos):
    model = described(colour_net(3, 0, nn.Dropout())).train()
    found = list(branchify.predict(model, photos))
    assert model.training
    assert [each.confidence for each in found] == pytest.approx(
        colour_net()(inputs_of(found)).softmax(1).amax(1).tolist(), abs=1e-5
    )


def test_a_final_softmax_and_a_single_logit(photos):
    def confidences(model):
        return [each.confidence for each in branchify.predict(model, photos)]

    assert confidences(described(colour_net(3, 0, nn.Softmax(1)))) == pytest.approx(
        confidences(described(colour_net())), abs=1e-5
    )
    found = list(branchify.predict(described(colour_net(1, 0, nn.Sigmoid()), ("other", "red")), photos))
    of_red = colour_net(1)(inputs_of(found)).sigmoid()[:, 0].tolist()
    assert [each.top["red"] for each in found] == pytest.approx(of_red, abs=1e-5)
    assert [each.prediction for each in found] == ["red" if p > 0.5 else "other" for p in of_red]


def test_tags(photos):
    found = list(branchify.predict(described(colour_net(), task=Task("multilabel")), photos))
    present = (colour_net()(inputs_of(found)) > 0).tolist()
    assert [[name in each.prediction for name in COLOURS] for each in found] == present


def test_sigmoids_can_choose_one_class(photos):
    model = described(colour_net(3, 0, nn.Sigmoid()), task=Task("multilabel", gives_probabilities=True))
    found = list(branchify.predict(model, photos, task="multiclass"))
    assert [each.prediction for each in found] == [COLOURS[i] for i in model(inputs_of(found)).argmax(1)]


def test_numbers_come_with_the_members_spread(photos, tmp_path):
    model = described(ensemble_of(colour_net, 2), ("age", "size"), Task("regression"))
    branchify.predict(model, photos, out=tmp_path / "out.csv")
    rows = table((tmp_path / "out.csv").read_text())
    members = model(prepared(row["image"] for row in rows), members=True)[..., 1]
    assert [float(row["prediction_size"]) for row in rows] == pytest.approx(
        members.mean(0).tolist(), abs=1e-4
    )
    assert [float(row["spread_size"]) for row in rows] == pytest.approx(members.std(0).tolist(), abs=1e-4)


@pytest.fixture
def flag(tmp_path):
    """A wide image: its top half is red on the left and green on the right, and its bottom half blue."""
    classes = np.full((32, 64), 2, np.uint8)
    classes[:16, :32], classes[:16, 32:] = 0, 1
    (tmp_path / "images").mkdir()
    Image.fromarray((255 * np.eye(3, dtype=np.uint8))[classes]).save(tmp_path / "images/flag.png")
    return classes


def test_masks_are_written_at_the_images_size_as_train_reads_them(flag, tmp_path):
    model = described(pixel_net(), preprocessing=WHOLE)
    for _ in range(2):  # the second run replaces the first, and does not take its masks for images
        assert branchify.predict(model, tmp_path / "images", out=tmp_path).images == 1
    (row,) = table((tmp_path / "predictions.csv").read_text())
    assert np.mean(np.array(Image.open(row["prediction"])) == flag) > 0.99
    assert Image.open(row["uncertainty"]).size == (64, 32)
    assert open_dataset(tmp_path).classes == COLOURS


def test_what_a_crop_hid_is_unlabelled(flag, tmp_path):
    model = described(pixel_net(), preprocessing=replace(WHOLE, crop_mode="center"))
    (found,) = branchify.predict(model, tmp_path / "images")
    flag[:, :16] = flag[:, 48:] = 255
    assert np.mean(found.prediction == flag) > 0.99
    assert (found.uncertainty[flag == 255] == 1).all()


def test_members_give_each_pixel_an_uncertainty_and_the_mask_a_failure_score(tmp_path):
    file = write_photo(tmp_path / "a.png", 0, np.random.default_rng(0), size=(8, 8), doubt=60)
    model = described(ensemble_of(pixel_net), preprocessing=WHOLE)
    (found,) = branchify.predict(model, file)
    members = model(prepared([file], WHOLE), members=True).detach().softmax(2)
    entropy = torch.distributions.Categorical(members.mean(0)[0].permute(1, 2, 0)).entropy()
    np.testing.assert_allclose(found.uncertainty, entropy / log(3), atol=1e-5)
    assert found.failure == pytest.approx(1 - branchify.metrics.pairwise_dice(members).item())


def test_true_masks_are_never_overwritten(flag, tmp_path):
    shutil.copytree(tmp_path / "images", tmp_path / "masks")
    with pytest.raises(BranchifyError, match="did not write it"):
        branchify.predict(described(pixel_net()), tmp_path / "images", out=tmp_path)
    assert Image.open(tmp_path / "masks/flag.png").mode == "RGB"


@pytest.mark.parametrize("batch_size", [1, 32])
def test_an_unreadable_image_is_reported_and_the_rest_go_on(
    batch_size, command, model_file, photos, tmp_path
):
    shutil.copy(photos / "red/00.png", tmp_path / "b.png")
    (tmp_path / "a.jpg").write_bytes(b"")
    (tmp_path / "c.png").write_bytes((tmp_path / "b.png").read_bytes()[:100])
    status, out, error = command(
        "predict", model_file("calibrated.safetensors"), tmp_path, "--batch-size", batch_size
    )
    rows = table(out)
    assert (status, list(rows[0])[:2]) == (1, ["image", "prediction"])
    assert [(row["prediction"], bool(row["error"])) for row in rows] == [("", 1), ("red", 0), ("", 1)]
    assert rows[0]["accept"] == "False"
    assert "a.jpg" in error and "2 without a prediction" in error


def test_names_stay_text_in_a_spreadsheet(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = '=SUM(1,2) "é".png'
    shutil.copy(photos / "red/00.png", name)
    model = described(colour_net(), ("@red", "+green", "-blue"))
    branchify.predict(model, name, out="out.csv")
    (row,) = table(Path("out.csv").read_text("utf-8"))
    assert (row["image"], row["prediction"]) == (f"'{name}", "'@red")
    assert {row["top2"], row["top3"]} == {"'+green", "'-blue"}
    branchify.predict(model, name, out="out.jsonl")
    assert json.loads(Path("out.jsonl").read_text())["image"] == name


def test_json_is_one_document(command, model_file, photos, tmp_path):
    status, out, _ = command("predict", model_file("calibrated.safetensors"), photos, "--json")
    document = json.loads(out)
    assert (status, document["images"]) == (0, 60)
    assert document["accepted"] == sum(row["accept"] for row in document["predictions"])
    _, out, _ = command(
        "predict", model_file("plain.safetensors"), photos, "--json", "--out", tmp_path / "new/p.csv"
    )
    assert len(table(Path(json.loads(out)["file"]).read_text())) == 60


@pytest.mark.parametrize(
    ("model", "images", "options", "message"),
    [
        (described(colour_net()), "absent", {}, "does not exist"),
        (described(colour_net()), "empty", {}, "no images in empty"),
        (described(colour_net()), np.zeros((8, 8, 3)), {}, "PIL.Image.fromarray"),
        (described(colour_net()), "list.csv", {"out": "list.csv"}, "also an input"),
        (described(colour_net()), "a.png", {"out": "a.png"}, "must end in .csv"),
        (described(colour_net()), "a.png", {"top_k": -1}, "top_k must be"),
        (described(colour_net(2)), "a.png", {}, "2 outputs and 3 class names"),
        (colour_net(), "a.png", {}, "does not record how its images are prepared"),
    ],
)
def test_bad_input_is_named_at_once(model, images, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("list.csv").write_text("a.png\n")
    Image.new("RGB", (8, 8)).save("a.png")
    with pytest.raises(BranchifyError, match=message):
        branchify.predict(model, images, **options)
    assert Path("list.csv").read_text() == "a.png\n"


def test_one_output_without_a_task_is_questioned(photos):
    model, file = described(colour_net(1), ("age",)), photos / "red/00.png"
    with pytest.raises(BranchifyError, match="task='regression'"):
        branchify.predict(model, file)
    (found,) = branchify.predict(model, file, task="regression")
    assert found.prediction == pytest.approx(model(prepared([file])).item(), abs=1e-5)


@pytest.mark.parametrize("last", [nn.Sigmoid(), Apply(lambda _, z: z.sigmoid().clamp(1e-6, 1 - 1e-6))])
def test_a_final_sigmoid_is_found_in_an_onnx_file(last, photos, tmp_path):
    model = described(ensemble_of(lambda *how: colour_net(*how, last)))
    branchify.export(model, tmp_path / "model.onnx", input_size=(3, 8, 8))
    (found,) = branchify.predict(tmp_path / "model.onnx", photos / "red/00.png")
    expected = dict(zip(COLOURS, model(inputs_of([found]))[0].tolist(), strict=True))
    assert found.top == pytest.approx(expected, abs=1e-5)


def test_an_image_is_found_whatever_its_suffix(tmp_path):
    for name in ("a.jpg", "b", "c.jpg_large", "d.jpg.1", "e.jpg.bak"):
        Image.new("RGB", (8, 8)).save(tmp_path / name, "JPEG")
    (tmp_path / "LICENSE").write_text("MIT")
    found = [Path(row.image).name for row in branchify.predict(described(colour_net()), tmp_path)]
    assert found == ["a.jpg", "b", "c.jpg_large", "d.jpg.1"]


def test_preprocessing_without_a_crop_is_timms():
    model, photo = colour_net(), Image.effect_noise((300, 260), 60).convert("RGB")
    model.preprocessing = {"input_size": (3, 224, 224), "mean": (0.5,) * 3, "std": (0.5,) * 3}
    expected = create_transform(**model.preprocessing)(photo)
    torch.testing.assert_close(branchify.preprocess(model, photo)[0], expected)
