import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import average_precision_score
from torch import nn

import branchify
from branchify import BranchifyError
from branchify.core.task import Task
from branchify.workflows.deploy.given_models import open_given
from branchify.workflows.preprocessing import StatedPreprocessing
from branchify.workflows.stack.members import ReadingOptions
from tests.evaluation.support import COLOURS, colour_net, described, pixel_net, prepared, write_photo
from tests.support import Apply

Service = runpy.run_path(Path(__file__).parents[2] / "examples" / "onnx_service.py")["Service"]
MARKUP = "<i>second.safetensors"


def classifier(blind_to=None):
    """The class is the brightest channel. The features are the channels, and how coarse the image is.

    It takes no smaller image, which spares the tests the exports of those exits.
    """
    body, head = nn.Conv2d(3, 5, 2, bias=False), nn.Linear(5, 3, bias=False)
    edges = torch.tensor([[1.0, -1], [-1, 1]]).expand(3, 2, 2)
    body.weight.data = torch.cat(
        [torch.eye(3)[..., None, None].expand(3, 3, 2, 2), edges[None], edges[None] * 0]
    )
    head.weight.data = torch.eye(3, 5) * (torch.arange(5) != (-1 if blind_to is None else blind_to))
    shifted = nn.Conv2d(5, 5, 1)
    shifted.weight.data, shifted.bias.data = torch.eye(5)[..., None, None], torch.tensor([4.0, 5.6, 6, 0, 2])
    return described(nn.Sequential(body, shifted, nn.ReLU(), nn.AvgPool2d(7), nn.Flatten(), head))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("deploy"), np.random.default_rng(0)
    for split, count in (("val", 300), ("test", 60)):
        for index in range(count):
            write_photo(
                root / "photos" / split / COLOURS[index % 3] / f"{index}.png", index % 3, random, doubt=14
            )
    branchify.save(classifier(blind_to=0), root / "first.safetensors")
    branchify.save(classifier(), root / MARKUP)
    return root


@pytest.fixture(scope="module")
def deployed(root):
    models = [root / "first.safetensors", root / MARKUP]
    return branchify.deploy(models, root / "photos", root / "model.onnx", risk=0.1, max_drop=0.02)


def accuracy(model, folder):
    files = sorted(folder.glob("*/*"))
    labels = torch.tensor([COLOURS.index(file.parent.name) for file in files])
    return (model(prepared(files)).argmax(1) == labels).double().mean().item()


def test_it_tries_every_kind_and_serves_one_that_beats_the_first_model(deployed, root):
    names = {each.name for each in deployed.candidates} | set(deployed.skipped)
    assert {"stack", "stack, INT8", "stack, early exit", "averaged weights, INT8"} <= names
    first, chosen = deployed.candidates[0], deployed.chosen
    assert (first.name, first.time) == (str(root / "first.safetensors"), 1)
    assert chosen.score >= max(each.score for each in deployed.candidates) - 0.02 > first.score
    expected = accuracy(classifier(blind_to=0), root / "photos" / "test")
    assert deployed.first_model["scores"]["accuracy"] == pytest.approx(expected)
    assert deployed.served["scores"]["accuracy"] > expected + 0.2
    assert deployed.images == {"choosing": 150, "calibrating": 150, "reporting": 60, "left_out": 0}


def test_the_file_scores_as_reported_and_knows_the_images_that_made_it(deployed, root):
    found = branchify.evaluate(deployed.out, root / "photos").to_dict()
    assert found["accuracy"] == deployed.served["scores"]["accuracy"]
    assert found["calibrated"]["accepted"] == deployed.served["accepted"] > 0.7
    with pytest.raises(BranchifyError, match="All of these images chose"):
        branchify.evaluate(deployed.out, root / "photos" / "val")


def test_the_example_serves_it_with_the_answers_of_predict(deployed, root, tmp_path):
    squares = np.indices((10, 10)).sum(0) % 2 * 255
    Image.fromarray(squares.astype(np.uint8)).convert("RGB").save(tmp_path / "chessboard.png")
    files = [*sorted((root / "photos" / "test").glob("*/*")), tmp_path / "chessboard.png"]
    rows, service = list(branchify.predict(deployed.out, files)), Service(deployed.out)
    served = list(map(service.decide, files))
    assert [each["label"] for each in served] == [row.prediction if row.accept else None for row in rows]
    assert ["unknown" in each for each in served] == [not row.known for row in rows]
    assert not rows[-1].known


def test_the_report_stands_alone_and_names_stay_text(deployed, root):
    page = (root / "model.html").read_text()
    assert "&lt;i&gt;second" in page and MARKUP not in page
    assert not any(word in page for word in ("<script", "://", " src="))
    assert page.count("<title>") == 1 + len(deployed.candidates) + 2  # the two rings
    assert json.loads(json.dumps(deployed.to_dict()))["chosen"]["name"] in str(deployed)


def test_without_labels_it_keeps_to_agreement_and_promises_no_risk(command, root, tmp_path):
    line = "deploy", root / MARKUP, "--data", root / "photos" / "val" / "red", "--out", tmp_path / "m.onnx"
    status, printed, progress = command(*line, "--json", "--budget", "1", "--report", tmp_path / "r.html")
    found = json.loads(printed)
    assert status == 0 and "Timing" in progress and (tmp_path / "r.html").exists()
    assert found["candidates"][0]["scores"] == found["chosen"]["scores"] == {"agreement": 1}
    assert (found["calibration"]["risk"], found["calibration"]["coverage"]) == (None, None)
    rows = list(branchify.predict(tmp_path / "m.onnx", root / "photos" / "test"))
    assert [row.accept for row in rows] == [row.known for row in rows]


def test_numbers_from_a_module_with_its_own_layers_get_int8_alone(root, tmp_path):
    files = sorted((root / "photos" / "test").glob("*/*"))
    model = described(colour_net(1, 0, Apply(lambda _, x: 2 * x)), ("redness",), Task("regression"))
    rows = [
        f"{file},{value + 1:.4f}" for file, value in zip(files, model(prepared(files))[:, 0], strict=True)
    ]
    (tmp_path / "val.csv").write_text("\n".join(["image,redness", *rows]))
    result = branchify.deploy(model, tmp_path / "val.csv", tmp_path / "m.onnx")
    assert [each.name for each in result.candidates] == ["model 1", "model 1, INT8"]
    assert result.calibration is None and result.served["scores"]["rmse"] == pytest.approx(1, abs=0.05)


def test_tags_are_judged_by_mean_average_precision(root, tmp_path):
    files = sorted((root / "photos" / "test").glob("*/*"))
    model = described(colour_net(), task=Task("multilabel"))
    tags = torch.tensor([[name in (file.parent.name, "red") for name in COLOURS] for file in files])
    tags[::2, 0] = False
    rows = [f"{file},{','.join(map(str, own))}" for file, own in zip(files, tags.int().tolist(), strict=True)]
    (tmp_path / "val.csv").write_text("\n".join([f"image,{','.join(COLOURS)}", *rows]))
    result = branchify.deploy(model, tmp_path / "val.csv", tmp_path / "m.onnx")
    assert [each.name for each in result.candidates] == ["model 1", "model 1, INT8"]
    assert result.calibration is None and result.chosen.main_score == "mean_average_precision"
    # `evaluate` leaves out the images that chose, so it scores those that reported.
    found = branchify.evaluate(result.out, tmp_path / "val.csv")
    expected = average_precision_score(found.labels, found.logits)
    assert result.served["scores"]["mean_average_precision"] == pytest.approx(expected) != 1


def test_masks_are_judged_by_dice(tmp_path):
    random = np.random.default_rng(0)
    for index in range(40):
        mask = random.integers(3, size=(10, 10), dtype=np.uint8)
        for folder, pixels in (("images", 255 * np.eye(3, dtype=np.uint8)[mask]), ("masks", mask)):
            (tmp_path / "val" / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "val" / folder / f"{index}.png")
    right, wrong = (described(pixel_net(), ("0", "1", "2")) for _ in range(2))
    wrong[0].weight.data = wrong[0].weight.data.roll(1, 0)
    result = branchify.deploy([wrong, right], tmp_path / "val", tmp_path / "m.onnx")
    assert result.calibration is None and result.chosen.model == "model 2"
    assert (result.first_model["scores"]["dice"], result.served["scores"]["dice"]) == (0, 1)


def test_masks_without_labels_are_held_to_their_pixels(root, tmp_path):
    result = branchify.deploy(
        described(pixel_net()), root / "photos" / "test", tmp_path / "m.onnx", unlabelled=True, max_drop=0
    )
    exact, rounded = result.candidates
    assert exact.score == 1 > rounded.score > 0.9 and result.chosen == exact


def test_a_saved_stack_stands_for_its_members_and_checkpoints_go_with_their_architecture(tmp_path):
    stack, inputs = (
        branchify.Stack([classifier(0), classifier()], torch.tensor([0.2, 0.8])),
        torch.randn(2, 3, 8, 8),
    )
    branchify.save(described(stack), tmp_path / "stack.safetensors")
    given = open_given([tmp_path / "stack.safetensors"], ReadingOptions(), StatedPreprocessing(), tmp_path)
    first, *others = given.sources("multiclass")
    torch.testing.assert_close(first.build()(inputs), stack(inputs))
    assert [source.name.split(" of ")[0] for source in others] == ["member 1", "member 2", "averaged weights"]

    model = timm.create_model("test_resnet", num_classes=3).eval()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    given = open_given(
        ["test_resnet", tmp_path / "weights.pt"], ReadingOptions(), StatedPreprocessing(), tmp_path
    )
    (only,) = given.sources("multiclass")
    torch.testing.assert_close(only.build().eval()(inputs), model(inputs))


@pytest.mark.parametrize(
    ("models", "data", "options", "message"),
    [
        (["first.safetensors"], "photos/test", {}, "has 60 images .* at least 99"),
        (["first.safetensors", described(classifier(), "abc")], "photos", {}, "different classes"),
        (["first.safetensors"], "photos", {"report": "mine.html"}, "did not write it"),
        (["first.safetensors"], "photos", {"risk": 5}, "risk must be"),
        (["frist"], "photos", {}, "frist is no file or folder"),
    ],
)
def test_a_refusal_writes_nothing(models, data, options, message, root, tmp_path, monkeypatch):
    monkeypatch.chdir(root)
    (root / "mine.html").write_text("mine")
    with pytest.raises(BranchifyError, match=message):
        branchify.deploy(models, data, tmp_path / "m.onnx", **options)
    assert not list(tmp_path.iterdir()) and (root / "mine.html").read_text() == "mine"
