"""What a rule is given, what it may record, and how it is found."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.node import map_arg
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import FrozenBatchNorm2d

from branchify._utils.introspect import is_frozen_batch_norm
from branchify.nn.programs.operations import function_names
from branchify.rewrite.analyse.widths import Dim, Width, fix, spaces_in
from branchify.rewrite.trace.node_facts import evaluate, facts

Dims = tuple[Dim, ...]


class Unsupported(Exception):
    """The rule does not cover this use. The channels involved then keep their width."""


@dataclass(frozen=True)
class Derived:
    """A number computed from channel counts, which follows them as they change."""

    sources: tuple[Width, ...]


@dataclass(frozen=True)
class Connection:
    """The channels that a conv or linear layer joins. `kernel` is its area."""

    inputs: Dim
    outputs: Dim
    groups: Dim = 1
    kernel: int = 1
    overlaps: bool = False
    transposed: bool = False  # its weight is (inputs, outputs of a group, ...)


@dataclass(frozen=True)
class ResizableLayer:
    """How to resize a module: the shapes of its tensors and the attributes that hold widths.

    `refresh(new, old)` recomputes any other state that depends on them. A tensor that is stored flat is
    described, and built, in its full shape; `refresh` flattens it.
    """

    tensors: Mapping[str, Dims]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    connection: Connection | None = None
    refresh: Callable[[Any, Any], None] | None = None


class Op:
    """One node, as its rule sees it.

    A rule returns the node's value with channel counts as `Width`s: `Dims` for a tensor or a shape, a
    `Dim` or `Derived` for a number, a tuple of these for a tuple.
    """

    def __init__(
        self, node: fx.Node, module: Any, known: Mapping[fx.Node, Any], shared: list[fx.Node]
    ) -> None:
        self.node, self.module, self._known, self._shared = node, module, known, shared
        self.args, self.kwargs = list(node.args), dict(node.kwargs)
        self.rewritten = False
        self.dropped = False
        self.keeps_a_width = False
        self.layer: ResizableLayer | None = None
        self.mac_factors: Dims = ()  # their product is the MACs of the traced batch

    @property
    def result(self) -> Any:
        return facts(self.node).value

    @property
    def shape(self) -> tuple[int, ...]:
        if not isinstance(self.result, Tensor):
            raise Unsupported
        return tuple(self.result.shape)

    @property
    def input(self) -> Dims:
        return self.dims(self.arg(0, "input"))

    @property
    def name(self) -> str:
        return operation_name(self.node) if self.module is None else type(self.module).__name__

    @property
    def place(self) -> str:
        return f"{self.name} at {facts(self.node).path or 'forward'}"

    def comes_from_trunk(self, dim: Dim) -> bool:
        """Whether a branch's node reads channels that were all made before the split."""
        return bool(self._shared) and set(spaces_in(dim)) <= set(spaces_in(self.symbolic(self._shared)))

    def measure_macs(self) -> int:
        """At the source's widths, for the traced batch."""
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            evaluate(self.node, self.module)
        return int(counter.get_total_flops()) // 2

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def concrete(self, arg: Any) -> Any:
        """An argument as it was when traced."""
        return map_arg(arg, lambda node: facts(node).value)

    def symbolic(self, arg: Any) -> Any:
        """An argument as earlier rules described it."""
        return map_arg(arg, self._known.__getitem__)

    def dims(self, arg: Any) -> Dims:
        if not isinstance(self.concrete(arg), Tensor):
            raise Unsupported
        dims: Dims = self.symbolic(arg)
        return dims

    def keep(self, dim: Dim) -> None:
        """Leave a width as it is, and have the plan say so."""
        self.keeps_a_width |= isinstance(dim, Width)
        fix(dim)

    def rewrite(self, position: int, name: str, value: Any) -> None:
        """Replace an argument. Each `Width` in it becomes its size in the branch."""
        if position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[name] = value
        self.rewritten = True


ChannelRule = Callable[[Op], Any]
_RULES: dict[object, ChannelRule] = {}


def rule(*keys: object) -> Callable[[ChannelRule], ChannelRule]:
    """Register a rule for module classes and their subclasses, functions, and space-separated names."""

    def register(function: ChannelRule) -> ChannelRule:
        for key in keys:
            _RULES.update(dict.fromkeys(key.split() if isinstance(key, str) else [key], function))
        return function

    return register


def operation_name(node: fx.Node) -> str:
    """The one name of `torch.add`, `x.add`, `x.add_` and `+`."""
    if isinstance(node.target, str):
        return node.target.removesuffix("_")
    # A user's own function gets a name that no rule has, whatever it is called.
    name = function_names().get(node.target, f"{node.target.__name__}()")
    return name.rpartition(".")[2].removesuffix("_")


def find_rule(item: nn.Module | fx.Node) -> ChannelRule | None:
    keys = type(item).__mro__ if isinstance(item, nn.Module) else (item.target, operation_name(item))
    found = next((_RULES[key] for key in keys if key in _RULES), None)
    if found is None and isinstance(item, nn.Module) and is_frozen_batch_norm(item):
        return _RULES[FrozenBatchNorm2d]
    return found


def is_leaf(module: nn.Module) -> bool:
    """Layers with a rule and torch's own are kept as modules. All others are traced through."""
    if isinstance(module, nn.Sequential | nn.Identity):
        return False
    return find_rule(module) is not None or type(module).__module__.startswith(("torch.nn.", "torch.ao."))
