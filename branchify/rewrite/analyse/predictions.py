"""What a network's last steps show: whether it predicts anything, and for which task."""

import re
from math import prod

from timm.models import FeatureInfo
from torch import Tensor, fx, nn

from branchify.core.endings import ending_of
from branchify.core.outputs import main_output
from branchify.core.task import CLASS_AXIS, Task
from branchify.errors import BranchifyError
from branchify.rewrite.analyse.rules.registry import operation_name
from branchify.rewrite.analyse.stages import Outline, outline
from branchify.rewrite.trace.classifier import logits_node, output_nodes, returned
from branchify.rewrite.trace.graphs import Trace
from branchify.rewrite.trace.node_facts import facts, module_of, tensors_in
from branchify.rewrite.trace.supported import SUPPORTED


def outline_of(trace: Trace) -> Outline:
    """A backbone is laid out as the classifier is that it would become under a head."""
    layout = outline(trace.eval_graph, trace.skeleton)
    if not layout.on_feature_maps():
        raise BranchifyError(f"The model's forward runs no conv on a feature map. {SUPPORTED}")
    is_backbone = _gives_features(trace, layout)
    return outline(trace.eval_graph, trace.skeleton, gives_features=True) if is_backbone else layout


def _gives_features(trace: Trace, layout: Outline) -> bool:
    last_layer = facts(layout.nodes[layout.weighted[-1]]).path
    for path, module in trace.skeleton.named_modules():
        is_pyramid = isinstance(getattr(module, "feature_info", None), FeatureInfo)
        is_bare = getattr(module, "num_classes", 0 if is_pyramid else None) == 0
        if is_bare and (not path or last_layer.startswith(f"{path}.")):
            return True

    outputs, main = tensors_in(returned(trace.eval_graph)), main_output(returned(trace.eval_graph))
    ends_on_a_map = layout.weighted[-1] in layout.on_feature_maps()
    if main.ndim <= 2:
        name, last = list(trace.skeleton.named_children())[-1]
        return (
            ends_on_a_map
            and isinstance(last, nn.Identity)
            and bool(re.search("fc|head|classif|linear", name))
        )
    # A vector beside the maps is a prediction, unless it is only the main map, pooled.
    if any(one.ndim <= 2 and not (ends_on_a_map and one.shape == main.shape[:2]) for one in outputs):
        return False
    return not _has_dense_head(trace, layout, outputs)


def _has_dense_head(trace: Trace, layout: Outline, outputs: list[Tensor]) -> bool:
    pixels = prod(trace.input_size[1:])
    if all(
        prod(output.shape[2:]) >= pixels or output.shape[1:] == trace.input_size[1:] for output in outputs
    ):
        return True
    return any(_is_scores(node, trace, layout, len(outputs) == 1) for node in output_nodes(trace.eval_graph))


def _is_scores(output: fx.Node, trace: Trace, layout: Outline, is_only_output: bool) -> bool:
    """Whether a coarse map comes straight from layers that turn features into scores.

    A backbone's maps come through a norm, or from a layer that keeps its width or widens it.
    """
    weighted = {layout.nodes[position] for position in layout.weighted}
    pending, seen, last_layers = [output], {output}, []
    while pending:
        node = pending.pop()
        if node in weighted:
            last_layers.append(node)
        elif node.op == "placeholder" or "norm" in _name(node, trace):
            return False
        else:
            sources = [n for n in node.all_input_nodes if n in layout.strides and n not in seen]
            seen.update(sources)
            pending += sources

    # With many classes, a final 1x1 layer may widen.
    may_widen = is_only_output and len(last_layers) == 1
    for node in last_layers:
        layer = module_of(node, trace.skeleton)
        inputs = getattr(layer, "in_channels", None) or getattr(layer, "in_features", 1)
        outputs = getattr(layer, "out_channels", None) or getattr(layer, "out_features", 0)
        is_pointwise = prod(getattr(layer, "kernel_size", ())) == 1
        if outputs >= inputs and not (may_widen and is_pointwise):
            return False
    return True


def pixels_to_combine(trace: Trace, head: str, gives_features: bool) -> int:
    """A learned head weighs the branches anew at each position of the main output."""
    if gives_features and head != "mean":
        raise BranchifyError(f"head={head!r} weighs class scores, and features are averaged. Leave head out.")
    shapes = [tuple(main_output(returned(graph)).shape) for graph in trace.graphs]
    if head != "mean" and any(len(shape) > 1 and shape[1] != trace.classes for shape in shapes):
        raise BranchifyError(
            f"head={head!r} needs an output of (batch, classes, ...) in both modes; the model's is "
            f"{shapes[0]} in eval and {shapes[1]} in train mode. Use head='mean'."
        )
    return prod(shapes[0][2:])


def task_in_trace(trace: Trace) -> Task | None:
    """The task of a network that plainly ends in its own softmax or sigmoid. Bare scores could mean any."""

    def name_of(node: fx.Node) -> str:
        name = _name(node, trace)
        return "" if "softmax" in name and not _normalises_classes(node, trace) else name

    ending = ending_of(logits_node(trace.eval_graph), name_of, lambda node: node.all_input_nodes)
    if ending is None or ending.is_altered or ending.link == "unclear":
        return None
    is_choice = ending.link == "softmax" and trace.classes > 1
    return Task("multiclass" if is_choice else "multilabel", gives_probabilities=True)


def _normalises_classes(softmax: fx.Node, trace: Trace) -> bool:
    module = module_of(softmax, trace.skeleton)
    if module is None:
        axis = softmax.args[1] if len(softmax.args) > 1 else softmax.kwargs.get("dim")
    else:
        axis = getattr(module, "dim", None)
    return axis is None or (isinstance(axis, int) and axis % facts(softmax).value.ndim == CLASS_AXIS)


def _name(node: fx.Node, trace: Trace) -> str:
    module = module_of(node, trace.skeleton)
    if module is not None:
        return type(module).__name__.lower()
    return operation_name(node) if node.op.startswith("call") else ""
