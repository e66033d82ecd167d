"""Trace a weightless copy of the source, once in each mode, and refuse what cannot be a branched CNN."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from branchify.errors import BranchifyError, summarise
from branchify.introspect import first_weight, format_size, private_copy
from branchify.limits import InputSize
from branchify.operations import expect
from branchify.rewrite.facts import DoesNotRun, facts, tensors_in
from branchify.rewrite.proxy import DataDependent
from branchify.rewrite.rules import is_leaf
from branchify.rewrite.tracer import HiddenGradient, ValueTracer

# More than one, so that the batch axis never passes for a broadcast one and norms can train.
BATCH = 2


@dataclass(frozen=True)
class Trace:
    """The source on the meta device, and the nodes that give its logits in eval and in train mode."""

    skeleton: nn.Module
    eval_graph: fx.Graph
    train_graph: fx.Graph
    input_size: InputSize
    classes: int

    @property
    def graphs(self) -> tuple[fx.Graph, fx.Graph]:
        return self.eval_graph, self.train_graph


def trace(model: nn.Module, input_size: InputSize) -> Trace:
    _refuse_other_architectures(model)
    skeleton = private_copy(model, "meta")
    for module in skeleton.modules():
        _register_plain_tensors(module)
    opaque: set[nn.Module] = set()
    # A module that proves opaque in one mode must be so in both.
    while True:
        eval_graph = _trace_mode(skeleton, input_size, opaque, training=False)
        opaque_in_eval = len(opaque)
        train_graph = _trace_mode(skeleton, input_size, opaque, training=True)
        if len(opaque) == opaque_in_eval:
            break
    return Trace(skeleton, eval_graph, train_graph, input_size, facts(logits_node(eval_graph)).value.shape[1])


def logits_node(graph: fx.Graph) -> fx.Node:
    return graph.output_node().all_input_nodes[0]


def _refuse_other_architectures(model: nn.Module) -> None:
    modules = dict(model.named_modules())
    convs = sum(isinstance(module, nn.Conv2d) for module in modules.values())
    linears = sum(isinstance(module, nn.Linear) for module in modules.values())
    attention = next((path for path, module in modules.items() if "Attention" in type(module).__name__), None)
    if attention and linears > 4 * convs:
        raise BranchifyError(
            f"{type(model).__name__} is a vision transformer (attention at {attention}), and only "
            "convolutional networks can be branched. Choose a CNN such as resnet50 or convnext_tiny."
        )
    if not convs:
        raise BranchifyError(f"{type(model).__name__} has no nn.Conv2d layer. Pass a CNN for images.")
    if getattr(model, "num_classes", None) == 0:
        raise no_classifier("it has num_classes=0")


def no_classifier(evidence: str) -> BranchifyError:
    return BranchifyError(
        f"The model has no classifier: {evidence}. Branches are combined by their logits, so build it "
        "with num_classes above 0 and without features_only, or wrap it in a module that adds a head."
    )


def _register_plain_tensors(module: nn.Module) -> None:
    """As buffers they are traced; as attributes fx would compute with their meta stand-ins."""
    for name, value in list(vars(module).items()):
        if isinstance(value, Tensor):
            delattr(module, name)
            module.register_buffer(name, value, persistent=False)


def _trace_mode(
    skeleton: nn.Module, input_size: InputSize, opaque: set[nn.Module], training: bool
) -> fx.Graph:
    skeleton.train(training)
    example = torch.empty(BATCH, *input_size, dtype=first_weight(skeleton).dtype, device="meta")
    tracer = ValueTracer(example, is_leaf, opaque)
    random_before = _random_state()
    try:
        graph = tracer.trace(skeleton)
        _keep_logits(graph, training)
    except DoesNotRun as failure:
        raise BranchifyError(
            f"The model does not run at input size {format_size(input_size)}: {failure.path or 'forward'} "
            f"raised {summarise(failure.cause)}. Pass an input_size (channels, height, width) that it takes."
        ) from failure.cause
    except DataDependent as error:
        raise BranchifyError(
            f"{_running(tracer)} has data-dependent control flow: Python code reads a tensor's values, "
            "which a trace cannot follow. Use torch.where, or move that code into a function decorated "
            "with torch.fx.wrap."
        ) from error
    except HiddenGradient as error:
        raise BranchifyError(
            f"{type(skeleton).__name__}.forward uses torch.no_grad or an autograd.Function, whose effect on "
            "gradients a trace would lose. Freeze layers with requires_grad_(False), or move that code into "
            "a small module of its own."
        ) from error
    except BranchifyError:
        raise
    except Exception as error:
        raise BranchifyError(
            f"{_running(tracer)} failed when traced at input size {format_size(input_size)} "
            f"({summarise(error)}). Check the input_size; if the model runs at it, move the failing code "
            "into a function decorated with torch.fx.wrap."
        ) from error
    if _random_state() != random_before:
        raise BranchifyError(
            "The model's forward draws random numbers that do not depend on its input, and a trace would "
            "freeze them. Draw them from the input, as torch.rand_like(x) does, or use DropPath or Dropout."
        )
    return graph


def _random_state() -> tuple[object, bytes]:
    return random.getstate(), torch.get_rng_state().numpy().tobytes()


def _running(tracer: ValueTracer) -> str:
    path = tracer.calls[-1].path if tracer.calls else ""
    kind = type(tracer.root.get_submodule(path)).__name__
    return f"{path} ({kind})" if path else f"{kind}.forward"


def _keep_logits(graph: fx.Graph, training: bool) -> None:
    output = graph.output_node()
    if training and output.all_input_nodes:
        # Auxiliary heads follow the main logits, in a tuple or in a node that builds a named one.
        first = output.all_input_nodes[0]
        output.args = (first.all_input_nodes[0] if isinstance(first.target, type) else first,)
    _drop_unused(graph)
    for node in graph.nodes:
        if node is not output and isinstance(facts(node).value, DoesNotRun):
            raise facts(node).value
    result = output.args[0]
    value = facts(result).value if isinstance(result, fx.Node) else result
    if not isinstance(value, Tensor):
        raise no_classifier("its forward returns several values, not one tensor of logits")
    if value.ndim != 2 or value.shape[0] != BATCH:
        raise no_classifier(f"a batch of {BATCH} gives shape {tuple(value.shape)}, not (batch, classes)")


def storage(tensor: Tensor) -> int:
    """The same number for a tensor and all its views."""
    return id(tensor if tensor._base is None else tensor._base)


def _drop_unused(graph: fx.Graph) -> None:
    """Unlike fx's own pass, this keeps an in-place operation whose result is read through another name."""
    read_later: set[int] = set()
    for node in reversed(graph.nodes):
        is_root = node.op in ("output", "placeholder") or node.target is expect
        if node.users or is_root or any(storage(tensor) in read_later for tensor in facts(node).writes):
            given = [facts(source).value for source in node.all_input_nodes]
            read_later.update(map(storage, tensors_in(given)))
        else:
            graph.erase_node(node)
