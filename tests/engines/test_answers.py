"""An engine's result and an ONNX file answer as the model that they were made from."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import branchify
from branchify import BranchifyError
from branchify.core.answer import Decision
from branchify.core.info import ModelInfo
from branchify.core.running import run_batch
from branchify.core.task import Task
from branchify.core.task_finding import task_of
from branchify.decide.exit_thresholds import fit_exits
from branchify.engines.onnx_files import open_onnx
from tests.support import Apply, UNet, randomise_scales, small_net

SIZE = (3, 8, 8)


def branched(source=None):
    source = source or small_net(classes=3)
    return randomise_scales(branchify.transform(source, n=2, input_size=SIZE, tolerance=0.2)).eval()


def calibrated(model):
    inputs = 5 * torch.randn(100, *SIZE)
    outputs = run_batch(model, inputs).logits
    labels = outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0.5).long()
    return branchify.calibrate(model, [(inputs, labels)], risk=None)


def exiting_early(ensemble):
    inputs = torch.randn(20, *SIZE)
    quick = fit_exits(ensemble, [inputs])
    quick.smaller, quick.order, quick.thresholds = None, (1, 0), (torch.inf,)
    return quick


def tiny(*last, outputs=3):
    return nn.Sequential(nn.Conv2d(3, outputs, 8), nn.Flatten(), *last).eval()


MODELS = {
    "a predictor of an ensemble": lambda: calibrated(branched()),
    "a predictor with early exit": lambda: calibrated(exiting_early(branched())),
    "a predictor of one probability": lambda: calibrated(tiny(nn.Sigmoid(), outputs=1)),
    "a sigmoid that is written out": lambda: tiny(Apply(lambda _, x: 1 / (1 + (-x).exp()))),
    "masks in a dict": lambda: branched(UNet(auxiliary=True)),
}


@pytest.mark.parametrize("in_a_file", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_the_task_logits_members_and_decisions_are_the_models(kind, in_a_file, tmp_path):
    model, inputs = MODELS[kind](), torch.randn(5, *SIZE)
    expected = run_batch(model, inputs, task := task_of(model, inputs))
    if in_a_file:
        branchify.export(model, tmp_path / "m.onnx", members=expected.members is not None, input_size=SIZE)
    fast = open_onnx(tmp_path / "m.onnx") if in_a_file else branchify.optimize(model, inputs, engine="torch")
    assert task_of(fast, inputs) == task
    assert ModelInfo.of(fast).calibration == ModelInfo.of(model).calibration
    found = run_batch(fast, inputs, task)._replace(features=expected.features)  # which only some give
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert_close(fast(inputs), model(inputs), atol=1e-4, rtol=1e-4)


def test_a_predictors_files_give_the_decision_first_and_then_the_logits(tmp_path):
    predictor, inputs = calibrated(tiny()), torch.randn(5, *SIZE)
    for name in ("m.onnx", "m.pt2"):
        branchify.export(predictor, tmp_path / name, input_size=SIZE)
    outputs = onnxruntime.InferenceSession(tmp_path / "m.onnx").get_outputs()
    assert [output.name for output in outputs] == [*Decision._fields, "logits"]
    expected = predictor(inputs)._asdict() | {"logits": predictor.model(inputs)}
    assert_close(torch.export.load(tmp_path / "m.pt2").module()(inputs), expected)


def test_a_predictor_may_rule_a_class_out():
    predictor = calibrated(tiny(Apply(lambda _, x: x + torch.tensor([0, 0, -torch.inf]))))
    inputs = torch.randn(5, *SIZE)
    fast = branchify.optimize(predictor, inputs, engine="torch")
    assert_close(fast(inputs), predictor(inputs), atol=1e-4, rtol=1e-4)


def test_thresholds_are_not_written_for_another_size(tmp_path):
    with pytest.raises(BranchifyError, match="hold for inputs of 3x8x8 alone"):
        branchify.export(calibrated(branched()), tmp_path / "m.pt2", input_size=(3, 16, 16))


def test_an_optimized_module_is_not_asked_for_its_task_and_can_be_calibrated(tmp_path):
    model, inputs = tiny(outputs=1), torch.randn(5, *SIZE)
    fast = branchify.optimize(model, inputs, engine="torch")
    assert task_of(fast, inputs, "regression") == Task("regression")
    torch.manual_seed(1)
    predictor = calibrated(fast)
    torch.manual_seed(1)
    assert_close(predictor(inputs), calibrated(model)(inputs), atol=1e-3, rtol=1e-3)
    with pytest.raises(BranchifyError, match="calibrate before you optimize"):
        branchify.export(predictor, tmp_path / "m.pt2")
