"""Trace a weightless copy of the source, once in each mode, and explain why where that cannot be done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, fx, nn

from branchify._utils.checks import InputSize
from branchify._utils.dry_run import RunFailed, dry_run
from branchify._utils.introspect import advice_on_input_size, eager_copy, first_weight, format_size
from branchify.core.outputs import main_output
from branchify.errors import BranchifyError, summarise
from branchify.rewrite.trace.classifier import (
    count_classes,
    keep_eval_logits,
    keep_train_logits,
    logits_node,
    returned,
)
from branchify.rewrite.trace.draws import ADVICE, python_random_state, this_thread_drew
from branchify.rewrite.trace.fidelity import first_unfaithful
from branchify.rewrite.trace.node_facts import DoesNotRun, Region, Untraceable
from branchify.rewrite.trace.patches import ONE_TRACE_AT_A_TIME
from branchify.rewrite.trace.proxy import DataDependent
from branchify.rewrite.trace.size_tests import Site, sites_in
from branchify.rewrite.trace.state import settings
from branchify.rewrite.trace.supported import require_cnn
from branchify.rewrite.trace.tracer import ValueTracer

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
    regions: dict[fx.Graph, list[Region]]  # each graph's calls, in the order in which they ended
    traced_hooks: set[tuple[str, int]]  # those that are part of the graphs, by module path and key
    always_eval: list[str]  # the modules that the source's own train() leaves in eval mode
    always_train: list[str]  # and those that its eval() leaves in train mode
    losses: dict[str, str]  # by path, what a module does and its trace does not
    output_classes: dict[str, type]  # the dataclasses that it returns, and the graphs hold as dicts

    @property
    def graphs(self) -> tuple[fx.Graph, fx.Graph]:
        return self.eval_graph, self.train_graph


def trace(model: nn.Module, input_size: InputSize, is_leaf: IsLeaf) -> Trace:
    """`is_leaf` names the modules that are called as they are, and not traced into."""
    _refuse_torchscript(model)
    require_cnn(model)
    with ONE_TRACE_AT_A_TIME:
        return _for_any_size(model, _trace(model, input_size, is_leaf, frozenset()), is_leaf)


def _for_any_size(model: nn.Module, best: Trace, is_leaf: IsLeaf) -> Trace:
    """In a decoder, take the path for unequal sizes wherever a real run shows that it changes nothing."""
    if first_weight(model).is_meta or main_output(returned(best.eval_graph)).ndim <= 2:
        return best
    taken: frozenset[Site] = frozenset()
    for site in sites_in(best.eval_graph, best.skeleton):
        with suppress(BranchifyError):
            trial = _trace(model, best.input_size, is_leaf, taken | {site})
            # A block in which that path fails, or gives another result, would have been kept whole.
            if _modules_called(trial) == _modules_called(best):
                best, taken = trial, taken | {site}
    return best


def _modules_called(trace: Trace) -> list[object]:
    return [node.target for graph in trace.graphs for node in graph.nodes if node.op == "call_module"]


def _trace(
    model: nn.Module, input_size: InputSize, is_leaf: IsLeaf, taken_as_unequal: frozenset[Site]
) -> Trace:
    skeleton = eager_copy(model, "meta")
    for module in skeleton.modules():
        _register_plain_tensors(module)
    example = torch.empty(BATCH, *input_size, dtype=first_weight(skeleton).dtype, device="meta")
    opaque: set[nn.Module] = set()
    new_tracer = partial(ValueTracer, model, example, is_leaf, opaque, taken_as_unequal)

    def record(keep_outputs: Callable[[fx.Graph], None]) -> ValueTracer:
        tracer, random_state = new_tracer(), python_random_state()
        with _explained(tracer):
            keep_outputs(tracer.trace(skeleton))
        if this_thread_drew(random_state, lambda: new_tracer().trace(skeleton)):
            raise BranchifyError(
                "The model's forward draws random numbers from Python or NumPy, and a trace would freeze "
                f"them. {ADVICE}."
            )
        return tracer

    # Until no more modules prove opaque: one that does so late must be opaque in both graphs.
    while True:
        skeleton.eval()
        always_train, eval_settings = _paths_in_mode(skeleton, training=True), settings(skeleton)
        evaluating = record(lambda graph: keep_eval_logits(graph, BATCH))
        eval_graph, known = evaluating.graph, len(opaque)
        skeleton.train()
        switched = _switched_by_train(skeleton, eval_settings, eval_graph)
        training = record(partial(keep_train_logits, eval_logits=logits_node(eval_graph)))
        if len(opaque) > known:
            continue
        traces = {False: (eval_graph, evaluating.regions), True: (training.graph, training.regions)}
        if fault := first_unfaithful(model, skeleton, traces, same_steps=not taken_as_unequal):
            opaque.add(_to_keep_whole(skeleton, *fault, opaque, is_leaf))
            continue
        return Trace(
            skeleton,
            eval_graph,
            training.graph,
            input_size,
            classes=count_classes(eval_graph, input_size),
            regions=dict(traces.values()),
            traced_hooks=evaluating.traced_hooks | training.traced_hooks,
            always_eval=_paths_in_mode(skeleton, training=False),
            always_train=always_train,
            losses=evaluating.losses | training.losses | switched,
            output_classes=evaluating.output_classes | training.output_classes,
        )


def _refuse_torchscript(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise BranchifyError(
                f"{path} is a TorchScript module, which cannot be resized or saved. Put the module that it "
                "was made from in its place, or build the model with PYTORCH_JIT=0 in the environment."
            )


def _paths_in_mode(skeleton: nn.Module, training: bool) -> list[str]:
    return [path for path, module in skeleton.named_modules() if module.training == training]


def _switched_by_train(
    skeleton: nn.Module, eval_settings: dict[tuple[str, str], object], graph: fx.Graph
) -> dict[str, str]:
    """The layers in which the `train()` of a module around them changes more than the mode."""
    called = {node.target for node in graph.nodes if node.op == "call_module"}
    return {
        path: f"the source's train() sets its {name}, and the ensemble's does not"
        for (path, name), value in settings(skeleton).items()
        if path in called
        and type(skeleton.get_submodule(path)).train is nn.Module.train
        and repr(eval_settings.get((path, name), value)) != repr(value)
    }


def _register_plain_tensors(module: nn.Module) -> None:
    """As buffers they are traced; as attributes fx would compute with their meta stand-ins."""
    for name, value in list(vars(module).items()):
        if isinstance(value, Tensor):
            delattr(module, name)
            module.register_buffer(name, value, persistent=False)


def _to_keep_whole(
    skeleton: nn.Module, path: str, training: bool, opaque: set[nn.Module], is_leaf: IsLeaf
) -> nn.Module:
    """The module at `path`, or the one around it if it was called as it is and so got the wrong input."""
    while path and ((module := skeleton.get_submodule(path)) in opaque or is_leaf(module)):
        path = path.rpartition(".")[0]
    if not path:
        raise BranchifyError(
            f"{type(skeleton).__name__}.forward gives another result when traced than when run, in "
            f"{'train' if training else 'eval'} mode. It probably tests a tensor's type, device or "
            "requires_grad, or remembers an earlier call: move that code into a small module of its own."
        )
    return skeleton.get_submodule(path)


@contextmanager
def _explained(tracer: ValueTracer) -> Iterator[None]:
    size = format_size(tracer.example.shape[1:])
    try:
        yield
    except DoesNotRun as failure:
        problem = f"{failure.path or 'forward'} raised {summarise(failure.cause)}"
        if not tracer.root.training and _runs(tracer.source, tracer.example):
            raise BranchifyError(
                f"The model runs at input size {size}, but not when traced: {problem}. The code there or "
                "before it tests a tensor's type, or makes a shape that depends on its values. Move that "
                "code into a function decorated with torch.fx.wrap."
            ) from failure.cause
        raise BranchifyError(
            f"The model does not run at input size {size}: {problem}. {advice_on_input_size(tracer.root)}"
        ) from failure.cause
    except DataDependent as error:
        raise BranchifyError(
            f"{_running(tracer)} has data-dependent control flow: Python code reads a tensor's values, "
            "which a trace cannot follow. Use torch.where, move that code into a function decorated "
            "with torch.fx.wrap, or name a CNN inside the model as part."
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


def _runs(source: nn.Module, example: Tensor) -> bool:
    try:
        dry_run(source, tuple(example.shape[1:]), lambda model, one: model(torch.cat([one] * len(example))))
    except RunFailed:
        return False
    return True


def _running(tracer: ValueTracer) -> str:
    path = tracer.calls[-1].path if tracer.calls else ""
    kind = type(tracer.root.get_submodule(path)).__name__
    return f"{path} ({kind})" if path else f"{kind}.forward"
