import json

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.testing import assert_close

import branchify
from branchify import BranchifyError
from branchify.engines.onnx_files import open_onnx
from tests.evaluation.support import COLOURS, write_photo

SIZE = (3, 4, 4)


def draw(model, count):
    inputs = torch.randn(count, *SIZE) + 2 * torch.randn(count, 3, 1, 1)
    with torch.no_grad():
        return inputs, torch.multinomial(model(inputs).softmax(1), 1)[:, 0]


@pytest.fixture
def model():
    head = nn.Linear(8, 3)
    head.weight.data *= 20
    return nn.Sequential(nn.Conv2d(3, 8, 4), nn.ReLU(), nn.Flatten(), head).eval()


@pytest.fixture
def foreign(model, tmp_path):
    """As another tool would write it: an old opset, a softmax, and a name that a decision has too."""
    nodes = [
        helper.make_node("Conv", ["x", "0.weight", "0.bias"], ["label"]),
        helper.make_node("Relu", ["label"], ["b"]),
        helper.make_node("Flatten", ["b"], ["c"]),
        helper.make_node("Gemm", ["c", "3.weight", "3.bias"], ["d"], transB=1),
        helper.make_node("Softmax", ["d"], ["probs"], axis=1),
    ]
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", *shape])]
        for name, shape in (("x", SIZE), ("probs", [3]))
    ]
    weights = [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in model.state_dict().items()]
    graph = helper.make_graph(nodes, "net", *ends, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7),
        tmp_path / "m.onnx",
    )
    return tmp_path / "m.onnx"


def test_a_file_decides_as_its_module_also_when_calibrated_again(model, foreign, tmp_path):
    data, inputs, twin = [draw(model, 500)], draw(model, 200)[0], nn.Sequential(*model, nn.Softmax(1))
    first = branchify.calibrate(foreign, data, risk=0.1, out=tmp_path / "first.onnx")
    assert_close(first(inputs), branchify.calibrate(twin, data, risk=0.1)(inputs), atol=1e-3, rtol=1e-3)
    again = branchify.calibrate(tmp_path / "first.onnx", data, risk=0.2, out=tmp_path / "again.onnx")
    assert_close(again(inputs), branchify.calibrate(twin, data, risk=0.2)(inputs), atol=1e-3, rtol=1e-3)
    onnx.checker.check_model(tmp_path / "again.onnx")
    assert (
        len(onnx.load(tmp_path / "again.onnx").graph.node)
        < len(onnx.load(tmp_path / "first.onnx").graph.node) + 15
    )


def test_int8_then_early_exit_then_calibration_leave_the_graph_as_it_was_fitted(model, tmp_path):
    other = nn.Sequential(*model[:3], nn.Linear(8, 3))
    other[3].weight.data = model[3].weight.data + torch.randn(3, 8)
    stack = branchify.Stack([model, other], torch.ones(2) / 2).eval()
    quick = branchify.early_exit(stack, [draw(model, 500)[0]], max_drop=0.02)
    branchify.export(quick, tmp_path / "int8.onnx", int8=[draw(model, 800)[0]], max_drop=0.05)
    served = branchify.calibrate(
        tmp_path / "int8.onnx", [draw(model, 600)], risk=0.1, out=tmp_path / "out.onnx"
    )
    graph, inputs = onnx.load(tmp_path / "out.onnx").graph, draw(model, 300)[0]
    assert {"If", "QuantizeLinear"} <= {node.op_type for node in graph.node}
    assert [each.dims[1] for each in graph.initializer if each.name.endswith("features.weight")] == [8]
    assert served(inputs).label.equal(open_onnx(tmp_path / "int8.onnx")(inputs).argmax(1))
    assert 0.85 < served(inputs).known.float().mean() < 1


def test_the_command_records_the_classes_and_the_preprocessing(command, foreign, tmp_path):
    random = np.random.default_rng(0)
    for index in range(90):
        write_photo(tmp_path / "val" / COLOURS[index % 3] / f"{index}.png", index % 3, random)
    line = "calibrate", foreign, "--data", tmp_path / "val", "--risk", "0.99", "--out", tmp_path / "out.onnx"
    status, printed, _ = command(*line, "--input-size", "3,4,4", "--mean", "0.5", "--std", "0.1")
    assert status == 0 and "It would accept" in printed
    metadata = {
        entry.key: json.loads(entry.value) for entry in onnx.load(tmp_path / "out.onnx").metadata_props
    }
    assert (metadata["class_names"], metadata["preprocessing"]["std"]) == (sorted(COLOURS), [0.1] * 3)


@pytest.mark.parametrize(
    ("out", "message"), [(None, "with out="), ("m.onnx", "also an input"), ("m.pt", "end in")]
)
def test_a_file_needs_another_to_write(model, foreign, out, message):
    with pytest.raises(BranchifyError, match=message):
        branchify.calibrate(foreign, [draw(model, 100)], out=out and foreign.with_name(out))
