"""Every score is checked against scikit-learn, SciPy or torchmetrics, on outputs computed here."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn import metrics as sk
from torch import nn
from torchmetrics.functional import classification as tm

import branchify
from branchify import BranchifyError
from branchify.core.task import Task
from branchify.metrics.intervals import paired_difference
from branchify.nn.heads import LinearHead
from tests.evaluation.support import (
    COLOURS,
    PREPROCESSING,
    colour_net,
    described,
    ensemble_of,
    pixel_net,
    prepared,
)

approx = pytest.approx
pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def files(photos):
    return sorted(photos.rglob("*.png"))


@pytest.fixture(scope="module")
def inputs(files):
    return prepared(files)


@pytest.fixture(scope="module")
def labels(files):
    return torch.tensor([COLOURS.index(file.parent.name) for file in files])


@pytest.fixture(scope="module")
def greys(tmp_path_factory):
    root = tmp_path_factory.mktemp("greys")
    for level in range(60, 200, 10):
        Image.new("RGB", (9, 9), (level,) * 3).save(root / f"{level}.png")
    return root


def column(document, key):
    return [row[key] for row in document["per_class"]]


def label_file(folder, header, files, *columns):
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *zip(files, *columns, strict=True)])
    return folder / "labels.csv"


def test_classes(photos, files, inputs, labels):
    model = described(ensemble_of(colour_net))
    found = branchify.evaluate(model, photos, batch_size=7, risk=0.1).to_dict()
    probs = model(inputs).double().softmax(1)
    confidence, guesses = probs.max(1)
    assert found["accuracy"] == approx(sk.accuracy_score(labels, guesses))
    assert found["balanced_accuracy"] == approx(sk.balanced_accuracy_score(labels, guesses))
    assert found["macro_f1"] == approx(sk.f1_score(labels, guesses, average="macro"))
    assert found["nll"] == approx(sk.log_loss(labels, probs), rel=1e-4)
    assert found["brier"] == approx(sk.brier_score_loss(labels, probs), rel=1e-4)
    assert found["ece"] == approx(tm.multiclass_calibration_error(probs, labels, 3).item(), abs=1e-4)
    by_class = sk.precision_recall_fscore_support(labels, guesses)
    for key, expected in zip(("precision", "recall", "f1", "support"), by_class, strict=True):
        assert column(found, key) == approx(expected)
    matrix = [[found["confusion_matrix"][a].get(b, 0) for b in COLOURS] for a in COLOURS]
    assert matrix == sk.confusion_matrix(labels, guesses).tolist()

    order = confidence.argsort(descending=True)
    wrong = (guesses != labels)[order]
    names = [files[index].relative_to(photos).as_posix() for index in order[wrong]]
    assert names and [row["image"] for row in found["mistakes"]] == names[:24]
    risks = wrong.double().cumsum(0) / torch.arange(1, 61)
    assert found["risk_coverage"]["risk"] == approx(risks.tolist())
    assert found["aurc"] == approx(risks.mean().item())
    assert found["accepted_at_risk"] == approx(((risks <= 0.1).nonzero().max().item() + 1) / 60)


def test_a_class_without_images_has_no_recall(photos, tmp_path):
    shutil.copytree(photos / "red", tmp_path / "RED")
    found = branchify.evaluate(described(colour_net()), tmp_path).to_dict()
    assert column(found, "recall") == [found["accuracy"], None, None]
    assert found["balanced_accuracy"] == found["accuracy"]
    json.dumps(found, allow_nan=False)


class Squeeze(nn.Module):
    def forward(self, x):
        return x.squeeze()


@pytest.mark.parametrize(
    ("make", "to_probabilities"),
    [
        (lambda: colour_net(3, 0, nn.Softmax(1)), lambda outputs: outputs),
        (lambda: colour_net(3, 0, nn.LogSoftmax(1)), torch.exp),
        (lambda: ensemble_of(lambda *how: colour_net(*how, nn.Softmax(1))), lambda outputs: outputs),
        (lambda: ensemble_of(colour_net, head=LinearHead(3, 3)), lambda outputs: outputs.softmax(1)),
        (lambda: ensemble_of(lambda *how: colour_net(*how, Squeeze())), lambda outputs: outputs.softmax(1)),
    ],
    ids=["softmax", "log softmax", "softmax in each branch", "learned head", "squeeze"],
)
def test_the_models_own_probabilities_are_scored(make, to_probabilities, photos, inputs, labels):
    model = described(make())
    found = branchify.evaluate(model, photos, batch_size=59).scores()
    assert found["nll"] == approx(
        nn.NLLLoss()(to_probabilities(model(inputs)).log(), labels).item(), rel=1e-4
    )


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid(), Squeeze()], ids=str)
def test_one_logit_is_two_classes(last, files, inputs, labels, tmp_path):
    data = label_file(tmp_path, ("image", "label"), files, ["other" if label else "red" for label in labels])
    found = branchify.evaluate(described(colour_net(1, 0, last), ("other", "red")), data, batch_size=59)
    expected = sk.log_loss(labels == 0, colour_net(1)(inputs)[:, 0].sigmoid())
    assert found.scores()["nll"] == approx(expected, rel=1e-3)


@pytest.mark.parametrize("ends_in_softmax", [False, True])
def test_a_stack_is_scored_on_its_mixed_probabilities(ends_in_softmax, photos, inputs, labels, tmp_path):
    members = [colour_net(3, 0.3) for _ in range(2)]
    for index, member in enumerate(members):
        torch.save(member.state_dict(), tmp_path / f"{index}.pt")
    source = colour_net(3, 0, *[nn.Softmax(1)] * ends_in_softmax)
    stack = branchify.stacking.stack(
        described(source, task=Task(gives_probabilities=ends_in_softmax)), tmp_path
    )
    mixed = sum(member(inputs).softmax(1) for member in members) / 2
    assert branchify.evaluate(stack, photos).scores()["nll"] == approx(sk.log_loss(labels, mixed), rel=1e-3)


def test_an_onnx_file_scores_as_its_model_does(model_file, photos):
    found = branchify.evaluate(model_file("plain.onnx"), photos, against=model_file("plain.safetensors"))
    assert found.scores() == approx(found.against.scores(), abs=1e-5)
    outcomes = {gap["outcome"] for gap in found.to_dict()["comparison"]["scores"].values()}
    assert outcomes == {"no clear difference"}


def test_a_temperature_alone_does_not_make_a_model_better(command):
    """The release's calibrated ONNX files hold no logits, only probabilities after scaling."""
    stored = Path(__file__).parents[1] / "release" / "format2"
    line = "evaluate", stored / "predictor.onnx", "--data", stored / "data", "--split", "val", "--against"
    compared = json.loads(command(*line, stored / "predictor.safetensors", "--json")[1])["comparison"]
    assert list(compared["scores"]) == ["accuracy", "calibrated_nll", "calibrated_brier"]
    assert (
        "This model alone is scored after temperature" in command(*line, stored / "predictor.safetensors")[1]
    )


@pytest.mark.parametrize("file", ["calibrated.safetensors", "calibrated.onnx"])
def test_decisions_and_sets(file, model_file, predictor, photos, greys, inputs, labels):
    document = branchify.evaluate(model_file(file), photos, novel=greys).to_dict()
    found, decision, novel = document["calibrated"], predictor(inputs), predictor(prepared(greys.iterdir()))
    assert (found["promised_risk"], document["risk"], found["on_calibration_data"]) == (0.1, 0.1, False)
    assert found["accepted"] == approx(decision.accept.double().mean().item())
    assert found["risk"] == approx((decision.label != labels)[decision.accept].double().mean().item())
    assert found["coverage"] == approx(decision.label_set[range(60), labels].double().mean().item())
    assert found["set_size"] == approx(decision.label_set.sum().item() / 60)
    assert found["nll"] == approx(nn.NLLLoss()(decision.probs.log(), labels).item(), rel=1e-4)
    is_novel, scores = [0] * 60 + [1] * 14, torch.cat([decision.novelty, novel.novelty])
    assert document["novelty"]["auroc"] == approx(sk.roc_auc_score(is_novel, scores))
    assert document["novelty"]["accepted"] == approx(novel.accept.double().mean().item())


def test_the_summary_says_when_promises_are_untested_or_broken(command, photos, inputs, labels, tmp_path):
    def summary(calibration_labels, calibration_inputs):
        model = branchify.calibrate(described(colour_net()), [(calibration_inputs, calibration_labels)], 0.4)
        branchify.save(model, tmp_path / "model.safetensors")
        return command("evaluate", tmp_path / "model.safetensors", "--data", tmp_path / "data")[1]

    shutil.copytree(photos, tmp_path / "data")
    assert "calibrated on some or all of these images" in summary(labels, inputs)
    assert "clearly turns away more" not in summary(labels, inputs + 0.01)
    assert "clearly turns away more" in summary(labels, inputs + 5)
    shutil.move(tmp_path / "data/red", tmp_path / "data/blue/red")
    shifted = summary(labels.repeat(2), torch.cat([inputs, inputs + 0.01]))
    assert "clearly exceeds its promised risk" in shifted and "of these images" not in shifted


def test_novel_images_are_found_by_their_energy(photos, greys, inputs):
    found = branchify.evaluate(described(colour_net()), photos, novel=greys).to_dict()["novelty"]
    known, novel = (-colour_net()(each).logsumexp(1) for each in (inputs, prepared(greys.iterdir())))
    assert found["auroc"] == approx(stats.mannwhitneyu(novel, known).statistic / (60 * 14))
    assert found["fpr_at_95_recall"] == approx((known >= novel.min()).double().mean().item())


def test_a_comparison_pairs_images_whatever_the_order_of_classes(photos, inputs, labels):
    swapped = colour_net()
    swapped[0].weight.data = swapped[0].weight.flip(0)
    same = branchify.evaluate(described(colour_net()), photos, against=described(swapped, COLOURS[::-1]))
    assert same.to_dict()["comparison"]["verdict"].startswith(
        "There is no clear difference in accuracy: +0.0"
    )

    found = branchify.evaluate(described(swapped), photos, against=described(colour_net())).to_dict()
    first, second = (model(inputs) for model in (swapped, colour_net()))
    losses = [nn.CrossEntropyLoss(reduction="none")(logits, labels) for logits in (first, second)]
    gaps = found["comparison"]["scores"]
    assert gaps["nll"]["interval"] == approx(tuple(stats.ttest_rel(*losses).confidence_interval()), rel=1e-4)
    assert (found["comparison"]["outcome"], gaps["nll"]["outcome"]) == ("worse", "worse")
    assert gaps["accuracy"]["difference"] == approx(found["accuracy"] - found["against"]["accuracy"])


@pytest.mark.parametrize(("won", "lost"), [(0.06, 0.06), (0.1, 0.03)])
def test_the_paired_interval_holds_the_true_difference(won, lost):
    draws = torch.rand(400, 150)
    gaps = [paired_difference(draw >= lost, draw < 1 - won) for draw in draws]
    assert np.mean([gap.interval[0] <= won - lost <= gap.interval[1] for gap in gaps]) > 0.93
    assert np.mean([gap.interval[1] - gap.interval[0] for gap in gaps]) < 0.13  # unpaired, it would be wider


@pytest.mark.parametrize("task", [Task("multilabel"), None])
def test_tags(task, files, inputs, greys, tmp_path):
    model = described(ensemble_of(colour_net), task=task)
    logits = model(inputs)
    present = logits + 2 * torch.randn(60, 3) > 0
    cells = [";".join(np.array(COLOURS)[row]) for row in present.numpy()]
    found = branchify.evaluate(
        model, label_file(tmp_path, ("file", "tags"), files, cells), novel=greys
    ).to_dict()
    assert found["mean_average_precision"] == approx(sk.average_precision_score(present, logits))
    assert found["macro_f1"] == approx(sk.f1_score(present, logits > 0, average="macro"))
    assert found["accuracy"] == approx(sk.accuracy_score(present, logits > 0))
    assert found["tag_accuracy"] == approx(1 - sk.hamming_loss(present, logits > 0))
    assert column(found, "recall") == approx(sk.recall_score(present, logits > 0, average=None))
    assert found["novelty"]["score"] == "joint energy"


@pytest.mark.parametrize("task", [Task("regression"), None])
def test_numbers(task, files, inputs, tmp_path):
    model = described(ensemble_of(colour_net, 2), ("size", "age"), task)
    values = model(inputs)
    truth = values + torch.randn(60, 2)
    data = label_file(tmp_path, ("file", "age", "size"), files, *truth.flip(1).T.tolist())
    found = branchify.evaluate(model, data).to_dict()
    assert found["rmse"] == approx(sk.mean_squared_error(truth, values) ** 0.5, rel=1e-4)
    assert found["r2"] == approx(sk.r2_score(truth, values), rel=1e-4)
    assert column(found, "mae") == approx(
        sk.mean_absolute_error(truth, values, multioutput="raw_values"), 1e-4
    )
    assert found["spread"] == approx(model(inputs, members=True).std(0).mean().item(), rel=1e-4)
    assert found["mistakes"][0]["mae"] == approx((truth - values).abs().mean(1).max().item(), rel=1e-4)


@pytest.mark.parametrize("outputs", [3, 1])
def test_masks(outputs, tmp_path):
    random, classes = np.random.default_rng(0), max(outputs, 2)
    masks = random.integers(classes, size=(6, 8, 8), dtype=np.uint8)
    pixels = random.normal(100 + 60 * np.eye(3)[masks if outputs > 1 else 1 - masks], 30).clip(0, 255)
    masks[:, 0] = 255
    for name, arrays in (("images", pixels.astype(np.uint8)), ("masks", masks)):
        (tmp_path / name).mkdir()
        for index, array in enumerate(arrays):
            Image.fromarray(array).save(tmp_path / name / f"{index}.png")
    whole = replace(PREPROCESSING, crop_pct=1.0)
    model = described(
        ensemble_of(pixel_net, outputs), ("0", "1", "2") if outputs > 1 else ("1",), None, whole
    )
    found = branchify.evaluate(model, tmp_path, batch_size=4, report=tmp_path / "report.html").to_dict()

    logits = model(prepared(sorted((tmp_path / "images").iterdir()), whole))
    logits = logits if outputs > 1 else torch.cat([torch.zeros_like(logits), logits], 1)
    truth, scored = torch.from_numpy(masks).long(), slice(classes - outputs, None)
    options = {"num_classes": classes, "average": "none", "ignore_index": 255}
    assert column(found, "dice") == approx(tm.multiclass_f1_score(logits, truth, **options)[scored].tolist())
    assert found["iou"] == approx(tm.multiclass_jaccard_index(logits, truth, **options)[scored].mean().item())
    assert found["nll"] == approx(nn.CrossEntropyLoss(ignore_index=255)(logits, truth).item(), rel=1e-4)
    by_image = tm.multiclass_f1_score(logits, truth, multidim_average="samplewise", **options)[
        :, scored
    ].mean(1)
    assert [row["dice"] for row in found["mistakes"]] == approx(sorted(by_image.tolist()))
    assert 0 < found["pairwise_dice"] < 1 and found["best_aurc"] <= found["aurc"]
    assert (tmp_path / "report.html").read_text().count("<img") == 4 * 6


def test_the_command_writes_each_images_numbers(command, files, inputs, tmp_path):
    branchify.save(described(colour_net(1), ("age",)), tmp_path / "model.safetensors")
    data = label_file(tmp_path, ("file", "age"), files, range(60))
    start = ("evaluate", tmp_path / "model.safetensors", "--data", data)
    assert "--task" in command(*start)[2]
    assert "is also an input" in command(*start, "--predictions", data)[2]
    status, out, _ = command(*start, "--task", "regression", "--predictions", tmp_path / "out.csv")
    assert status == 0 and "RMSE" in out and "Largest errors" in out
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [float(row["label"]) for row in rows] == list(range(60))
    assert [float(row["prediction"]) for row in rows] == approx(
        colour_net(1)(inputs)[:, 0].tolist(), abs=1e-4
    )


def broken_net():
    model = colour_net()
    model[0].weight.data[0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (described(colour_net(), ("red", "green", "bleu")), {}, "does not know the class 'blue'.*bleu"),
        (described(colour_net(2), None), {}, "2 outputs and no class names"),
        (described(pixel_net()), {}, "gives classes for each pixel, and the data has classes"),
        (described(colour_net(), task=Task("regression")), {}, "gives numbers, and the data has classes"),
        (described(colour_net(), task=Task()), {"task": "regression"}, "records that it is multiclass"),
        (described(broken_net()), {}, "NaN or infinity for blue/00.png"),
        (described(colour_net()), {"risk": 5}, "0.05 is for 5%"),
        (described(colour_net()), {"novel": "absent"}, "does not exist"),
        (described(colour_net()), {"against": "absent"}, "does not exist"),
        (described(colour_net()), {"report": "report.pdf"}, "must end in .html"),
    ],
)
def test_bad_input(model, options, message, photos):
    with pytest.raises(BranchifyError, match=message):
        branchify.evaluate(model, photos, **options)
