"""Trace a weightless copy of the source, once in each mode, and explain why where that cannot be done."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, fx, nn

from branchify._utils.checks import InputSize
from branchify._utils.introspect import advice_on_input_size, first_weight, format_size, private_copy
from branchify.errors import BranchifyError, summarise
from branchify.rewrite.trace.classifier import count_classes, keep_eval_logits, keep_train_logits, logits_node
from branchify.rewrite.trace.fidelity import first_unfaithful
from branchify.rewrite.trace.node_facts import DoesNotRun
from branchify.rewrite.trace.proxy import DataDependent
from branchify.rewrite.trace.supported import require_cnn
from branchify.rewrite.trace.tracer import Untraceable, ValueTracer

# More than one, so that the batch axis never passes for a broadcast one and norms can train.
BATCH = 2

IsLeaf = Callable[[nn.Module], bool]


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


def trace(model: nn.Module, input_size: InputSize, is_leaf: IsLeaf) -> Trace:
    """`is_leaf` names the modules that are called as they are, and not traced into."""
    require_cnn(model)
    skeleton = private_copy(model, "meta")
    for module in skeleton.modules():
        _register_plain_tensors(module)
    example = torch.empty(BATCH, *input_size, dtype=first_weight(skeleton).dtype, device="meta")
    opaque: set[nn.Module] = set()
    # Until no more modules prove opaque: one that does so late must be opaque in both graphs.
    while True:
        skeleton.train(False)
        with _explained(tracer := ValueTracer(example, is_leaf, opaque)):
            eval_graph = tracer.trace(skeleton)
            keep_eval_logits(eval_graph, BATCH)
        known = len(opaque)
        if (path := first_unfaithful(model, skeleton, eval_graph, tracer.finished)) is not None:
            opaque.add(_to_keep_whole(skeleton, path, opaque, is_leaf))
        skeleton.train(True)
        with _explained(tracer := ValueTracer(example, is_leaf, opaque)):
            train_graph = tracer.trace(skeleton)
            keep_train_logits(train_graph, logits_node(eval_graph))
        if len(opaque) == known:
            classes = count_classes(eval_graph, input_size)
            return Trace(skeleton, eval_graph, train_graph, input_size, classes)


def _register_plain_tensors(module: nn.Module) -> None:
    """As buffers they are traced; as attributes fx would compute with their meta stand-ins."""
    for name, value in list(vars(module).items()):
        if isinstance(value, Tensor):
            delattr(module, name)
            module.register_buffer(name, value, persistent=False)


def _to_keep_whole(skeleton: nn.Module, path: str, opaque: set[nn.Module], is_leaf: IsLeaf) -> nn.Module:
    """The module at `path`, or the one around it if it was called as it is and so got the wrong input."""
    while path and ((module := skeleton.get_submodule(path)) in opaque or is_leaf(module)):
        path = path.rpartition(".")[0]
    if not path:
        raise BranchifyError(
            f"{type(skeleton).__name__}.forward gives another result when traced than when run. It probably "
            "tests a tensor's type or device: move that code into a small module of its own."
        )
    return skeleton.get_submodule(path)


@contextmanager
def _explained(tracer: ValueTracer) -> Iterator[None]:
    size, random_before = format_size(tracer.example.shape[1:]), _random_state()
    try:
        yield
    except DoesNotRun as failure:
        raise BranchifyError(
            f"The model does not run at input size {size}: {failure.path or 'forward'} "
            f"raised {summarise(failure.cause)}. {advice_on_input_size(tracer.root)}"
        ) from failure.cause
    except DataDependent as error:
        raise BranchifyError(
            f"{_running(tracer)} has data-dependent control flow: Python code reads a tensor's values, "
            "which a trace cannot follow. Use torch.where, or move that code into a function decorated "
            "with torch.fx.wrap."
        ) from error
    except Untraceable as error:
        raise BranchifyError(f"{_running(tracer)} {error}, or move that code into a small module.") from error
    except BranchifyError:
        raise
    except Exception as error:
        raise BranchifyError(
            f"{_running(tracer)} failed when traced at input size {size} ({summarise(error)}). "
            "Check the input_size; if the model runs at it, move the failing code into a small module."
        ) from error
    if _random_state() != random_before:
        raise BranchifyError(
            "The model's forward draws random numbers that do not depend on its input, and a trace would "
            "freeze them. Draw them from the input, as torch.rand_like(x) does, or use DropPath or Dropout."
        )


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _running(tracer: ValueTracer) -> str:
    path = tracer.calls[-1].path if tracer.calls else ""
    kind = type(tracer.root.get_submodule(path)).__name__
    return f"{path} ({kind})" if path else f"{kind}.forward"
