import json

import onnx
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn

import branchify
from branchify import BranchifyError
from branchify.core.info import ModelInfo
from branchify.core.task import Task
from branchify.engines.int8 import Quantizer
from branchify.engines.onnx_engines import OnnxRuntime
from tests.support import Apply, conv_block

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


def test_optimize_reports_the_change_on_the_inputs_that_set_no_range(model, data):
    fast = branchify.optimize(model, data[0][:2], int8=batches(*data), max_drop=0.1)
    inputs, labels = (tensor[100:] for tensor in data)
    before, after = model(inputs), fast(inputs)
    assert set(fast.milliseconds) == {"onnxruntime", "openvino"}
    assert (fast.int8.inputs, fast.int8.float_accuracy) == (100, 0.9)
    assert fast.int8.accuracy == share(after.argmax(1) == labels)
    assert fast.int8.agreement == share(after.argmax(1) == before.argmax(1))
    assert 1e-4 < fast.int8.error < 0.1 and "accuracy goes from 90.0%" in repr(fast)


def test_an_exported_file_has_8_bit_weights_and_says_what_they_cost(model, data, tmp_path):
    error = branchify.export(model, tmp_path / "m.onnx", int8=data[0].split(32), max_drop=0.1)
    file = onnx.load(tmp_path / "m.onnx")
    assert {w.data_type for w in file.graph.initializer if len(w.dims) == 4} == {onnx.TensorProto.INT8}
    (after,), before = OnnxRuntime(file.SerializeToString())(data[0][100:]), model(data[0][100:])
    assert error == pytest.approx(((after - before).abs().max() / before.abs().max()).item(), rel=0.01)
    metadata = {entry.key: entry.value for entry in file.metadata_props}
    assert json.loads(metadata["task"])["kind"] == "multiclass"
    change = json.loads(metadata["int8"])
    assert change["accuracy"] is None and change["agreement"] == share(after.argmax(1) == before.argmax(1))


def test_a_file_that_loses_too_much_is_not_written(tmp_path):
    """The second channel is the answer, and the first takes all of the 8 bits."""
    model = nn.Sequential(*(nn.Conv2d(2, 2, 1, bias=False) for _ in range(2)), nn.Flatten())
    model[0].weight.data = torch.tensor([[1000.0, 0], [0, 1]]).view(2, 2, 1, 1)
    model[1].weight.data = torch.tensor([[0.0, -1], [0, 1]]).view(2, 2, 1, 1)
    labels = torch.arange(64) % 2
    inputs = torch.stack([torch.randn(64), labels - 0.5], 1).view(64, 2, 1, 1)
    with pytest.raises(BranchifyError, match=r"accuracy worse by 0\.500 on 32 inputs"):
        branchify.export(model, tmp_path / "m.onnx", input_size=(2, 1, 1), int8=[(inputs, labels)])
    assert not list(tmp_path.iterdir())


def change_by(damage, inputs, labels=None, task=None, max_drop=10):
    """Of a model that gives its inputs. The first half sets the ranges."""
    model = ModelInfo(task=task).attach_to(nn.Identity())
    quantizer = Quantizer(model, [(inputs, labels)], inputs.shape[1:], max_drop)
    return quantizer.checked_change(Apply(lambda _, x: damage(x)))


def test_masks_are_judged_by_dice_so_that_a_small_object_counts():
    masks = torch.zeros(4, 16, 16, dtype=torch.long)
    masks[:, 8, 8] = 1
    logits = torch.stack([0.5 - masks, masks - 0.5], 1)
    for labels in (masks, masks[:, None].byte(), None):
        change = change_by(lambda x: torch.stack([x[:, 0].abs(), -x[:, 1].abs()], 1), logits, labels)
        assert (change.score, change.agreement) == ("dice", 255 / 256)
        assert change.drop == pytest.approx(1 - (2 * 255 / 511 + 0) / 2)


def test_numbers_are_judged_by_how_much_their_error_grows():
    values = torch.randn(40, 1)
    assert change_by(lambda x: x + 0.1, values, values[:, 0] - 0.5).drop == pytest.approx(0.2, abs=1e-5)
    assert change_by(lambda x: x + 0.1, values).drop == pytest.approx(
        0.1 / values[20:].std(correction=0).item(), abs=1e-5
    )


def test_tags_are_judged_by_their_average_precision():
    logits = torch.randn(60, 3)
    tags = (logits > 0).float()
    change = change_by(lambda x: x.roll(1, 1), logits, tags)
    assert change.drop == pytest.approx(1 - average_precision_score(tags[30:], logits[30:].roll(1, 1)))


@pytest.mark.parametrize(("labelled", "most"), [(True, 1), (False, 5)])
def test_a_point_may_be_lost_and_without_labels_five_answers_in_a_hundred_may_change(labelled, most):
    logits = torch.randn(200, 4)

    def with_changed(count):
        labels = logits.argmax(1) if labelled else None
        return change_by(lambda x: torch.cat([-x[:count], x[count:]]), logits, labels, max_drop=0.01)

    assert with_changed(most).drop == pytest.approx(most / 100)
    with pytest.raises(BranchifyError, match=r"max_drop=0\.01 allows"):
        with_changed(most + 1)


def test_ignored_pixels_do_not_count():
    logits = torch.randn(4, *SIZE)
    masks = logits.argmax(1)
    masks[:, :4] = 255
    assert change_by(torch.clone, logits, masks, Task(ignore_index=255)).accuracy == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"int8": True}, "Expected batches"),
        ({"int8": [torch.zeros(4, *SIZE)], "max_drop": -1}, "max_drop"),
        ({"int8": [torch.zeros(1, *SIZE)]}, "others to check"),
        ({"int8": [torch.zeros(4, 3, 9, 9)]}, "normalised inputs of 3x8x8"),
        ({"int8": [torch.zeros(4, *SIZE, dtype=torch.uint8)]}, "in torch.uint8"),
        ({"int8": [torch.full((4, *SIZE), torch.nan)]}, "NaN or infinity"),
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
