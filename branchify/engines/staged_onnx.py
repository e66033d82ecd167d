"""Early exit as one ONNX graph: each later branch sits in an `If`, and sees only the rows still in doubt."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import chain

import onnx
import torch
from onnx import GraphProto, ModelProto, helper
from torch import Tensor, nn

from branchify.engines.capture import capture
from branchify.engines.checking import TOLERANCES, Reference
from branchify.engines.onnx_engines import OnnxRuntime
from branchify.engines.onnx_graph import to_onnx
from branchify.engines.served import WithFeatures
from branchify.engines.staged import ExitStage, stages_of


def staged_onnx(
    model: nn.Module, example: Tensor, output_names: Sequence[str], metadata: Mapping[str, str]
) -> ModelProto:
    stages, deciding = stages_of(model, example)
    parts = [_converted(stage, f"stage{position}/") for position, stage in enumerate(stages)]
    for position, part in enumerate(parts[1:], 1):
        _rename_batch(part.graph, f"in_doubt{position}")
    features = [parts[0].graph.output.pop().name] if isinstance(stages[0][0], WithFeatures) else []
    graph = _nested([part.graph for part in parts])
    if deciding:
        parts.append(_converted(deciding, "decide/"))
        _continue_with(graph, parts[-1].graph, features)
    _name_the_ends(graph, output_names)

    versions = {opset.domain: opset for part in parts for opset in part.opset_import}
    whole = helper.make_model(graph, opset_imports=list(versions.values()), ir_version=parts[0].ir_version)
    helper.set_model_props(whole, dict(metadata))
    return whole


def _converted(stage: ExitStage, prefix: str) -> ModelProto:
    """Each stage is checked alone, since the inputs that check the whole file may never reach it."""
    reference, program = Reference(*stage), capture(*stage)
    reference.cover(program)
    converted = to_onnx(program)
    reference.check(OnnxRuntime(converted.SerializeToString()), TOLERANCES[torch.float32], "exported branch")
    return onnx.compose.add_prefix(converted, prefix)


def _rename_batch(graph: GraphProto, name: str) -> None:
    """Engines take axes of one name to be of one length, and a later stage has fewer rows."""
    for value in chain(graph.input, graph.output, graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param:
                axis.dim_param = axis.dim_param.replace("batch", name)


def _nested(stages: Sequence[GraphProto]) -> GraphProto:
    """The first stage, changed in place so that it runs the others and has the answer as its one output."""
    graph, *later = stages
    if not later:
        return graph
    answer, in_doubt, *carried = graph.output
    found, rows, count, is_needed, improved, kept, final = (
        f"{answer.name}/{name}" for name in ("found", "rows", "count", "needed", "improved", "kept", "final")
    )

    def like_answer(name: str) -> onnx.ValueInfoProto:
        return helper.make_value_info(name, answer.type)

    rest = _nested(later)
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
            helper.make_node("NonZero", [in_doubt.name], [found]),
            helper.make_node("Transpose", [found], [rows]),
            helper.make_node("Size", [rows], [count]),
            helper.make_node("Cast", [count], [is_needed], to=onnx.TensorProto.BOOL),
            helper.make_node("If", [is_needed], [final], then_branch=go_on, else_branch=stop),
        ]
    )
    _set_outputs(graph, [like_answer(final)])
    return graph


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
