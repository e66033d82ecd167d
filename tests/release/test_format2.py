"""Whatever the release 2e97b32 stored opens whole. The fixtures stand for users' disks, and never change."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import branchify
from branchify import stacking
from tests.release import networks, surface
from tests.release.support import assert_includes, history
from tests.release.write_format2 import BRANCHES, RUN

FIXTURES = "format2"
EXPECTED = load_file(Path(__file__).parent / FIXTURES / "expected.safetensors")
IMAGES = EXPECTED["images"]
MODELS = ["ensemble", "predictor", "early_exit", "calibrated_early_exit", "stack", "segmenter"]
OF_THE_RUN = [f"finished/{name}" for name in ("model", "best", "checkpoint", "predictor", "stack")]


def assert_answers_as(name, model, atol=1e-5):
    output = model.eval()(IMAGES)
    fields = output._asdict() if isinstance(output, tuple) else {"output": output}
    assert fields.pop("known", torch.tensor(True)).all()  # which the release did not have
    for field, found in fields.items():
        torch.testing.assert_close(found, EXPECTED[f"{name}:{field}"], atol=atol, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS + OF_THE_RUN)
def test_a_saved_model_answers_as_it_did_and_can_be_saved_again(name):
    model = branchify.load(f"{name}.safetensors")
    assert_answers_as(name, model)
    branchify.save(model, "again.safetensors")
    assert_answers_as(name, branchify.load("again.safetensors"))


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_answers_as_it_did_and_can_be_pickled_again(name):
    model = torch.load(f"{name}.pt", weights_only=False)
    assert_answers_as(name, model)
    assert_answers_as(name, pickle.loads(pickle.dumps(model)))


@pytest.mark.parametrize(
    ("file", "name", "init"),
    [("state_dict.pth", "fresh", "fresh"), ("fitted_state_dict.pth", "ensemble", "fit")],
)
def test_a_state_dict_loads(file, name, init):
    data = torch.randn(16, *BRANCHES["input_size"]) if init == "fit" else None
    model = branchify.transform(networks.tiny(), init=init, data=data, **BRANCHES)
    model.load_state_dict(torch.load(file))
    assert_answers_as(name, model)


@pytest.mark.parametrize(
    ("file", "twin"),
    [("ensemble", "divided/model"), ("predictor", "predictor"), ("early_exit", "early_exit")],
)
def test_an_onnx_file_predicts_as_its_model(file, twin):
    found, expected = (
        list(branchify.predict(model, "data/val")) for model in (f"{file}.onnx", f"{twin}.safetensors")
    )
    assert [row.prediction for row in found] == [row.prediction for row in expected]
    assert [row.confidence for row in found] == pytest.approx([row.confidence for row in expected], abs=1e-3)
    assert len({row.prediction for row in found}) == 3


def test_pickled_results_keep_their_values():
    values = pickle.loads(Path("values.pickle").read_bytes())
    expected = json.loads(Path("values.json").read_text())
    for name in ("evaluation", "report", "comparison"):
        assert_includes(values[name].to_dict(), expected[name])
    assert_answers_as("finished/predictor", values["result"].predictor)
    assert values["decision"].probs.shape == (2, 3) and values["prediction"].prediction in (
        "blue",
        "green",
        "red",
    )
    assert values["outputs"].probs([1, 1]).shape == (60, 3)
    assert values["loss"](torch.zeros(2, 1, 3), torch.tensor([0])) == pytest.approx(2 * 1.098612)


def test_a_finished_run_scores_and_stacks_as_it_did():
    expected = json.loads(Path("values.json").read_text())
    assert_includes(branchify.evaluate("finished", "data").to_dict(), expected["evaluation"])
    assert list(branchify.evaluate("divided", "unsplit").names) == expected["divided"]
    assert_answers_as(
        "finished/stack", stacking.stack(branchify.load("finished/model.safetensors"), "finished")
    )


@pytest.mark.parametrize("run", ["interrupted", "finished"])
def test_a_run_resumes_to_the_model_that_the_release_reached(run):
    result = branchify.train(surface.TINY, "data", run, resume=True, **RUN)
    assert_answers_as("finished/model", result.model, atol=1e-3)
    assert [row["epoch"] for row in history(run)] == ["1", "2"]
    assert result.predictor is not None
