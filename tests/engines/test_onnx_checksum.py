import onnx
import pytest
import torch

import branchify
from branchify import BranchifyError
from branchify.engines.onnx_files import open_onnx


def test_a_damaged_file_is_refused_and_one_that_a_tool_has_edited_is_not(tmp_path):
    model, x = torch.nn.Conv2d(3, 4, 3).eval(), torch.randn(2, 3, 8, 8)
    branchify.export(model, file := tmp_path / "model.onnx", input_size=(3, 8, 8))
    content, graph = file.read_bytes(), onnx.load(file)
    onnx.checker.check_model(file)

    weight = model.weight.detach().numpy().tobytes()
    file.write_bytes(content.replace(weight, bytes(len(weight))))
    with pytest.raises(BranchifyError, match="checksum"):
        open_onnx(file)

    graph.metadata_props.add(key="owner", value="a team")
    onnx.save(graph, file)
    torch.testing.assert_close(open_onnx(file)(x), model(x))
