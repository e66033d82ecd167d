"""The module that `optimize` returns."""

from collections.abc import Callable
from typing import NoReturn, Self

import torch
from torch import Tensor, nn

from branchify._utils.introspect import format_size, unwrap
from branchify.errors import BranchifyError
from branchify.inference.assembly import Forward


class Optimized(nn.Module):
    """It holds no parameters, and is bound to its device, dtype and image size."""

    def __init__(self, forwards: list[Forward], example: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self._forwards, self._dtype, self._like = forwards, dtype, example[:0].clone()
        self.eval()

    def forward(self, x: Tensor, members: bool = False) -> Tensor:
        like = self._like
        if not isinstance(x, Tensor):
            raise BranchifyError(f"Expected a tensor of images; got {type(x).__name__}.")
        is_same_kind = x.is_floating_point() if like.is_floating_point() else x.dtype == like.dtype
        if x.shape[1:] != like.shape[1:] or x.device != like.device or not is_same_kind or not len(x):
            raise BranchifyError(
                f"This module was optimized for batches of {format_size(like.shape[1:])} in {like.dtype} on "
                f"{like.device}; got {tuple(x.shape)} in {x.dtype} on {x.device}. "
                "Optimize the model again with such an example."
            )
        if members and len(self._forwards) == 1:
            raise BranchifyError("Only an ensemble or a stack has members. Leave out members=True.")
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            result = self._forwards[bool(members)](
                x.to(like.dtype).contiguous(memory_format=torch.channels_last)
            )
        return result.to(x.dtype) if x.is_floating_point() else result

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        converted = fn(self._like.to(self._dtype))
        if (converted.device, converted.dtype) != (self._like.device, self._dtype):
            raise BranchifyError("An optimized module cannot be moved or cast. Do that first, then optimize.")
        return self

    def __getstate__(self) -> NoReturn:
        raise BranchifyError(
            "An optimized module is tuned to this process and cannot be saved or copied. "
            "Save the model that it was made from, and optimize it after loading."
        )

    def _save_to_state_dict(self, *_: object, **__: object) -> None:
        self.__getstate__()


def unoptimized(module: nn.Module) -> nn.Module:
    if isinstance(source := unwrap(module), Optimized):
        raise BranchifyError("The module is optimized already. Pass the model that it was made from.")
    return source
