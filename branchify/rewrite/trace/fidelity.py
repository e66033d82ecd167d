"""Check the traces of users' own code against real runs: Python can tell a stand-in from a tensor.

In each mode a copy of the source and a copy that runs the trace get the same input. Every module's result
must agree, as must the way that its gradient would take, and the buffers and weights afterwards.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from branchify._utils.introspect import eager_copy, first_weight, is_intercepted, own_tensors
from branchify._utils.randomness import OwnRandomness
from branchify.core.records import fields_of
from branchify.rewrite.trace.node_facts import Region, facts, is_users
from branchify.rewrite.trace.patches import checkpoints_replaced_by
from branchify.rewrite.trace.state import own_attributes

# By `training`: a mode's graph, and its calls in the order in which they returned.
Traces = Mapping[bool, tuple[fx.Graph, list[Region]]]

# Steps of a backward pass that hand a gradient on as it is.
_NEUTRAL = re.compile("Clone|ToCopy|Alias|.*View|Reshape|BackwardHook|AccumulateGrad")


class _Differs(Exception):
    """Holds the path of the module to blame."""


def first_unfaithful(
    source: nn.Module, skeleton: nn.Module, traces: Traces, *, same_steps: bool
) -> tuple[str, bool] | None:
    """The path of the innermost module that the traces get wrong, and whether that was in train mode.

    Without `same_steps`, the traces may hold further steps that change no value.
    """
    weight = first_weight(source)
    if weight.is_meta or not any(map(_runs_users_code, source.modules())):
        return None
    real, traced = _RealRun(source), eager_copy(source)
    for name, constant in own_tensors(skeleton):
        if not hasattr(traced, name):
            setattr(traced, name, constant.to(weight.device, copy=True))
    graphs = [graph for graph, _ in traces.values()]
    shape = facts(next(iter(graphs[0].nodes))).value.shape
    generator, memory = torch.Generator().manual_seed(0), (_memory(real.model), _memory(traced))
    for index, training in enumerate((False, True, True, False)):
        # The last two passes are for a model that remembers the first two.
        if index == 2 and memory == (_memory(real.model), _memory(traced)):
            break
        inputs = torch.rand(shape, generator=generator, device="cpu").to(weight)
        try:
            results = real.results(inputs.clone(), training)
        except Exception:
            return None  # with nothing to compare, the checks on shapes must do
        try:
            with _in_mode(traced, training):
                _Comparison(traced, *traces[training], results, same_steps).run(inputs)
            _compare_state(real.model, traced, graphs)
        except _Differs as difference:
            return difference.args[0], training
    return None


def _runs_users_code(module: nn.Module) -> bool:
    return is_users(module) or is_intercepted(module)


def _memory(model: nn.Module) -> list[object]:
    """Changes when a forward sets an attribute, adds to a list or writes to a constant."""

    def mark(value: object, depth: int = 3) -> object:
        if isinstance(value, Tensor):
            return id(value), value._version
        if isinstance(value, np.ndarray):
            return hash(value.tobytes())
        if isinstance(value, nn.Module) or not depth:
            return id(value)
        held = getattr(value, "__dict__", None) or value
        if isinstance(held, list | tuple | dict | set | deque):
            return [mark(item, depth - 1) for item in (held.values() if isinstance(held, dict) else held)]
        return value if type(value) in (int, str) else id(value)

    return [mark(value) for module in model.modules() for value in own_attributes(module).values()]


@contextmanager
def _in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Train mode has gradients, but keeps nothing for a backward pass."""
    model.train() if training else model.eval()
    with (
        torch.set_grad_enabled(training),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing),
        checkpoints_replaced_by(nullcontext),
        OwnRandomness(each_from_the_seed=True),
    ):
        yield


class _RealRun:
    def __init__(self, source: nn.Module) -> None:
        self.model = eager_copy(source)
        self._results: dict[str, deque[Any]] = defaultdict(deque)
        for path, module in self.model.named_modules():
            if _runs_users_code(module) or not path:
                module.register_forward_hook(partial(self._record, path))

    def _record(self, path: str, module: nn.Module, args: object, result: object) -> None:
        self._results[path].append(_snapshot(result))

    def results(self, inputs: Tensor, training: bool) -> dict[str, deque[Any]]:
        """What each call of the user's modules returned, by their paths."""
        self._results = defaultdict(deque)
        with _in_mode(self.model, training):
            self.model(inputs)
        return self._results


def _snapshot(value: Any) -> Any:
    value = fields_of(value) or value
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_snapshot(item) for item in value]
    return value.clone() if isinstance(value, Tensor) else None


def _pairs(ours: Any, real: Any) -> Iterator[tuple[Any, Any]]:
    """The items that stand at the same place in two results."""
    if isinstance(ours, Mapping) and isinstance(real, dict):
        for key in ours.keys() & real.keys():
            yield from _pairs(ours[key], real[key])
    elif isinstance(ours, tuple | list) and isinstance(real, list) and len(ours) == len(real):
        for pair in zip(ours, real, strict=True):
            yield from _pairs(*pair)
    else:
        yield ours, real


def _agree(ours: object, real: object, same_steps: bool = True) -> bool:
    if not isinstance(real, Tensor):
        return real is None and not isinstance(ours, Tensor)
    if not isinstance(ours, Tensor) or (ours.shape, ours.dtype) != (real.shape, real.dtype):
        return False
    if ours.requires_grad != real.requires_grad or (
        same_steps and _backward_steps(ours) != _backward_steps(real)
    ):
        return False
    if torch.equal(ours, real):
        return True
    # The same operations run on both sides, so only a GPU's order of summing can set them apart.
    share = 1e-3 if real.element_size() >= 4 else 1e-2
    largest = real.detach().nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(ours, real, rtol=0, atol=share * largest, equal_nan=True)


def _backward_steps(result: Tensor) -> Counter[str]:
    """Equal values may have different gradients. This shows it without the memory of a backward pass."""
    seen: set[Any] = set()
    pending = [result.grad_fn]
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    return Counter(name for step in seen if not _NEUTRAL.match(name := type(step).__name__))


class _Comparison(fx.Interpreter):
    """Runs a graph, and raises `_Differs` at the first call whose result is not the real one."""

    def __init__(
        self,
        model: nn.Module,
        graph: fx.Graph,
        regions: list[Region],
        real: dict[str, deque[Any]],
        same_steps: bool,
    ) -> None:
        super().__init__(model, graph=graph)
        self.extra_traceback, self.same_steps = False, same_steps
        nodes = list(graph.nodes)
        self.due: dict[fx.Node, list[tuple[str, fx.Node, Any]]] = defaultdict(list)
        for region in regions:
            if region.path is None or not real.get(region.path):
                continue
            # A result is compared when its call ends, since it may still change in place until then.
            last = nodes[region.positions(nodes).stop - 1]
            for node, expected in _pairs(region.result, real[region.path].popleft()):
                if isinstance(node, fx.Node) and node.users:
                    self.due[last].append((region.path, node, expected))
        self.kept = {node: None for checks in self.due.values() for _, node, _ in checks}

    def run_node(self, n: fx.Node) -> Any:
        try:
            result = super().run_node(n)
        except Exception as error:
            raise _Differs(facts(n).path) from error
        if n in self.kept:
            self.kept[n] = result
        for path, node, expected in self.due.pop(n, ()):
            if not all(_agree(*pair, self.same_steps) for pair in _pairs(self.kept[node], expected)):
                raise _Differs(path)
        return result


def _compare_state(real: nn.Module, traced: nn.Module, graphs: list[fx.Graph]) -> None:
    """The tensors that the ensemble will hold. An auxiliary head that was dropped may fall behind."""
    used = {str(n.target) for graph in graphs for n in graph.nodes if n.op in ("call_module", "get_attr")}
    for path, module in real.named_modules():
        parts = path.split(".")
        is_called = any(".".join(parts[:depth]) in used for depth in range(1, len(parts) + 1))
        ours = dict(own_tensors(traced.get_submodule(path)))
        for name, tensor in own_tensors(module):
            is_held = is_called or f"{path}.{name}".lstrip(".") in used
            if is_held and not _agree(ours.get(name), tensor):
                raise _Differs(path)
