"""Notice random numbers that a forward draws apart from its input, which a trace would freeze."""

import pickle
import random
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np

from branchify._utils.meta_kernels import FastMeta
from branchify._utils.randomness import is_random
from branchify.rewrite.trace.node_facts import Untraceable

ADVICE = "Draw them from the input, as torch.rand_like(x) does, or use DropPath or Dropout"
_PYTHONS, _NUMPYS = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]  # the global generators
_NOT_THE_MODEL = ("torch.", "branchify.")


class NoFrozenDraws(FastMeta):
    """Stops this thread from drawing from torch while `is_tracing()`, where nothing would record it."""

    def __init__(self, is_tracing: Callable[[], bool]) -> None:
        super().__init__()
        self.is_tracing = is_tracing

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_tracing() and is_random(func):
            raise Untraceable(f"draws random numbers that do not depend on its input. {ADVICE}")
        return super().__torch_dispatch__(func, types, args, kwargs)


def python_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def this_thread_drew(state_before: bytes, again: Callable[[], object]) -> bool:
    """Whether the work since `state_before` drew from Python or NumPy. `again` repeats that work."""
    if python_random_state() == state_before:
        return False
    if threading.active_count() == 1 or sys.getprofile() is not None:
        return True
    # All threads share those generators, so look at the code that this one runs.
    suspects = []

    def watch(frame: FrameType, event: str, called: object) -> None:
        from_python = event == "c_call" and _owner(called) is _PYTHONS
        # A profiler is not told of calls to NumPy's compiled methods.
        if from_python or (event == "call" and _names_numpys_generator(frame)):
            suspects.append(frame.f_code)

    sys.setprofile(watch)
    try:
        with suppress(Exception):
            again()
    finally:
        sys.setprofile(None)
    return bool(suspects)


def _names_numpys_generator(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__", "").startswith(_NOT_THE_MODEL):
        return False
    names = frame.f_code.co_names
    values = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    return any(
        value is np.random or (value is np and "random" in names) or _owner(value) is _NUMPYS
        for value in values
    )


def _owner(method: object) -> object:
    is_method = type(method) in (type(random.random), type(random.randint), type(np.random.rand))
    return getattr(method, "__self__", None) if is_method else None
