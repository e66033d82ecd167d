import json

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import branchify
from branchify import BranchifyError
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.nn.stack import Stack
from tests.support import SMALL, Apply, conv_block, randomise_scales, small_net


def in_onnx_runtime(path, images):
    return [
        torch.from_numpy(y) for y in onnxruntime.InferenceSession(path).run(None, {"images": images.numpy()})
    ]


def test_onnx_runs_at_any_batch_size_with_members_and_class_names(ensemble, tmp_path):
    ensemble.class_names = list("abcdefghié")
    branchify.export(randomise_scales(ensemble).train(), tmp_path / "m.onnx", members=True)
    assert ensemble.training
    for images in (torch.randn(count, *SMALL) for count in (1, 3, 7)):
        expected = [ensemble.eval()(images), ensemble(images, members=True)]
        assert_close(in_onnx_runtime(tmp_path / "m.onnx", images), expected, atol=1e-4, rtol=0)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert [(y.name, y.shape) for y in session.get_outputs()] == [
        ("logits", ["batch", 10]),
        ("members", [3, "batch", 10]),
    ]
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == ensemble.class_names
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_a_client_finds_the_range_of_16_bit_files_in_the_metadata(tmp_path):
    preprocessing = Preprocessing(SMALL, (0.5,) * 3, (0.5,) * 3, pixel_range=(100, 4095))
    branchify.export(ModelInfo(preprocessing=preprocessing).attach_to(small_net()), tmp_path / "m.onnx")
    metadata = onnxruntime.InferenceSession(tmp_path / "m.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["pixel_range"]) == [100, 4095]


def test_a_stack_in_onnx(images, tmp_path):
    stack = Stack([small_net(), small_net()], torch.tensor([0.25, 0.75])).eval()
    branchify.export(stack, tmp_path / "m.onnx", input_size=SMALL)
    assert_close(in_onnx_runtime(tmp_path / "m.onnx", images), [stack(images)], atol=1e-4, rtol=0)


def test_pt2_runs_at_any_batch_size_in_float32(ensemble, tmp_path):
    branchify.export(ensemble.bfloat16(), tmp_path / "m.pt2")
    module = torch.export.load(tmp_path / "m.pt2").module()
    for images in (torch.randn(count, *SMALL) for count in (1, 7)):
        assert_close(module(images), ensemble.float()(images))


def test_a_file_that_fails_its_check_leaves_the_earlier_one(tmp_path):
    (tmp_path / "m.pt2").write_text("earlier")
    fickle = nn.Sequential(
        conv_block(3, 4), Apply(lambda self, x: x + torch.compiler.is_exporting()), nn.Flatten()
    )
    with pytest.raises(BranchifyError, match="differs from the model"):
        branchify.export(fickle, tmp_path / "m.pt2", input_size=SMALL)
    assert (tmp_path / "m.pt2").read_text() == "earlier"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.pt", {}, "must end in .onnx or .pt2"),
        ("missing/m.onnx", {}, "a folder that exists"),
        ("m.onnx", {"members": True}, "Only an ensemble or a stack"),
        ("m.onnx", {"input_size": (1, 32, 32)}, "does not run on"),
    ],
)
def test_bad_input_is_named(name, options, message, tmp_path):
    with pytest.raises(BranchifyError, match=message):
        branchify.export(small_net(), tmp_path / name, **options)


def test_a_model_too_large_for_onnx_is_refused_at_once(tmp_path):
    with pytest.raises(BranchifyError, match="2 GB"):
        branchify.export(nn.Linear(30_000, 30_000, device="meta"), tmp_path / "m.onnx")


def test_a_missing_extra_is_named(ensemble, tmp_path, monkeypatch):
    monkeypatch.setattr("branchify.engines.onnx_graph.find_spec", lambda name: None)
    with pytest.raises(BranchifyError, match=r'pip install "\.\[onnx\]"'):
        branchify.export(ensemble, tmp_path / "m.onnx")
