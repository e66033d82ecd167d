"""What tracing learns about each node, by running it on meta tensors."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate, map_arg

from branchify._utils.introspect import private_copy, tensors_of
from branchify._utils.randomness import OwnRandomness
from branchify.core.records import fields_of

# Their modules run on the meta device, and the tests of the zoo cover their forwards.
_LIBRARIES = ("torch.nn.", "timm.", "torchvision.models.", "torchvision.ops.", "branchify.")


@dataclass(eq=False)
class Call:
    """One call of a module while tracing."""

    path: str
    args: tuple[Any, ...]
    result: Any = None


@dataclass(frozen=True)
class Region:
    """The nodes that were made during one call of a module, or with no path, of a checkpointed function."""

    path: str | None
    orders: range
    args: tuple[Any, ...] = ()  # with nodes for tensors, like the result
    result: Any = None
    gradient_hook: Callable[..., Any] | None = None  # for a tensor's `register_hook`, which makes no nodes

    def positions(self, nodes: list[fx.Node]) -> range:
        """Where it lies among some of the graph's nodes, which are in order."""
        ends = (self.orders.start, self.orders.stop)
        return range(*(bisect_left(nodes, end, key=lambda node: facts(node).order) for end in ends))


@dataclass
class Facts:
    """What tracing learned about a node."""

    value: Any
    calls: tuple[Call, ...]
    reads_image: bool  # as opposed to a value made from weights alone
    writes: list[Tensor] = field(default_factory=list)
    order: int = 0  # how many nodes were made before it

    @property
    def path(self) -> str:
        """The innermost module that was running."""
        return self.calls[-1].path if self.calls else ""


def facts(node: fx.Node) -> Facts:
    known: Facts = node.meta["branchify"]
    return known


def module_of(node: fx.Node, root: nn.Module) -> nn.Module | None:
    return root.get_submodule(str(node.target)) if node.op == "call_module" else None


def is_users(module: nn.Module) -> bool:
    return not type(module).__module__.startswith(_LIBRARIES)


def storage(tensor: Tensor) -> int:
    """The same number for a tensor and all its views, `.data` and `.detach()` among them."""
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def tensors_in(value: Any) -> list[Tensor]:
    value = fields_of(value) or value
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


class Untraceable(Exception):
    """A trace would lose something. The message says what the module does, and one way round."""


class DoesNotRun(Exception):
    """An operation rejects its inputs. Also stands for the value of such an operation."""

    def __init__(self, path: str, cause: Exception) -> None:
        self.path, self.cause = path, cause


@torch.no_grad()
def evaluate(node: fx.Node, module: nn.Module | None) -> Any:
    """The result of a call, with its tensors on the meta device."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: facts(source).value)
    target: Any = node.target if module is None else module.forward
    if node.op == "call_method":
        # Meta tensors cannot be moved, and moving changes no shape.
        return args[0] if target in ("cpu", "cuda") else getattr(args[0], target)(*args[1:], **kwargs)
    is_users_code = _is_users_function(target) if module is None else is_users(module)
    try:
        with OwnRandomness() if is_users_code else nullcontext():
            return _to_meta(target(*args, **kwargs))
    except Exception as error:
        # Some of torch's layers read a value too, as a BatchNorm without momentum does its count.
        if not is_users_code and (module is None or "meta" not in str(error).lower()):
            raise
    # Code that is called as it is, and not traced into, may read its input: it gets real zeros.
    args, kwargs = map_aggregate((args, kwargs), _to_zeros)
    if module is not None:
        twin = private_copy(module).to_empty(device="cpu")
        for _, tensor in tensors_of(twin):
            tensor.data.zero_()
        target = twin.forward
    with OwnRandomness():
        return _to_meta(target(*args, **kwargs))


def _is_users_function(function: Any) -> bool:
    package = (getattr(function, "__module__", None) or "torch").partition(".")[0]
    return package not in ("torch", "torchvision", "timm", "builtins", "_operator", "math", "branchify")


def _to_zeros(value: Any) -> Any:
    return torch.zeros_like(value, device="cpu") if isinstance(value, Tensor) else value


def _to_meta(value: Any) -> Any:
    if all(tensor.is_meta for tensor in tensors_in(value)):
        return value
    return map_aggregate(value, lambda item: item.to("meta") if isinstance(item, Tensor) else item)
