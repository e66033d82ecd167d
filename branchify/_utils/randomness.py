"""Random numbers that leave torch's global generators, which every thread shares, alone."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


class OwnRandomness(TorchDispatchMode):
    """Inside it, this thread's operations draw from a generator of their own.

    With `each_from_the_seed`, what an operation draws does not depend on the operations before it.
    """

    def __init__(self, seed: int = 0, *, each_from_the_seed: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seed, self.each_from_the_seed = seed, each_from_the_seed
        self.generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_random(func) or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        devices = (arg.device for arg in args if isinstance(arg, Tensor))
        device = torch.device(kwargs.get("device") or next(devices, "cpu"))
        if device.type == "meta":
            return func(*args, **kwargs)
        if self.each_from_the_seed or device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self.seed)
        if overload := _taking_a_generator(func):
            return overload(*args, **kwargs | {"generator": self.generators[device]})
        return _borrowing_the_global_generator(self.generators[device], func, args, kwargs)


@cache
def _taking_a_generator(operator: Any) -> Any:
    """The form of an operator that also takes `generator=`, if it has one."""

    def other_arguments(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if a.name != "generator"]

    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        takes_one = any(a.name == "generator" and a.kwarg_only for a in overload._schema.arguments)
        if takes_one and other_arguments(overload) == other_arguments(operator):
            return overload
    return None


def _borrowing_the_global_generator(own: torch.Generator, operator: Any, args: Any, kwargs: Any) -> Any:
    backend: Any = torch if own.device.type == "cpu" else torch.get_device_module(own.device)
    where = () if own.device.type == "cpu" else (own.device,)
    before = backend.get_rng_state(*where)
    backend.set_rng_state(own.get_state(), *where)
    try:
        return operator(*args, **kwargs)
    finally:
        own.set_state(backend.get_rng_state(*where))
        backend.set_rng_state(before, *where)
