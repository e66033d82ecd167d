"""An fx tracer that runs each operation on meta tensors as it records it, so that shapes are known."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate

from branchify._utils.introspect import tensors_of
from branchify._utils.meta_kernels import FastMeta
from branchify.nn.operations import functions
from branchify.rewrite.trace.node_facts import (
    Call,
    DoesNotRun,
    Facts,
    evaluate,
    facts,
    is_users,
    module_of,
    tensors_in,
)
from branchify.rewrite.trace.proxy import DataDependent, ValueProxy, is_instance, length

_TAKE_SIZES = ("zeros", "ones", "empty", "full", "rand", "randn", "arange", "linspace", "eye")


class Untraceable(Exception):
    """A trace would lose something. The message says what the module does, and one way round."""


class ValueTracer(fx.Tracer):
    """Traces `model(example)`. An operation that fails is recorded too: it may turn out to be unused.

    A module that cannot be traced into is added to `opaque`, and recorded as one call.
    """

    proxy_buffer_attributes = True

    def __init__(self, example: Tensor, is_leaf: Callable[[nn.Module], bool], opaque: set[nn.Module]) -> None:
        super().__init__()
        self.example = example
        self.is_leaf = is_leaf
        self.opaque = opaque
        self.calls: list[Call] = []
        self.finished: list[Call] = []
        self.evaluating = False
        self.patches = ExitStack()

    def trace(self, root: Any, concrete_args: Any = None) -> fx.Graph:
        self.held = [tensor for _, tensor in tensors_of(root)]
        with self.patches, torch.enable_grad(), FastMeta():
            for name in _TAKE_SIZES:
                self._record_calls_of(name)
            return super().trace(root)

    def _record_calls_of(self, name: str) -> None:
        """`torch.zeros(batch, 8)` would turn each size into a number before fx could see the call."""
        factory = functions()[f"torch.{name}"]

        def record(*args: Any, **kwargs: Any) -> Any:
            items: list[Any] = []
            map_aggregate((args, kwargs), items.append)
            if any(isinstance(item, fx.Proxy) for item in items):
                return self.create_proxy("call_function", factory, args, kwargs)
            return factory(*args, **kwargs)

        self.patches.callback(setattr, torch, name, factory)
        setattr(torch, name, record)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        # Calling the model, not its forward, keeps its hooks and its other arguments' defaults.
        return self.root, [self.create_proxy("placeholder", "x", (), {})]

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m is not self.root and (m in self.opaque or self.is_leaf(m))

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return ValueProxy(node, self)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, fx.Proxy]) -> Any:
        if self.evaluating:
            return attr_val
        # No cache: a read belongs to the module that makes it.
        return super().getattr(attr, attr_val, {})

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self.evaluating:
            return forward(*args, **kwargs)
        if self.submodule_paths is not None and m not in self.submodule_paths:
            # Made inside forward, like nn.ReLU()(x): it has no name to be called by.
            return m.forward(*args, **kwargs)
        call = Call(self.path_of_module(m), (*args, *kwargs.values()))
        callers, node_count, is_leaf = self.calls, len(self.graph.nodes), self.is_leaf_module(m, call.path)
        self.calls = [*callers, call]
        finished = len(self.finished)
        try:
            if is_leaf:
                call.result = self.create_proxy("call_module", call.path, args, kwargs)
            else:
                self._show_values_to_builtins(m)
                with _stateless(m):
                    call.result = forward(*args, **kwargs)
        except (DataDependent, DoesNotRun):
            raise
        except Exception:
            if is_leaf or m is self.root:
                raise
            for node in reversed(list(self.graph.nodes)[node_count:]):
                self.graph.erase_node(node)
            del self.finished[finished:]
            self.opaque.add(m)
            self.calls = callers
            return self.call_module(m, forward, args, kwargs)
        self.calls = callers
        self.finished.append(call)
        return call.result

    def _show_values_to_builtins(self, module: nn.Module) -> None:
        """Let `len(x)` and `isinstance(x, Tensor)` in the module's file answer as they do on a real run."""
        names = getattr(module.forward, "__globals__", None)
        if names is None or names.get("__name__", "").startswith("torch."):
            return
        for name, replacement in (("len", length), ("isinstance", is_instance)):
            if name not in names:
                names[name] = replacement
                self.patches.callback(names.pop, name)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.device) and a.type == "meta":
            return self.current_device().node
        if isinstance(a, Tensor) and a.is_meta and not any(a is held for held in self.held):
            raise Untraceable("makes a constant on the device of its weights. Register it as a buffer")
        return super().create_arg(a)

    def current_device(self) -> fx.Proxy:
        """Stands for the device of the weights, which are on the meta device only while tracing."""
        nodes = (n for n in reversed(self.graph.nodes) if facts(n).reads_image)
        latest = next(node for node in nodes if isinstance(facts(node).value, Tensor))
        return self.create_proxy("call_function", getattr, (self.proxy(latest), "device"), {})

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        sources = [facts(source) for source in node.all_input_nodes]
        reads_image = node.op == "placeholder" or any(source.reads_image for source in sources)
        known = node.meta["branchify"] = Facts(None, tuple(self.calls), reads_image)
        given = [source.value for source in sources]
        known.value = next((value for value in given if isinstance(value, DoesNotRun)), None)
        if known.value is not None:
            return node
        versions = [(tensor, tensor._version) for tensor in tensors_in(given)]
        self.evaluating = True
        try:
            known.value = self._evaluate(node)
        except Exception as error:
            if node.op == "call_method" and node.target in ("item", "tolist", "numpy"):
                raise DataDependent from error
            known.value = DoesNotRun(known.path, error)
        finally:
            self.evaluating = False
        if not torch.is_grad_enabled() and tensors_in(known.value):
            raise Untraceable(
                "uses torch.no_grad or an autograd.Function, whose effect on gradients a trace would lose. "
                "Freeze layers with requires_grad_(False)"
            )
        known.writes = [tensor for tensor, version in versions if tensor._version != version]
        return node

    def _evaluate(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            return self.example
        if node.op == "get_attr":
            return attrgetter(str(node.target))(self.root).to("meta")
        if node.op == "output":
            return None
        return evaluate(node, module_of(node, self.root))


@contextmanager
def _stateless(module: nn.Module) -> Iterator[None]:
    """A forward that counts its calls or rebinds a buffer would do so only once, while it is traced."""

    def state() -> dict[str, object]:
        numbers = {name: value for name, value in vars(module).items() if type(value) in (int, float)}
        return numbers | {name: id(buffer) for name, buffer in module._buffers.items()}

    if not is_users(module):
        yield
        return
    attributes, buffers, before = dict(vars(module)), dict(module._buffers), state()
    try:
        yield
        after = state()
    finally:
        module._buffers.update(buffers)
        vars(module).update(attributes)
    if changed := [name for name in before if after.get(name, before[name]) != before[name]]:
        raise Untraceable(
            f"assigns to self.{changed[0]}, which a trace would freeze. Update a buffer in place"
        )
