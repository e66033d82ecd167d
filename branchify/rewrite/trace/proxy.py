"""The stand-in that a forward receives for each tensor and size while it is traced."""

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor, device, fx
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from branchify.core.records import fields_of
from branchify.nn.programs.operations import expect
from branchify.rewrite.trace.node_facts import DoesNotRun, Untraceable, facts
from branchify.rewrite.trace.size_tests import SITE, Site, compares_two_maps


class DataDependent(Exception):
    """Python code needs the contents of a tensor."""


class ValueProxy(fx.Proxy):
    """A proxy that can answer the questions Python asks about shapes."""

    def __getattr__(self, name: str) -> Any:
        value = facts(self.node).value
        if name.startswith("__") or isinstance(value, DoesNotRun):
            return super().__getattr__(name)
        found = getattr(value, name)
        if name in ("ndim", "dim", "ndimension"):
            return found
        if name == "requires_grad":
            # Activations are traced as they are in training. `fidelity` finds code that this misleads.
            return found if self.node.op == "get_attr" else True
        if name == "register_hook":
            return partial(self.tracer.hook_gradient, self)  # type: ignore[attr-defined]
        if name == "device" and self.node.op == "get_attr":
            # Or the weight would be copied to wherever its device is asked for.
            return self.tracer.current_device()  # type: ignore[attr-defined]
        if callable(found):
            return super().__getattr__(name)
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "requires_grad", "grad"):
            raise Untraceable(f"assigns to a tensor's .{name}, which a trace would miss. Work in place")
        super().__setattr__(name, value)

    def __hash__(self) -> int:
        """All the stand-ins for the device are one key of a dict, as the device itself is."""
        return 0 if _is_device(self) else id(self)

    def __eq__(self, other: object) -> Any:
        if _is_device(self) and _is_device(other):
            return True
        return self.tracer.create_proxy("call_function", operator.eq, (self, other), {})

    def __bool__(self) -> bool:
        value = facts(self.node).value
        if isinstance(value, tuple | list):
            return bool(value)
        if not isinstance(value, bool):
            return bool(_settle(operator.ne(self, 0)))
        if not compares_two_maps(self.node):
            return bool(_settle(self))
        site, if_unequal = _callers_instruction(), self.node.target is operator.ne
        if site in self.tracer.taken_as_unequal:  # type: ignore[attr-defined]
            return if_unequal
        _settle(self)
        if value != if_unequal:
            next(iter(reversed(self.node.graph.nodes))).meta[SITE] = site
        return value

    def __index__(self) -> int:
        value = _settle(self)
        guard = next(iter(reversed(self.node.graph.nodes)))
        guard.meta["asked_at"] = _callers_instruction()
        return operator.index(value)

    @classmethod
    def __torch_function__(cls, orig_method: Any, types: Any, args: Any = None, kwargs: Any = None) -> Any:
        # torch asks each size for its number while it picks an overload, and then hands the call to us.
        # Nothing was decided by that number, so its guard goes.
        items: list[Any] = []
        map_aggregate((args, kwargs), items.append)
        graph = next(item for item in items if isinstance(item, cls)).node.graph
        this_call = _callers_instruction()
        guards = takewhile(lambda node: node.meta.get("asked_at") == this_call, reversed(graph.nodes))
        for guard in list(guards):
            graph.erase_node(guard)
        return super().__torch_function__(orig_method, types, args, kwargs)

    def __int__(self) -> int:
        return int(_settle(self))

    def __float__(self) -> float:
        return float(_settle(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(_settle(self), digits)

    def __len__(self) -> int:
        return int(length(self))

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


def _is_device(item: object) -> bool:
    value = facts(item.node).value if isinstance(item, ValueProxy) else None
    return isinstance(value, device) and value.type == "meta"


def _callers_instruction() -> Site:
    """Where the model's code is: the same for everything that torch does to serve one of its calls."""
    model_frame = sys._getframe(2)  # past this function and the proxy's method
    return model_frame.f_code, model_frame.f_lasti


def nodes_of(value: Any) -> Any:
    """A module's arguments or result as they are now: nodes for proxies, and None for what is not data."""
    if isinstance(value, fx.Proxy):
        return value.node
    value = fields_of(value) or value
    if isinstance(value, dict):
        return {key: nodes_of(item) for key, item in value.items() if type(key) in (int, str)}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(nodes_of, value))
    return value if type(value) in (bool, int, float, str) else None


def values_of(item: Any) -> Any:
    """With each proxy's value in its place, in the same kinds of container."""
    return pytree.tree_map_only(ValueProxy, lambda proxy: facts(proxy.node).value, item)


def length(item: Any) -> Any:
    if not isinstance(item, ValueProxy):
        return len(item)
    value = facts(item.node).value
    if isinstance(value, DoesNotRun):
        raise value
    return item.size(0) if isinstance(value, Tensor) else len(value)


def is_instance(item: Any, kinds: Any) -> bool:
    return isinstance(facts(item.node).value if isinstance(item, ValueProxy) else item, kinds)


def _settle(proxy: fx.Proxy) -> Any:
    """The value of a size that Python needs now, with a node that checks it on later runs."""
    value = facts(proxy.node).value
    if isinstance(value, DoesNotRun):
        raise value
    if isinstance(value, Tensor):
        raise DataDependent
    guard = proxy.tracer.create_proxy("call_function", expect, (proxy, value, ""), {}).node
    guard.update_arg(
        2,
        f"{facts(guard).path or 'The model'} decides what to do from the size or type of its input, "
        "and this input differs from the traced one. Transform again with this input_size.",
    )
    return value
