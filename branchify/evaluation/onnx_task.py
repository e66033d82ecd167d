"""What the outputs of an ONNX file mean, where the file does not say."""

from pathlib import Path

import torch
from torch import Tensor

from branchify.nn.info import ModelInfo, task_of
from branchify.nn.outputs import main_output
from branchify.nn.task import Task
from branchify.serialization.onnx_files import OnnxModel

# Operations that move or average values, and so leave probabilities as probabilities.
_CARRIERS = {
    "Identity",
    "Cast",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Concat",
    "ReduceMean",
    "Resize",
}


def task_of_onnx(model: OnnxModel, inputs: Tensor) -> Task:
    info = ModelInfo.of(model)
    if model.is_calibrated:
        is_one_tag = len(info.class_names or ()) == 1
        return Task("multilabel" if is_one_tag else "multiclass")
    if info.task is None:
        # A softmax shows in the values. A sigmoid shows only in the graph, which is slow to read.
        outputs = main_output(model(inputs))
        if torch.all((outputs >= 0) & (outputs <= 1)) and _last_operation(model.path) == "Sigmoid":
            return Task("multilabel", gives_probabilities=True)
    return task_of(model, inputs)


def _last_operation(path: Path) -> str | None:
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    makers = {name: node for node in graph.node for name in node.output}
    node = makers.get(graph.output[0].name)
    while node is not None and node.op_type in _CARRIERS:
        node = makers.get(node.input[0])
    return None if node is None else str(node.op_type)
