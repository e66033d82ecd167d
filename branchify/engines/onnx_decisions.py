"""Calibrate any ONNX classifier: read its features, and then append the decisions to that very graph."""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper, version_converter

from branchify.core.answer import Decision
from branchify.core.info import ModelInfo, input_size_of
from branchify.core.running import run_batch
from branchify.engines.capture import capture, ordinary_modes
from branchify.engines.checking import TOLERANCES, Reference
from branchify.engines.onnx_checksum import sealed
from branchify.engines.onnx_engines import OnnxRuntime
from branchify.engines.onnx_files import FEATURES, INFO_KEY, metadata_of, open_onnx
from branchify.engines.onnx_graph import to_onnx
from branchify.engines.served import Deciding
from branchify.errors import BranchifyError, summarise
from branchify.nn.predictor import Predictor

_LAYERS = ("Gemm", "MatMul", "Conv")
_READS_NO_VALUES = ("Shape", "Size")


class UndecidedGraph:
    """An ONNX file without any earlier decisions. `model` runs it, and gives its features too."""

    def __init__(self, path: Path) -> None:
        given = open_onnx(path)
        if given.has_only_scaled_logits:
            raise BranchifyError(
                f"{path} holds decisions, and not the logits that they came from. Export its model again."
            )
        self._path, self._graph = path, onnx.load(path)
        _keep_only_logits(self._graph.graph)
        _add_features(self._graph.graph)
        model = open_onnx(path, self._graph.SerializeToString())
        self.model = ModelInfo.of(given).with_changes(calibration=None).attach_to(model)

    def with_decisions(self, predictor: Predictor) -> bytes:
        """The file's content, checked against a predictor that was fitted on `model`."""
        size = input_size_of(predictor)
        with ordinary_modes(torch.device("cpu")):
            images = torch.randn(3, *size, generator=torch.Generator().manual_seed(0))
            answer = run_batch(self.model, images)
            read = [answer.features] if predictor.reads_features and answer.features is not None else []
            deciding = Deciding(predictor), (answer.logits, *read)
            reference, after = Reference(*deciding), to_onnx(capture(*deciding))
            reference.check(OnnxRuntime(after.SerializeToString()), TOLERANCES[torch.float32], "decision")
        whole = self._followed_by(after)
        noted = {entry.key: entry.value for entry in whole.metadata_props if entry.key != INFO_KEY}
        helper.set_model_props(whole, noted | metadata_of(ModelInfo.of(predictor), size))
        content = whole.SerializeToString()
        written = run_batch(open_onnx(self._path, content), images).logits
        if (written - answer.logits).abs().max() > 1e-3 * answer.logits.abs().max():
            raise BranchifyError(f"With the decisions, {self._path} gives other logits. Export it again.")
        return sealed(content)

    def _followed_by(self, after: ModelProto) -> ModelProto:
        whole, opset = deepcopy(self._graph), max(_opset(self._graph), _opset(after))
        try:
            whole, after = (
                part if _opset(part) == opset else version_converter.convert_version(part, opset)
                for part in (whole, after)
            )
        except (RuntimeError, version_converter.ConvertError) as error:
            raise BranchifyError(
                f"{self._path} cannot be brought to opset {opset} ({summarise(error)}). Export it with that."
            ) from error
        whole.ir_version = max(whole.ir_version, after.ir_version)
        graph, tail = whole.graph, onnx.compose.add_prefix(after, "decide/").graph
        graph.initializer.append(numpy_helper.from_array(torch.tensor([0, -1]).numpy(), "decide/as_rows"))
        for name, given in zip(("logits", FEATURES), tail.input, strict=False):
            graph.node.append(helper.make_node("Reshape", [name, "decide/as_rows"], [given.name]))
        graph.node.extend(tail.node)
        graph.initializer.extend(tail.initializer)
        for value, name in zip(tail.output, Decision._fields, strict=True):
            graph.node.append(helper.make_node("Identity", [value.name], [name]))
            value.name = name
        _set_outputs(graph, [*tail.output, *(value for value in graph.output if value.name != FEATURES)])
        return whole


def _opset(model: ModelProto) -> int:
    return next(int(each.version) for each in model.opset_import if each.domain in ("", "ai.onnx"))


def _keep_only_logits(graph: GraphProto) -> None:
    """And the members'. The main output is called `logits`, and no tensor what a decision is."""
    outputs = {value.name: value for value in graph.output}
    main = next(name for name in ("logits", "out", *outputs) if name in outputs)
    _set_outputs(graph, [outputs[name] for name in (main, "members") if name in outputs])
    _rename(graph, {name: f"model/{name}" for name in ("logits", *Decision._fields)} | {main: "logits"})


def _add_features(graph: GraphProto) -> None:
    """What `core.features` reads from a module. The stages inside an `If` do not see every input."""
    rows = []
    for index, layer in enumerate(_classifiers(graph)):
        read = layer.input[0]
        if layer.op_type == "Conv":
            graph.node.append(
                helper.make_node("GlobalAveragePool", [read], [read := f"{FEATURES}/mean{index}"])
            )
        rows.append(f"{FEATURES}/{index}")
        graph.node.append(helper.make_node("Flatten", [read], rows[-1:]))
    if rows:
        graph.node.append(helper.make_node("Concat", rows, [FEATURES], axis=1))
        graph.output.append(helper.make_tensor_value_info(FEATURES, onnx.TensorProto.FLOAT, [None, None]))


def _classifiers(graph: GraphProto) -> list[NodeProto]:
    """The layers nearest the output that have a row of weights for each class."""
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:  # a weight may be quantized, transposed, or shared through a Reshape
        if node.input and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
    axes = graph.output[0].type.tensor_type.shape.dim
    classes = axes[1].dim_value if len(axes) > 1 else len(axes)  # 0 where the file does not say
    needed, found = {graph.output[-1].name}, []
    for node in reversed(graph.node):
        if not needed.intersection(node.output) or node.op_type in _READS_NO_VALUES:
            continue
        if node.op_type not in _LAYERS or node.input[1] not in shapes:
            needed.update(_read_by(node))
        elif not classes or classes in shapes[node.input[1]][: 1 if node.op_type == "Conv" else 2]:
            found.append(node)
    return found[::-1]


def _set_outputs(graph: GraphProto, outputs: list[onnx.ValueInfoProto]) -> None:
    """Drops whatever they do not need."""
    outputs, nodes = deepcopy(outputs), []
    needed = {value.name for value in (*outputs, *graph.input)}
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(_read_by(node), node.output)
            nodes.append(node)
    for field in (graph.initializer, graph.value_info):
        for index in reversed(range(len(field))):
            if field[index].name not in needed:
                del field[index]
    for field, values in ((graph.node, nodes[::-1]), (graph.output, outputs)):
        del field[:]
        field.extend(values)


def _read_by(node: NodeProto) -> Iterator[str]:
    yield from node.input
    yield from (name for graph in _graphs_in(node) for inner in graph.node for name in _read_by(inner))


def _rename(graph: GraphProto, names: dict[str, str]) -> None:
    for value in (*graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for field in (node.input, node.output):
            field[:] = [names.get(name, name) for name in field]
        for inner in _graphs_in(node):
            _rename(inner, names)


def _graphs_in(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]
