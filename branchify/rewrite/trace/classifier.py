"""Refuse what is not a convolutional classifier, and reduce a trace to the nodes that give its logits."""

import inspect
import re

from torch import Tensor, fx, nn

from branchify.errors import BranchifyError
from branchify.nn.operations import expect
from branchify.rewrite.trace.node_facts import DoesNotRun, facts, storage, tensors_in


def require_cnn(model: nn.Module) -> None:
    name, modules = type(model).__name__, dict(model.named_modules())
    convs = sum(isinstance(module, nn.Conv2d) for module in modules.values())
    linears = sum(isinstance(module, nn.Linear) for module in modules.values())
    attention = next((path for path, module in modules.items() if "Attention" in type(module).__name__), None)
    if attention and linears > 4 * convs:
        raise BranchifyError(
            f"{name} is a vision transformer (attention at {attention}), and only "
            "convolutional networks can be branched. Choose a CNN such as resnet50 or convnext_tiny."
        )
    if not convs:
        raise BranchifyError(f"{name} has no nn.Conv2d layer. Pass a CNN for images.")
    if getattr(model, "num_classes", None) == 0:
        raise _no_classifier("it has num_classes=0")
    try:
        inspect.signature(model.forward).bind("images")
    except TypeError as error:
        raise BranchifyError(
            f"{name}.forward must take the images alone ({error}). Wrap it in a module that does."
        ) from None


def require_classifier(model: nn.Module, last_layer: str, last_layer_is_pooled: bool) -> None:
    """`last_layer` is the path of the last conv or linear layer to run."""
    for path, module in model.named_modules():
        if getattr(module, "num_classes", None) == 0 and last_layer.startswith(f"{path}."):
            raise _no_classifier(f"{path} has num_classes=0, and no layer follows it")
    name, last = list(model.named_children())[-1]
    if (
        isinstance(last, nn.Identity)
        and re.search("fc|head|classif|linear", name)
        and not last_layer_is_pooled
    ):
        raise _no_classifier(f"{name} is an Identity, so it returns pooled features")


def _no_classifier(evidence: str) -> BranchifyError:
    return BranchifyError(
        f"The model has no classifier: {evidence}. Branches are combined by their logits, so build it "
        "with num_classes above 0 and without features_only, or wrap it in a module that adds a head."
    )


def logits_node(graph: fx.Graph) -> fx.Node:
    return graph.output_node().all_input_nodes[0]


def keep_eval_logits(graph: fx.Graph, batch: int) -> None:
    _drop_unused(graph)
    result = graph.output_node().args[0]
    value = facts(result).value if isinstance(result, fx.Node) else result
    returned = [facts(node).value for node in _returned(graph)]
    shapes = [tuple(tensor.shape) for tensor in tensors_in(returned)]
    if not any(len(shape) <= 2 for shape in shapes):
        raise _no_classifier(f"a batch of {batch} gives the shapes {shapes}, not (batch, classes)")
    if not isinstance(value, Tensor) or value.ndim != 2 or len(value) != batch:
        what = f"shape {shapes[0]}" if isinstance(value, Tensor) else "a tuple, list or dict"
        raise BranchifyError(
            f"For a batch of {batch} the model returns {what}, and must return one tensor of logits, "
            "(batch, classes), even for one class. Wrap it in a module that does."
        )


def keep_train_logits(graph: fx.Graph, eval_logits: fx.Node) -> None:
    """Beside its logits, train mode may return auxiliary ones or features, in any order."""
    wanted = facts(eval_logits)
    alike = [n for n in _returned(graph) if getattr(facts(n).value, "shape", None) == wanted.value.shape]
    alike.sort(key=lambda node: _last_layer(node) != _last_layer(eval_logits))
    if alike:
        graph.output_node().args = (alike[0],)
    _drop_unused(graph)
    if not alike:
        raise BranchifyError(
            "In train mode the model returns nothing with the shape of its logits in eval mode. "
            "Wrap it in a module that returns logits in both."
        )


def _last_layer(node: fx.Node) -> object:
    while node.op != "call_module" and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node.target


def _returned(graph: fx.Graph) -> list[fx.Node]:
    nodes = graph.output_node().all_input_nodes
    # A named tuple is built by a node of its own.
    return nodes[0].all_input_nodes if nodes and isinstance(nodes[0].target, type) else nodes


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
