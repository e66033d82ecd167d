"""Find what a trace returns, and reduce it to the nodes that this depends on."""

from typing import Any

from torch import Tensor, fx
from torch.fx.node import map_arg

from branchify.core.outputs import main_output
from branchify.errors import BranchifyError
from branchify.nn.programs.operations import expect
from branchify.rewrite.trace.node_facts import DoesNotRun, facts, storage, tensors_in
from branchify.rewrite.trace.supported import SUPPORTED


def is_record(node: fx.Node) -> bool:
    """A named tuple is built by a node of its own."""
    return isinstance(node.target, type)


def output_nodes(graph: fx.Graph) -> list[fx.Node]:
    """The nodes whose tensors are returned, out of whatever holds them."""

    def unpacked(node: fx.Node) -> list[fx.Node]:
        if node.op == "output" or is_record(node):
            return [inner for source in node.all_input_nodes for inner in unpacked(source)]
        return [node] if tensors_in(facts(node).value) else []

    return unpacked(graph.output_node())


def returned(graph: fx.Graph) -> Any:
    """What the model returned when it was traced."""
    return map_arg(graph.output_node().args[0], lambda node: facts(node).value)


def logits_node(graph: fx.Graph) -> fx.Node:
    """The node of the main output."""
    main = main_output(returned(graph))
    return next(n for n in output_nodes(graph) if any(main is t for t in tensors_in(facts(n).value)))


def count_classes(graph: fx.Graph, input_size: tuple[int, ...]) -> int:
    """The main output's channels. A single one may have been squeezed away."""
    shape = main_output(returned(graph)).shape
    return 1 if len(shape) == 1 or (len(shape) > 2 and shape[1:] == input_size[1:]) else shape[1]


def keep_eval_logits(graph: fx.Graph, batch: int) -> None:
    _drop_unused(graph)
    _require_averageable(graph)
    main = main_output(returned(graph))
    if main.shape[:1] != (batch,):
        raise BranchifyError(
            f"For a batch of {batch} the model returns shape {tuple(main.shape)}, and its first axis must be "
            "the batch, as in (batch, classes). Wrap it in a module that returns that."
        )


def keep_train_logits(graph: fx.Graph, eval_logits: fx.Node) -> None:
    """A plain classifier returns its logits alone in train mode too. Any other model keeps every output."""
    wanted = returned(eval_logits.graph)
    if not isinstance(wanted, Tensor) or wanted.ndim != 2:
        _drop_unused(graph)
        _require_averageable(graph)
        return
    # Beside its logits, train mode may return auxiliary ones or features, in any order.
    alike = [n for n in output_nodes(graph) if getattr(facts(n).value, "shape", None) == wanted.shape]
    alike.sort(key=lambda node: _last_layer(node) != _last_layer(eval_logits))
    if alike:
        graph.output_node().args = (alike[0],)
    _drop_unused(graph)
    if not alike:
        raise BranchifyError(
            "In train mode the model returns nothing with the shape of its logits in eval mode. "
            "Wrap it in a module that returns logits in both."
        )


def _require_averageable(graph: fx.Graph) -> None:
    for node in output_nodes(graph):
        for tensor in tensors_in(facts(node).value):
            if not tensor.is_floating_point():
                raise BranchifyError(
                    f"The model returns a tensor of {tensor.dtype} (from {node.name} in "
                    f"{facts(node).path or 'forward'}), which cannot be averaged over branches. Return the "
                    f"scores, and take the labels from the ensemble's. {SUPPORTED}"
                )


def _last_layer(node: fx.Node) -> object:
    while node.op != "call_module" and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node.target


def _drop_unused(graph: fx.Graph) -> None:
    """Unlike fx's own pass, this keeps in-place writes to a buffer, or to a tensor that is read later."""
    needed = {storage(facts(node).value) for node in graph.find_nodes(op="get_attr")}
    for node in reversed(graph.nodes):
        is_root = node.op in ("output", "placeholder") or node.target is expect
        if node.users or is_root or any(storage(tensor) in needed for tensor in facts(node).writes):
            given = [facts(source).value for source in node.all_input_nodes]
            needed.update(map(storage, tensors_in(given)))
        else:
            graph.erase_node(node)
    for node in graph.nodes:
        if node.op != "output" and isinstance(facts(node).value, DoesNotRun):
            raise facts(node).value
