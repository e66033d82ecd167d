"""What tracing changes in torch and in users' files. Every other thread still gets the usual behaviour."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate

from branchify.nn.programs.operations import functions
from branchify.rewrite.trace.proxy import ValueProxy, is_instance, length, values_of

# fx patches nn.Module for the whole process, so two traces at once would undo each other's patches.
ONE_TRACE_AT_A_TIME = threading.RLock()

_TAKE_SIZES = ("zeros", "ones", "empty", "full", "rand", "randn", "arange", "linspace", "eye")
# Newer versions of torch call the first, older ones the second.
_CHECKPOINT_GENERATORS = (
    "_checkpoint_without_reentrant_generator_impl",
    "_checkpoint_without_reentrant_generator",
)


@contextmanager
def _replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def factories_recorded() -> Iterator[None]:
    """`torch.zeros(batch, 8)` would turn each size into a number before fx could see the call."""

    def recording(factory: Callable[..., Any]) -> Callable[..., Any]:
        def record(*args: Any, **kwargs: Any) -> Any:
            items: list[Any] = []
            map_aggregate((args, kwargs), items.append)
            proxy = next((item for item in items if isinstance(item, fx.Proxy)), None)
            if proxy is None:
                return factory(*args, **kwargs)
            return proxy.tracer.create_proxy("call_function", factory, args, kwargs)

        return record

    with ExitStack() as patches:
        for name in _TAKE_SIZES:
            patches.enter_context(_replaced(torch, name, recording(functions()[f"torch.{name}"])))
        yield


@contextmanager
def stand_ins_taken_for_tensors() -> Iterator[None]:
    """torch's own tests of a type would send the trace down a path that no real tensor takes."""
    as_tensor = functions()["torch.as_tensor"]
    is_of_type: Callable[..., bool] = torch.jit.isinstance

    def converted(data: Any, dtype: Any = None, device: Any = None) -> Any:
        if not isinstance(data, ValueProxy) or not is_instance(data, Tensor):
            return as_tensor(data, dtype=dtype, device=device)
        return data if dtype is device is None else data.to(device=device, dtype=dtype)

    with (
        _replaced(torch, "as_tensor", converted),
        _replaced(torch, "is_tensor", lambda obj: is_instance(obj, Tensor)),
        _replaced(torch.jit, "isinstance", lambda obj, kind: is_of_type(values_of(obj), kind)),
    ):
        yield


@contextmanager
def checkpoints_replaced_by(around: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """In this thread a checkpointed function is simply called, inside `around()`.

    `checkpoint` itself is imported by name all over, so this replaces the two things that it calls.
    """
    home: Any = torch.utils.checkpoint
    generator_name = next(name for name in _CHECKPOINT_GENERATORS if hasattr(home, name))
    reentrant, not_reentrant = home.CheckpointFunction, getattr(home, generator_name)
    thread = threading.get_ident()

    class Reentrant(reentrant):  # type: ignore[misc, valid-type]
        @staticmethod
        def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
            if threading.get_ident() != thread:
                return reentrant.apply(function, preserve_rng_state, *args)
            with around():
                return function(*args)

    def before_and_after(*args: Any, **kwargs: Any) -> Iterator[None]:
        if threading.get_ident() != thread:
            yield from not_reentrant(*args, **kwargs)
        else:
            with around():
                yield

    with (
        _replaced(home, "CheckpointFunction", Reentrant),
        _replaced(home, generator_name, before_and_after),
    ):
        yield


def show_values_to_builtins(module: nn.Module, undo: ExitStack) -> None:
    """Let `len(x)` and `isinstance(x, Tensor)` in the module's file answer as they do on a real run."""
    names = getattr(module.forward, "__globals__", None)
    if names is None or names.get("__name__", "").startswith("torch."):
        return
    for name, replacement in (("len", length), ("isinstance", is_instance)):
        if name not in names:
            names[name] = replacement
            undo.callback(names.pop, name)
