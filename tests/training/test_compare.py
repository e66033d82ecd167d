"""`compare` names the model to use, and its report shows why."""

import re

import pytest
import torch

import branchify
from branchify import BranchifyError
from branchify.metrics.evaluation import Evaluation, compare
from branchify.workflows.train.recommendation import recommend
from branchify.workflows.train.steps.trainer import Trainer
from tests.training.support import make_folder, make_masks, tiny_net, tiny_unet, train


def scored(wrong, margin=1.0):
    """Of 1,000 images of class 0, some get the other class."""
    logits = torch.tensor([margin, 0.0]).repeat(1, 1000, 1)
    logits[0, wrong] = torch.tensor([0, 1.0])
    return Evaluation("val", ("a", "b"), (), torch.zeros(1000).long(), logits)


@pytest.mark.parametrize(
    ("better", "worse", "words"),
    [
        (scored(slice(10)), scored(slice(-40, None), margin=3), "accuracy is clearly better"),
        (scored(slice(22), margin=3), scored(slice(-20, None)), "NLL is clearly lower"),
        (scored(slice(20)), scored(slice(-22, None)), "may be chance"),
    ],
)
def test_accuracy_decides_then_the_nll_then_whichever_is_ahead(better, worse, words):
    for first, second, choice in (better, worse, "ensemble"), (worse, better, "plain"):
        advice = recommend(compare(first, second))
        assert advice.choice == choice and words in advice.reason


def test_a_tie_goes_to_the_plain_model():
    assert recommend(compare(scored(slice(20)), scored(slice(-20, None)))).choice == "plain"


def test_either_model_is_ready_to_use_and_the_report_names_one(tmp_path):
    make_folder(tmp_path / "data/train", 8)
    make_folder(tmp_path / "data/val", 40, seed=1)
    run = tmp_path / "run"
    result = train(tmp_path / "data", run, epochs=1, compare=True)
    advice, page = result.recommendation, (run / "comparison.html").read_text("utf-8")
    assert advice.sentence(run if advice.choice == "ensemble" else run / "plain") in page
    assert "Against the other" in page and result.to_dict()["recommendation"]["choice"] == advice.choice
    assert all(isinstance(branchify.load(each), branchify.Predictor) for each in (run, run / "plain"))

    assert train(tmp_path / "data", run, epochs=0, overwrite=True).recommendation is None
    assert not (run / "comparison.html").exists()


def test_a_model_that_fell_behind_its_start_is_named_wherever_it_gets_in_the_way(tmp_path, monkeypatch):
    data, run = tmp_path / "data", tmp_path / "run"
    make_folder(data / "train", 8)
    make_folder(data / "val", 40, seed=1)
    monkeypatch.setattr(Trainer, "fell_behind", property(lambda trainer: trainer.model.plan.n == 1))
    result = train(data, run, tiny_net(), pretrained=True, epochs=1, compare=True)
    assert (result.fell_behind, result.plain_fell_behind) == (False, True)
    for text in result.verdict, (run / "comparison.html").read_text("utf-8"):
        assert "left the plain model worse than at the start" in text

    cause = re.escape(f"chose the epoch or weights of {run / 'plain'}")
    with pytest.raises(BranchifyError, match=cause):
        branchify.evaluate(run, data, against=run / "plain")
    with pytest.raises(BranchifyError, match=rf"{cause}.*Give other images\.$"):  # there is no test split
        branchify.deploy([run, run / "plain"], data, tmp_path / "model.onnx")


def test_a_report_shows_masks_and_leaves_the_users_own_file(tmp_path):
    data, run = make_masks(tmp_path / "data", 20), tmp_path / "run"
    train(data, run, tiny_unet(), epochs=1, compare=True)
    assert "Uncertainty" in (run / "comparison.html").read_text("utf-8")
    (run / "comparison.html").write_text("mine")
    with pytest.warns(UserWarning, match="no report is written"):
        train(data, run, tiny_unet(), epochs=0, compare=True, overwrite=True)
    assert (run / "comparison.html").read_text() == "mine"
