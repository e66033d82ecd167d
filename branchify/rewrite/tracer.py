"""An fx tracer that runs each operation on meta tensors as it records it, so that shapes are known."""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate, map_arg

from branchify.operations import expect


@dataclass(eq=False)
class Call:
    """One call of a module while tracing."""

    path: str
    args: tuple[Any, ...]
    result: Any = None


@dataclass
class Facts:
    """What tracing learned about a node."""

    value: Any
    calls: tuple[Call, ...]
    writes: list[Tensor] = field(default_factory=list)

    @property
    def path(self) -> str:
        """The innermost module that was running."""
        return self.calls[-1].path if self.calls else ""


def facts(node: fx.Node) -> Facts:
    known: Facts = node.meta["branchify"]
    return known


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


class DataDependent(Exception):
    """Python code needs the contents of a tensor."""


class DoesNotRun(Exception):
    """An operation rejects its inputs. Also stands for the value of such an operation."""

    def __init__(self, path: str, cause: Exception) -> None:
        self.path, self.cause = path, cause


class ValueProxy(fx.Proxy):
    """A proxy that can answer the questions Python asks about shapes."""

    tracer: "ValueTracer"

    def __getattr__(self, name: str) -> Any:
        value = facts(self.node).value
        if name.startswith("__") or isinstance(value, DoesNotRun):
            return super().__getattr__(name)
        found = getattr(value, name)
        if name in ("ndim", "dim", "ndimension"):
            return found
        if callable(found):
            return super().__getattr__(name)
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def __bool__(self) -> bool:
        value = facts(self.node).value
        if isinstance(value, tuple | list):
            return bool(value)
        condition = self if isinstance(value, bool) else operator.ne(self, 0)
        return bool(self.tracer.settle(condition))

    def __index__(self) -> int:
        return operator.index(self.tracer.settle(self))

    def __int__(self) -> int:
        return int(self.tracer.settle(self))

    def __float__(self) -> float:
        return float(self.tracer.settle(self))

    def __len__(self) -> int:
        return int(_length(self))

    def __iter__(self) -> Iterator[fx.Proxy]:
        return (operator.getitem(self, index) for index in range(len(self)))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})

    def _augment(self, in_place: Callable[..., Any], plain: Callable[..., Any], other: Any) -> fx.Proxy:
        # fx would turn `x += y` into `x + y`, which other names for x never see.
        function = in_place if isinstance(facts(self.node).value, Tensor) else plain
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    def __iadd__(self, other: Any) -> fx.Proxy:
        return self._augment(operator.iadd, operator.add, other)

    def __isub__(self, other: Any) -> fx.Proxy:
        return self._augment(operator.isub, operator.sub, other)

    def __imul__(self, other: Any) -> fx.Proxy:
        return self._augment(operator.imul, operator.mul, other)

    def __itruediv__(self, other: Any) -> fx.Proxy:
        return self._augment(operator.itruediv, operator.truediv, other)


def _length(item: Any) -> Any:
    if not isinstance(item, ValueProxy):
        return len(item)
    value = facts(item.node).value
    if isinstance(value, DoesNotRun):
        raise value
    return item.size(0) if isinstance(value, Tensor) else len(value)


def _is_instance(item: Any, kinds: Any) -> bool:
    return isinstance(facts(item.node).value if isinstance(item, ValueProxy) else item, kinds)


class ValueTracer(fx.Tracer):
    """Traces `model(example)`. An operation that fails is recorded too: it may turn out to be unused."""

    proxy_buffer_attributes = True

    def __init__(self, example: Tensor, is_leaf: Callable[[nn.Module], bool]) -> None:
        super().__init__()
        self.example = example
        self.is_leaf = is_leaf
        self.calls: list[Call] = []
        self.evaluating = False
        self.patches = ExitStack()

    def trace(self, root: Any, concrete_args: Any = None) -> fx.Graph:
        with self.patches:
            return super().trace(root)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        # Calling the model, not its forward, keeps its hooks and its other arguments' defaults.
        return self.root, [self.create_proxy("placeholder", "x", (), {})]

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m is not self.root and self.is_leaf(m)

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
        self.calls.append(call)
        if not self.is_leaf_module(m, call.path):
            self._show_values_to_builtins(m)
        call.result = super().call_module(m, forward, args, kwargs)
        self.calls.pop()
        return call.result

    def _show_values_to_builtins(self, module: nn.Module) -> None:
        """Let `len(x)` and `isinstance(x, Tensor)` in the module's file answer as they do on a real run."""
        names = getattr(module.forward, "__globals__", None)
        if names is None or names.get("__name__", "").startswith("torch."):
            return
        for name, replacement in (("len", _length), ("isinstance", _is_instance)):
            if name not in names:
                names[name] = replacement
                self.patches.callback(names.pop, name)

    def settle(self, proxy: fx.Proxy) -> Any:
        """The value of a size that Python needs now, with a node that checks it on later runs."""
        value = facts(proxy.node).value
        if isinstance(value, DoesNotRun):
            raise value
        if isinstance(value, Tensor):
            raise DataDependent
        message = (
            f"{self.calls[-1].path or 'The model'} decides what to do from the size or type of its input, "
            "and this input differs from the traced one. Transform again with this input_size."
        )
        self.create_proxy("call_function", expect, (proxy, value, message), {})
        return value

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        known = node.meta["branchify"] = Facts(None, tuple(self.calls))
        given = [facts(source).value for source in node.all_input_nodes]
        known.value = next((value for value in given if isinstance(value, DoesNotRun)), None)
        if known.value is not None:
            return node
        versions = [(tensor, tensor._version) for tensor in tensors_in(given)]
        self.evaluating = True
        try:
            known.value = _to_meta(self._evaluate(node))
        except Exception as error:
            if node.op == "call_method" and node.target in ("item", "tolist", "numpy"):
                raise DataDependent from error
            known.value = DoesNotRun(known.path, error)
        finally:
            self.evaluating = False
        known.writes = [tensor for tensor, version in versions if tensor._version != version]
        return node

    def _evaluate(self, node: fx.Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: facts(source).value)
        target: Any = node.target
        if node.op == "placeholder":
            return self.example
        if node.op == "get_attr":
            return operator.attrgetter(target)(self.root)
        if node.op == "output":
            return args[0]
        if node.op == "call_module":
            return self.root.get_submodule(target).forward(*args, **kwargs)
        if node.op == "call_method":
            # Meta tensors cannot be moved, and moving changes no shape.
            return args[0] if target in ("cpu", "cuda") else getattr(args[0], target)(*args[1:], **kwargs)
        if _is_users_function(target):
            # A function hidden with torch.fx.wrap may read its input, so it gets real zeros.
            args, kwargs = map_aggregate((args, kwargs), _to_zeros)
        return target(*args, **kwargs)


def _is_users_function(function: Any) -> bool:
    package = (getattr(function, "__module__", None) or "torch").partition(".")[0]
    return package not in ("torch", "torchvision", "builtins", "_operator", "math", "branchify")


def _to_zeros(value: Any) -> Any:
    return torch.zeros_like(value, device="cpu") if isinstance(value, Tensor) else value


def _to_meta(value: Any) -> Any:
    if all(tensor.is_meta for tensor in tensors_in(value)):
        return value
    return map_aggregate(value, lambda item: item.to("meta") if isinstance(item, Tensor) else item)
