"""Which images choose, which score, and what the result records about them."""

import json
import shutil

import pytest
import torch
from torch import nn

import branchify
from branchify.core.info import ModelInfo
from branchify.core.seen import SeenImages
from branchify.data.digests import digest_of
from tests.stacking.support import write
from tests.training.support import COLOURS, make_folder, train

FACTORY = f"{__name__}:by_colour"
HALVES = ("--input-size", "3,16,16", "--mean", "0.5", "--std", "0.5")
BLUE = torch.tensor([-1.0, -1, 1]).view(1, 3, 1, 1).expand(1, 3, 16, 16)


def by_colour(scale=0.0):
    """Perfect for a scale above 0."""
    model = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data = scale * torch.eye(3).flip(0)[..., None, None]
    return model.eval()


def saved(file, scale, learned=(), chose=()):
    model = by_colour(scale)
    model.class_names = list(COLOURS)
    model.preprocessing = {"input_size": (3, 16, 16), "mean": (0.5,) * 3, "std": (0.5,) * 3}
    records = (SeenImages.of(map(digest_of, files)) for files in (learned, chose))
    ModelInfo.of(model).with_changes(learned_from=next(records), chosen_by=next(records)).attach_to(model)
    branchify.save(model, file)
    return file


@pytest.fixture
def stack(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status, text, error = command("stack", *arguments, "--out", "out.safetensors", "--json")
        assert status == 0, error
        return json.loads(text), branchify.load("out.safetensors")

    return run


@pytest.mark.parametrize(("other_split", "data"), [("val", "data"), ("train", "data"), ("val", "data/test")])
def test_test_labels_choose_nothing(other_split, data, stack, tmp_path):
    files, answers = write(tmp_path / "files", [by_colour(4), by_colour(-3)]), []
    make_folder(tmp_path / "data" / other_split, 4)
    for colours in (
        COLOURS,
        dict(zip(COLOURS, [(200, 200, 40), (200, 40, 200), (40, 200, 200)], strict=True)),
    ):
        shutil.rmtree(tmp_path / "data/test", ignore_errors=True)
        make_folder(tmp_path / "data/test", 4, colours, seed=1)
        document, model = stack(FACTORY, *files, "--data", data, "--pick=best", *HALVES)
        answers.append(model(BLUE))
        assert document["scored_on"] == 12
    torch.testing.assert_close(*answers)


@pytest.mark.parametrize(
    ("each", "flags", "weights"), [(16, [], [0.5, 0.5]), (16, ["--pick=best"], [0, 1]), (17, [], [0, 1])]
)
def test_too_few_images_choose_only_if_asked_to(each, flags, weights, stack, command, tmp_path):
    make_folder(tmp_path / "data/val", each)
    make_folder(tmp_path / "data/test", 1, seed=1)
    words = FACTORY, *write(tmp_path, [by_colour(1), by_colour(2)]), "--data=data", *HALVES, *flags
    document, model = stack(*words)
    are_equal = weights == [0.5, 0.5]
    assert document["weights"] == weights and (ModelInfo.of(model).chosen_by is None) == are_equal
    assert ("at least 50 to choose on, or pass --pick best" in command("stack", *words)[1]) == are_equal


def test_evaluate_scores_the_half_that_did_not_choose_and_agrees(stack, tmp_path):
    make_folder(tmp_path / "data", 6)
    shutil.copy("data/red/0.png", "data/red/0 copy.png")
    files = write(tmp_path, [by_colour(1), by_colour(2)])
    document, _ = stack(FACTORY, *files, "--data=data", "--split=all", "--pick=best", *HALVES)
    evaluation = branchify.evaluate("out.safetensors", "data")
    (row,) = (row for row in document["candidates"] if row["name"] == document["picked"])
    assert (len(evaluation.names), evaluation.left_out) == (document["scored_on"], document["fitted_on"])
    assert document["scored_on"] + document["fitted_on"] == 19
    assert evaluation.scores()["nll"] == pytest.approx(row["nll"], abs=1e-5)


def test_images_that_a_member_saw_are_left_out_and_counted(stack, tmp_path):
    val, test = (
        sorted(make_folder(tmp_path / "data" / s, 20, seed=len(s)).glob("*/*")) for s in ("val", "test")
    )
    first = saved("first.safetensors", 1, learned=val[:3] + test[:2])
    document, _ = stack(
        first, first, saved("second.safetensors", 2, val[2:4], val + test[-1:]), "--data=data"
    )
    assert (document["fitted_on"], document["scored_on"], document["left_out"]) == (56, 57, 7)


def test_folds_are_scored_out_of_fold(stack, tmp_path):
    images = sorted(make_folder(tmp_path / "data", 4).glob("*/*"))
    (tmp_path / "folds").mkdir()
    for fold, scale in enumerate((4, 3, -2)):
        saved(f"folds/{fold}.safetensors", scale, set(images) - set(images[fold::3]))
    document, model = stack("folds", "--data", "data")
    folds = document["out_of_fold"]
    assert [(row["images"], row["accuracy"]) for row in folds["members"].values()] == [(4, 1), (4, 1), (4, 0)]
    assert (folds["accuracy"], document["scored_on"], document["left_out"]) == (pytest.approx(2 / 3), 0, 12)
    assert model.weights.tolist() == pytest.approx([1 / 3] * 3)
    with pytest.raises(branchify.BranchifyError, match="trained on"):
        branchify.evaluate(model, "data")


def test_runs_are_members_and_each_is_scored_on_its_own_fold(stack, tmp_path):
    for seed, half in enumerate("ab"):
        make_folder(tmp_path / half, 6, seed=seed)
    for run, halves in (("first", "ab"), ("second", "ba")):
        for split, half in zip(("train", "val"), halves, strict=True):
            shutil.copytree(half, f"{run}-data/{split}")
        train(f"{run}-data", run, n=1, epochs=1)
    document, model = stack("first", "second")
    expected = [branchify.evaluate(run, f"{run}-data").scores()["nll"] for run in ("first", "second")]
    assert [row["nll"] for row in document["out_of_fold"]["members"].values()] == pytest.approx(
        expected, abs=1e-4
    )
    assert len(model.members) == 2 and len(ModelInfo.of(model).learned_from) == 36


@pytest.mark.parametrize(
    ("scale", "data", "is_recorded"), [(4, True, True), (-4, True, False), (4, False, False)]
)
def test_a_guess_is_recorded_only_if_labels_bear_it_out(scale, data, is_recorded, stack, tmp_path):
    make_folder(tmp_path / "data/val", 4)
    _, model = stack(
        FACTORY, *write(tmp_path, [by_colour(scale), by_colour(2 * scale)]), *["--data=data"] * data
    )
    assert (ModelInfo.of(model).preprocessing is not None) == is_recorded


def test_saved_models_of_the_same_shapes_and_other_layers_teach_one_student(stack, tmp_path):
    make_folder(tmp_path / "data/train", 2)
    (tmp_path / "models").mkdir()
    other = branchify.load(saved("models/first.safetensors", 2))
    other[1] = nn.AdaptiveMaxPool2d(1)
    branchify.save(other, "models/second.safetensors")
    document, student = stack("models", "--data=data", "--distil=1")
    assert document["weights"] == [0.5, 0.5] and type(student[1]) is nn.AdaptiveAvgPool2d


def test_a_saved_model_in_front_is_not_left_out_unasked(command, tmp_path):
    files = [saved(tmp_path / f"{scale}.safetensors", scale) for scale in (1, 2, 3)]
    status, _, error = command("stack", *files)
    assert status == 2 and "name it twice" in error
