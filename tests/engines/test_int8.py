import json

import onnx
import pytest
import torch
from torch import nn

import branchify
from branchify import BranchifyError
from branchify.core.info import ModelInfo
from branchify.core.task import Task
from branchify.engines.int8 import Quantizer
from branchify.engines.onnx_engines import OnnxRuntime
from tests.support import conv_block

SIZE = (3, 8, 8)


@pytest.fixture
def model():
    network = nn.Sequential(
        conv_block(3, 16), nn.Conv2d(16, 16, 3, 2, groups=2), nn.Flatten(), nn.Linear(144, 4)
    )
    return ModelInfo(input_size=SIZE, task=Task()).attach_to(network).eval()


@pytest.fixture
def data(model):
    """Labelled by the model, but for every tenth input."""
    inputs = torch.randn(200, *SIZE)
    labels = model(inputs).argmax(1)
    labels[::10] = (labels[::10] + 1) % 4
    return inputs, labels


def batches(*tensors):
    return zip(*(tensor.split(32) for tensor in tensors), strict=True)


def share(flags):
    return pytest.approx(flags.double().mean().item())


@pytest.mark.filterwarnings("ignore:With INT8")
def test_optimize_reports_the_change_on_the_inputs_that_set_no_range(model, data):
    fast = branchify.optimize(model, data[0][:2], int8=batches(*data))
    inputs, labels = (tensor[100:] for tensor in data)
    before, after = model(inputs), fast(inputs)
    assert set(fast.milliseconds) == {"onnxruntime", "openvino"}
    assert (fast.int8.inputs, fast.int8.float_accuracy) == (100, 0.9)
    assert fast.int8.accuracy == share(after.argmax(1) == labels)
    assert fast.int8.agreement == share(after.argmax(1) == before.argmax(1))
    assert 1e-4 < fast.int8.error < 0.1 and "accuracy goes from 90.0%" in repr(fast)


@pytest.mark.filterwarnings("ignore:With INT8")
def test_an_exported_file_has_8_bit_weights_and_says_what_they_cost(model, data, tmp_path):
    error = branchify.export(model, tmp_path / "m.onnx", int8=data[0].split(32))
    file = onnx.load(tmp_path / "m.onnx")
    assert {w.data_type for w in file.graph.initializer if len(w.dims) == 4} == {onnx.TensorProto.INT8}
    (after,), before = OnnxRuntime(file.SerializeToString())(data[0][100:]), model(data[0][100:])
    assert error == pytest.approx(((after - before).abs().max() / before.abs().max()).item(), rel=0.01)
    metadata = {entry.key: entry.value for entry in file.metadata_props}
    assert json.loads(metadata["task"])["kind"] == "multiclass"
    change = json.loads(metadata["int8"])
    assert change["accuracy"] is None and change["agreement"] == share(after.argmax(1) == before.argmax(1))


def test_a_large_loss_is_a_warning(model, data):
    with pytest.warns(UserWarning, match="0.0% of predictions stay the same; accuracy goes from 90.0% to"):
        Quantizer(model, batches(*data), SIZE).change(lambda x: -model(x))


def test_ignored_pixels_do_not_count():
    model = ModelInfo(task=Task(ignore_index=255)).attach_to(nn.Conv2d(3, 4, 1))
    inputs = torch.randn(4, *SIZE)
    masks = model(inputs).argmax(1)
    masks[:, :4] = 255
    assert Quantizer(model, [(inputs, masks)], SIZE).change(model).accuracy == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"int8": True}, "Expected batches"),
        ({"int8": [torch.zeros(1, *SIZE)]}, "others to check"),
        ({"int8": [torch.zeros(4, 3, 9, 9)]}, "normalised inputs of 3x8x8"),
        ({"int8": [torch.zeros(4, *SIZE, dtype=torch.uint8)]}, "in torch.uint8"),
        ({"int8": [torch.full((4, *SIZE), torch.nan)]}, "finite"),
        ({"int8": [torch.zeros(4, *SIZE)], "engine": "torch"}, "not with torch"),
        ({"int8": [torch.zeros(4, *SIZE)], "compile": True}, "not with compile=True"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(BranchifyError, match=message):
        branchify.optimize(model, torch.zeros(1, *SIZE), **options)


def test_a_predictors_promises_are_not_carried_into_int8(model, data, tmp_path):
    predictor = branchify.calibrate(model, batches(*data), risk=0.3)
    with pytest.raises(BranchifyError, match="would not hold with INT8"):
        branchify.export(predictor, tmp_path / "m.onnx", int8=batches(*data))
