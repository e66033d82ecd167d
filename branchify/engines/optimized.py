"""The module that `optimize` returns."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from branchify._utils.introspect import format_size, unwrap
from branchify.core.outputs import map_outputs
from branchify.engines.accelerate import Accelerated
from branchify.engines.int8 import Int8Change
from branchify.engines.staged import AcceleratedStages
from branchify.errors import BranchifyError


class Optimized(nn.Module):
    """It is bound to its device, dtype and input size."""

    def __init__(
        self, run: Accelerated | AcceleratedStages, example: Tensor, dtype: torch.dtype, has_members: bool
    ) -> None:
        """With `has_members`, `run` gives the output and the members' outputs as a pair."""
        super().__init__()
        self._run, self._has_members = run, has_members
        # An empty batch. As its one parameter, it tells callers which device to send inputs to.
        self._like = nn.Parameter(example[:0].clone(), requires_grad=False)
        self._dtype = dtype
        self.engine = run.engine
        self.milliseconds = run.milliseconds  # of each engine on the example, if several were timed
        self.int8: Int8Change | None = None
        self.eval()

    def forward(self, x: Tensor, members: bool = False) -> Any:
        self._require_like_example(x)
        if members and not self._has_members:
            raise BranchifyError("Only an ensemble or a stack has members. Leave out members=True.")
        output = self._run(x)
        return map_outputs(partial(_as_answer_to, x), output[bool(members)] if self._has_members else output)

    def _require_like_example(self, x: Tensor) -> None:
        like = self._like
        if not isinstance(x, Tensor):
            raise BranchifyError(f"Expected a tensor; got {type(x).__name__}.")
        is_same_kind = x.is_floating_point() if like.is_floating_point() else x.dtype == like.dtype
        if x.shape[1:] != like.shape[1:] or x.device != like.device or not is_same_kind:
            raise BranchifyError(
                f"This module was optimized for batches of {format_size(like.shape[1:])} in {like.dtype} on "
                f"{like.device}; got {tuple(x.shape)} in {x.dtype} on {x.device}. "
                "Optimize the model again with such an example."
            )
        if not len(x):
            raise BranchifyError("The batch is empty, and an optimized module needs one input or more.")

    def extra_repr(self) -> str:
        timed = [f"{name}: {milliseconds:.3g} ms" for name, milliseconds in self.milliseconds.items()]
        refused = [f"{name}: {reason}" for name, reason in self._run.refusals.items()]
        return "\n".join(
            [f"engine={self.engine!r}", *timed, *refused, *([str(self.int8)] if self.int8 else [])]
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        converted = fn(self._like.detach().to(self._dtype))
        if (converted.device, converted.dtype) != (self._like.device, self._dtype):
            raise BranchifyError("An optimized module cannot be moved or cast. Do that first, then optimize.")
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies share the engine, which nothing changes."""
        twin = object.__new__(type(self))
        vars(twin).update(deepcopy(vars(self), memo | {id(self._run): self._run}))
        return twin._apply(lambda like: like.to(self._like.device))

    def __getstate__(self) -> NoReturn:
        raise BranchifyError(
            "An optimized module is tuned to this process and cannot be saved. "
            "Save the model that it was made from, and optimize it after loading."
        )

    def _save_to_state_dict(self, *_: object, **__: object) -> None:
        self.__getstate__()


def _as_answer_to(x: Tensor, y: Tensor) -> Tensor:
    return (y.to(x.dtype) if x.is_floating_point() and y.is_floating_point() else y).contiguous()


def unoptimized(module: nn.Module) -> nn.Module:
    if isinstance(source := unwrap(module), Optimized):
        raise BranchifyError("The module is optimized already. Pass the model that it was made from.")
    return source
