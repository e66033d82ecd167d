"""Whatever the release d39fb15 stored opens whole. The fixtures stand for users' disks, and never change."""

import copy
import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import branchify
from branchify import stacking
from tests.release import networks, surface
from tests.release.support import assert_includes, history

FIXTURES = "format1"
EXPECTED = load_file(Path(__file__).parent / FIXTURES / "expected.safetensors")
IMAGES = EXPECTED["images"]
RUN = {"groups": (1, 2), "epochs": 2, "batch_size": 4, "lr": 0.02, "snapshots": 2}


def assert_predicts_as(name, model):
    torch.testing.assert_close(model.eval()(IMAGES), EXPECTED[name], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", [name for name in EXPECTED if "." in name])
def test_a_model_predicts_as_it_did_and_can_be_copied_saved_and_trained(name):
    source = networks.OwnNet() if name.startswith("own") else None
    model = torch.load(name, weights_only=False) if name.endswith(".pt") else branchify.load(name, source)
    assert_predicts_as(name, model)
    assert_predicts_as(name, copy.deepcopy(model))
    branchify.save(model, "again.safetensors")
    assert_predicts_as(name, branchify.load("again.safetensors", source))
    if isinstance(model, branchify.Ensemble):
        assert model.num_classes == 3 and "2 branches from" in str(model.plan)
        assert model(IMAGES, members=True).shape == (2, 2, 3)
    model.train()(IMAGES).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_pickled_results_keep_their_values():
    values, expected = (
        pickle.loads(Path("values.pickle").read_bytes()),
        json.loads(Path("values.json").read_text()),
    )
    evaluation, comparison = values["result"].evaluation, values["comparison"]
    found = {
        "evaluation": evaluation.to_dict(),
        "report": values["report"].to_dict(),
        "loss": values["loss"](evaluation.member_logits, evaluation.labels).item(),
        "comparison": comparison.to_dict(),
    }
    assert_includes(found, expected)
    assert_predicts_as("finished/model.safetensors", values["result"].model)
    assert values["report"].plan == values["result"].model.plan
    assert "MACs" in str(values["report"]) and "Evaluation(" in repr(values["result"])
    torch.testing.assert_close(values["outputs"].probs([1, 3])[:2].float(), EXPECTED["stack.pt"].exp())
    for file, (modified, _) in comparison._checkpoints._stamps.items():
        os.utime(file, ns=(modified, modified))  # git does not keep the times of files
    torch.testing.assert_close(
        comparison.build("stack-equal")(IMAGES).exp(), values["outputs"].probs([1, 1])[:2].float()
    )
    for loss in (1.0, 0.5):
        values["collector"].step(loss)
    assert stacking.recorded_losses("collected") == [0.5]


def test_a_finished_run_scores_and_stacks_as_it_did():
    model = branchify.load("finished/model.safetensors")
    assert model.class_names == ["blue", "green", "red"] and model.preprocessing["input_size"] == (3, 16, 16)
    scores = branchify.evaluate("finished", "data").to_dict()
    assert scores["nll"] == pytest.approx(float(history("finished")[-1]["nll"]), abs=1e-5)
    assert_predicts_as("snapshots", stacking.average(model, "finished"))
    assert_predicts_as("finished/stack.safetensors", stacking.stack(model, "finished"))


@pytest.mark.parametrize("run", ["interrupted", "finished"])
def test_a_run_resumes_to_the_model_that_the_release_reached(run):
    before = history(run)
    result = branchify.train(surface.TINY, "data", run, resume=True, **RUN)
    torch.testing.assert_close(
        result.model(IMAGES), EXPECTED["finished/model.safetensors"], atol=1e-3, rtol=0
    )
    assert [row["epoch"] for row in history(run)] == ["1", "2"]
    assert history(run)[0].items() >= before[0].items()
    assert len(stacking.recorded_losses(run)) == 2
