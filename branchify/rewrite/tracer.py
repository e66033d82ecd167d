"""An fx tracer that runs each operation on meta tensors as it records it, so that shapes are known."""

from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate

from branchify.meta_kernels import FastMeta
from branchify.operations import functions
from branchify.rewrite.facts import Call, DoesNotRun, Facts, evaluate, facts, module_of, tensors_in
from branchify.rewrite.proxy import DataDependent, ValueProxy, is_instance, length

_FACTORIES = ("zeros", "ones", "empty", "full", "rand", "randn", "arange", "linspace", "eye")


class HiddenGradient(Exception):
    """Code runs under no_grad or in an autograd.Function, and a trace would lose that."""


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
        self.evaluating = False
        self.patches = ExitStack()

    def trace(self, root: Any, concrete_args: Any = None) -> fx.Graph:
        with self.patches, torch.enable_grad(), FastMeta():
            for name in _FACTORIES:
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
        try:
            if is_leaf:
                call.result = self.create_proxy("call_module", call.path, args, kwargs)
            else:
                self._show_values_to_builtins(m)
                call.result = forward(*args, **kwargs)
        except (DataDependent, DoesNotRun):
            raise
        except Exception:
            if is_leaf or m is self.root:
                raise
            for node in reversed(list(self.graph.nodes)[node_count:]):
                self.graph.erase_node(node)
            self.opaque.add(m)
            self.calls = callers
            return self.call_module(m, forward, args, kwargs)
        self.calls = callers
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
            raise HiddenGradient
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
