"""The stand-in that a forward receives for each tensor and size while it is traced."""

import operator
import sys
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from torch import Tensor, fx
from torch.fx.node import map_aggregate

from branchify.nn.operations import expect
from branchify.rewrite.trace.node_facts import DoesNotRun, facts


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
        if name == "device" and self.node.op == "get_attr":
            # Or the weight would be copied to wherever its device is asked for.
            return self.tracer.current_device()  # type: ignore[attr-defined]
        if callable(found):
            return super().__getattr__(name)
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def __bool__(self) -> bool:
        value = facts(self.node).value
        if isinstance(value, tuple | list):
            return bool(value)
        condition = self if isinstance(value, bool) else operator.ne(self, 0)
        return bool(_settle(condition))

    def __index__(self) -> int:
        value = _settle(self)
        next(iter(reversed(self.node.graph.nodes))).meta["asked_at"] = _callers_instruction()
        return operator.index(value)

    @classmethod
    def __torch_function__(cls, orig_method: Any, types: Any, args: Any = None, kwargs: Any = None) -> Any:
        # torch asks each size for its number while it picks an overload, and then hands the call to us.
        # Nothing was decided by that number, so its guard goes.
        proxies: list[Any] = []
        map_aggregate((args, kwargs), proxies.append)
        graph, here = next(p for p in proxies if isinstance(p, cls)).node.graph, _callers_instruction()
        for node in list(takewhile(lambda node: node.meta.get("asked_at") == here, reversed(graph.nodes))):
            graph.erase_node(node)
        return super().__torch_function__(orig_method, types, args, kwargs)

    def __int__(self) -> int:
        return int(_settle(self))

    def __float__(self) -> float:
        return float(_settle(self))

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


def _callers_instruction() -> tuple[object, int]:
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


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
