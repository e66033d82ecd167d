"""Early exit as one ONNX graph: each later stage sits in an `If`, and sees only the rows still in doubt."""

from collections.abc import Sequence
from copy import deepcopy
from hashlib import sha256
from itertools import chain
from math import prod

import numpy as np
import onnx
import torch
from onnx import GraphProto, ModelProto, helper, numpy_helper
from torch import Tensor, nn

from branchify.engines.capture import capture
from branchify.engines.checking import TOLERANCES, Reference
from branchify.engines.int8 import Quantizer
from branchify.engines.onnx_engines import OnnxRuntime
from branchify.engines.onnx_graph import to_onnx
from branchify.engines.staged import Part, Stages
from branchify.nn.early_exit import EarlyExit, margin

_FEWEST_SHARED_VALUES = 32  # fewer take less room than the node that would fetch them


def staged_onnx(
    model: nn.Module, example: Tensor, output_names: Sequence[str], quantizer: Quantizer | None = None
) -> tuple[ModelProto, EarlyExit]:
    """The graph, and the model with the thresholds that are in it. For INT8 those are fitted again."""
    stages = Stages(model, example)
    parts = _converted_stages(stages, quantizer)
    if quantizer and not stages.refit([OnnxRuntime(part.SerializeToString()) for part in parts], quantizer):
        stages = Stages(stages.quick, example)
        parts = _converted_stages(stages, quantizer)
    parts = [onnx.compose.add_prefix(part, f"stage{position}/") for position, part in enumerate(parts)]
    graphs = [part.graph for part in parts]
    for position, graph in enumerate(graphs[1:], 1):
        _rename_batch(graph, f"in_doubt{position}")
    _share_weights(graphs)
    features = [graphs[0].output.pop().name] if stages.has_features else []
    margins = to_onnx(capture(_Margin(stages.quick), (torch.ones(1, stages.quick.classes),)))
    graph = _nested(graphs, margins, stages.quick.thresholds)
    if stages.deciding:
        parts.append(onnx.compose.add_prefix(_converted(stages.deciding), "decide/"))
        _continue_with(graph, parts[-1].graph, features)
    _name_the_ends(graph, output_names)

    versions = {opset.domain: opset for part in parts for opset in part.opset_import}
    whole = helper.make_model(graph, opset_imports=list(versions.values()), ir_version=parts[0].ir_version)
    return whole, stages.quick


def _converted_stages(stages: Stages, quantizer: Quantizer | None) -> list[ModelProto]:
    parts = list(map(_converted, stages.parts))
    if quantizer is None:
        return parts
    pairs = zip(parts, stages.quantizers(quantizer), strict=True)
    return [onnx.load_from_string(quantize(part.SerializeToString())) for part, quantize in pairs]


def _converted(part: Part) -> ModelProto:
    """Each stage is checked alone, since the inputs that check the whole file may never reach it."""
    reference, program = Reference(*part), capture(*part)
    reference.cover(program)
    converted = to_onnx(program)
    reference.check(OnnxRuntime(converted.SerializeToString()), TOLERANCES[torch.float32], "exported stage")
    return converted


def _share_weights(stages: Sequence[GraphProto]) -> None:
    """A later stage sees the tensors of those around it, so it need not hold the same ones again.

    It reads them through a Reshape that changes nothing. ONNX Runtime folds that into a constant of the
    stage's own as it loads the file, and gives its fastest layout only to convs with such weights.
    """
    earlier: dict[tuple[object, ...], str] = {}
    for graph in stages:
        own, nodes = {}, list(graph.node)
        del graph.node[:]
        for index in reversed(range(len(graph.initializer))):
            tensor = graph.initializer[index]
            content = tensor.data_type, *tensor.dims, sha256(numpy_helper.to_array(tensor).tobytes()).digest()
            if content not in earlier or prod(tensor.dims) < _FEWEST_SHARED_VALUES:
                own[content] = tensor.name
                continue
            shape = numpy_helper.from_array(np.array(tensor.dims, np.int64), f"{tensor.name}/shape")
            graph.node.append(helper.make_node("Reshape", [earlier[content], shape.name], [tensor.name]))
            graph.initializer[index].CopyFrom(shape)
        graph.node.extend(nodes)
        earlier |= own


def _rename_batch(graph: GraphProto, name: str) -> None:
    """Engines take axes of one name to be of one length, and a later stage has fewer rows."""
    for value in chain(graph.input, graph.output, graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param:
                axis.dim_param = axis.dim_param.replace("batch", name)


def _nested(stages: Sequence[GraphProto], margins: ModelProto, thresholds: Sequence[float]) -> GraphProto:
    """The first stage, changed in place so that it runs the others and has the answer as its one output."""
    graph, *later = stages
    if not later:
        return graph
    answer, *carried = graph.output
    in_doubt = _add_doubt(graph, answer.name, margins, thresholds[0])
    found, rows, count, is_needed, improved, kept, final = (
        f"{answer.name}/{name}" for name in ("found", "rows", "count", "needed", "improved", "kept", "final")
    )

    def like_answer(name: str) -> onnx.ValueInfoProto:
        return helper.make_value_info(name, answer.type)

    rest = _nested(later, margins, thresholds[1:])
    gathers = [
        helper.make_node("GatherND", [value.name, rows], [given.name])
        for value, given in zip(carried, rest.input, strict=True)
    ]
    scatter = helper.make_node("ScatterND", [answer.name, rows, rest.output[0].name], [improved])
    go_on = helper.make_graph(
        [*gathers, *rest.node, scatter],
        improved,
        inputs=[],
        outputs=[like_answer(improved)],
        initializer=rest.initializer,
        value_info=[*rest.input, *rest.value_info, *rest.output],
    )
    stop = helper.make_graph(
        [helper.make_node("Identity", [answer.name], [kept])], kept, [], [like_answer(kept)]
    )
    graph.node.extend(
        [
            helper.make_node("NonZero", [in_doubt], [found]),
            helper.make_node("Transpose", [found], [rows]),
            helper.make_node("Size", [rows], [count]),
            helper.make_node("Cast", [count], [is_needed], to=onnx.TensorProto.BOOL),
            helper.make_node("If", [is_needed], [final], then_branch=go_on, else_branch=stop),
        ]
    )
    _set_outputs(graph, [like_answer(final)])
    return graph


class _Margin(nn.Module):
    """It is no output of a stage: as a small gap between large logits, it would fail the stage's check."""

    def __init__(self, quick: EarlyExit) -> None:
        super().__init__()
        self.task = quick.built_for()

    def forward(self, answers: Tensor) -> Tensor:
        return margin(self.task.logits(answers))


def _add_doubt(graph: GraphProto, answer: str, margins: ModelProto, threshold: float) -> str:
    own = onnx.compose.add_prefix(margins, f"{answer}/margin/").graph
    least, is_settled, in_doubt = (f"{answer}/{name}" for name in ("threshold", "settled", "in_doubt"))
    graph.initializer.extend([*own.initializer, numpy_helper.from_array(np.array(threshold, "f"), least)])
    graph.node.extend(
        [
            helper.make_node("Identity", [answer], [own.input[0].name]),
            *own.node,
            helper.make_node("GreaterOrEqual", [own.output[0].name, least], [is_settled]),
            helper.make_node("Not", [is_settled], [in_doubt]),
        ]
    )
    return in_doubt


def _continue_with(graph: GraphProto, after: GraphProto, features: Sequence[str]) -> None:
    for name, given in zip([graph.output[0].name, *features], after.input, strict=True):
        graph.node.append(helper.make_node("Identity", [name], [given.name]))
    graph.node.extend(after.node)
    graph.initializer.extend(after.initializer)
    graph.value_info.extend(after.value_info)
    _set_outputs(graph, [*after.output, *map(deepcopy, graph.output)])


def _name_the_ends(graph: GraphProto, output_names: Sequence[str]) -> None:
    graph.node.insert(0, helper.make_node("Identity", ["images"], [graph.input[0].name]))
    graph.input[0].name = "images"
    for value, name in zip(graph.output, output_names, strict=True):
        graph.node.append(helper.make_node("Identity", [value.name], [name]))
        value.name = name


def _set_outputs(graph: GraphProto, outputs: Sequence[onnx.ValueInfoProto]) -> None:
    graph.value_info.extend(graph.output)
    del graph.output[:]
    graph.output.extend(outputs)
