"""Outputs of any structure and kind, through `optimize` and `export`."""

import json
from collections import namedtuple
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.transforms import Normalize

import branchify
from branchify import BranchifyError
from branchify.core.info import ModelInfo
from branchify.engines.accelerate import Settings, accelerate
from branchify.engines.capture import capture
from branchify.engines.checking import Reference
from branchify.engines.interface import output_names
from branchify.engines.onnx_graph import to_onnx
from tests.support import SIGNAL, SMALL, Apply, conv_block, randomise_scales

Answer = namedtuple("Answer", "label softmax sure parts")


def answer(self, x):
    y = self.block(x)
    return Answer(y.argmax(1), y.softmax(1), y.amax((1, 2)) > 1.5, {"same": y, "again": y, "none": None})


@pytest.fixture
def per_sample():
    """A signal network with an answer for each of its 64 samples."""
    block = nn.Sequential(conv_block(2, 4, rank=1), nn.Conv1d(4, 3, 1))
    return ModelInfo(class_names=("a", "b", "c")).attach_to(
        randomise_scales(Apply(answer, block=block)).eval()
    )


@pytest.mark.parametrize("engine", ["torch", "onnxruntime", "openvino"])
def test_every_engine_keeps_the_structure_the_dtypes_and_nan(engine, per_sample):
    fast = branchify.optimize(per_sample, torch.randn(2, *SIGNAL), engine=engine)
    assert (fast.engine, fast.class_names) == (engine, ["a", "b", "c"])
    for count in (1, 2, 5):
        signals = torch.randn(count, *SIGNAL)
        assert type(fast(signals)) is Answer
        assert_close(fast(signals), per_sample(signals))
    for fault in (torch.nan, torch.inf):
        signals[0, 0, 8] = fault
        assert fast(signals).softmax[0].isnan().any()
        assert_close(fast(signals), per_sample(signals), equal_nan=True)


def test_onnx_outputs_are_named_after_the_fields(per_sample, tmp_path):
    branchify.export(per_sample, tmp_path / "m.onnx", input_size=SIGNAL)
    session, signals = onnxruntime.InferenceSession(tmp_path / "m.onnx"), torch.randn(5, *SIGNAL)
    label, softmax, sure, parts = per_sample(signals)
    expected = {"label": label, "softmax": softmax, "sure": sure}
    expected |= {"parts_same": parts["same"], "parts_again": parts["same"]}
    assert [(y.name, y.shape[0]) for y in session.get_outputs()] == [(name, "batch") for name in expected]
    found = session.run(None, {"images": signals.numpy()})
    assert_close(list(map(torch.from_numpy, found)), list(expected.values()))
    info = ModelInfo.from_dict(json.loads(session.get_modelmeta().custom_metadata_map["branchify.info"]))
    assert info == ModelInfo(class_names=("a", "b", "c"), input_size=SIGNAL)


def test_a_pt2_file_gives_a_named_tuple_as_a_dict(per_sample, tmp_path):
    branchify.export(per_sample, tmp_path / "m.pt2", input_size=SIGNAL)
    signals = torch.randn(5, *SIGNAL)
    assert_close(torch.export.load(tmp_path / "m.pt2").module()(signals), per_sample(signals)._asdict())


def test_tensors_without_a_key_are_numbered(images):
    assert output_names((images, None, [images, {3: images}])) == ["output0", "output2_0", "output2_1_3"]


def test_a_record_gives_its_logits_and_any_other_is_refused(images):
    def record(name):
        return Apply(lambda self, x: SimpleNamespace(**{name: x * 2}))

    assert_close(branchify.optimize(record("logits"), images, engine="torch")(images), images * 2)
    with pytest.raises(BranchifyError, match="returns a SimpleNamespace"):
        branchify.optimize(record("scores"), images)


class TwoInputs(nn.Module):
    def forward(self, features, offset):
        return {"moved": features + offset[:, :, None]}


def test_a_stage_may_take_several_tensors():
    example, inputs = ((torch.randn(count, 3, 4), torch.randn(count, 3)) for count in (1, 5))
    assert_close(accelerate(TwoInputs(), example, Settings("torch"))(*inputs), TwoInputs()(*inputs))
    graph = to_onnx(capture(TwoInputs(), example), ["features", "offset"], ["moved"]).graph
    assert [value.type.tensor_type.shape.dim[0].dim_param for value in graph.input] == ["batch", "batch"]


def test_a_decision_may_differ_only_at_its_threshold():
    scores = torch.tensor([[0.5, 0.2]])
    reference = Reference(Apply(lambda self, x: x >= 0.5), (scores,))
    assert reference.check(lambda x: [x > 0.5], 1e-4, "copy") == 0
    with pytest.raises(BranchifyError, match=r"differs from the model in 1 of 2 values of a torch\.bool"):
        reference.check(lambda x: [x > 0.1], 1e-4, "copy")


def checks_its_weights(self, x):
    assert self.scale.min().item() > 0
    return x / self.scale if (self.scale > 1).any() else x


def test_reading_constants_is_no_obstacle(images, tmp_path):
    scaled = Apply(checks_its_weights, scale=nn.Parameter(torch.tensor(2.0)))
    model = nn.Sequential(Normalize([0.5] * 3, [0.25] * 3), scaled, conv_block(3, 4)).eval()
    assert_close(branchify.optimize(model, images, engine="torch")(images), model(images))
    branchify.export(model, tmp_path / "m.pt2", input_size=SMALL)
    assert_close(torch.export.load(tmp_path / "m.pt2").module()(images), model(images))


def reads_the_input_through_a_view(self, x):
    peak = torch.zeros(2)
    peak[:1].copy_(x.max())
    return x / 255 if peak.sum() > 100 else x


def test_a_value_that_comes_from_the_input_is_never_taken_for_a_constant(images):
    model = nn.Sequential(Normalize([0.5] * 3, [0.25] * 3), Apply(reads_the_input_through_a_view))
    with pytest.raises(BranchifyError, match="must not read a tensor's values"):
        branchify.optimize(model, images)
