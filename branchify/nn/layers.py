"""The layers that an ensemble may hold and its source did not."""

import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.pickling import stored
from branchify.errors import BranchifyError


@stored
class GroupedLinear(nn.Module):
    """A linear layer in independent groups: a grouped 1x1 conv for channels-last tensors."""

    EQUATION = "...gi,goi->...go"

    def __init__(self, in_features: int, out_features: int, groups: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.groups = groups
        self.weight = nn.Parameter(torch.empty(out_features, in_features // groups))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return self._group_by_group(x)
        weight = self.weight.unflatten(0, (self.groups, -1))
        y = torch.einsum(self.EQUATION, x.unflatten(-1, (self.groups, -1)), weight).flatten(-2)
        # Under autocast the bias is still float32, and would promote the result.
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def _group_by_group(self, x: Tensor) -> Tensor:
        """Engines pack a linear layer's weights beforehand, which they do not do for an einsum."""
        inputs, outputs = self.in_features // self.groups, self.out_features // self.groups
        results = []
        for group in range(self.groups):
            rows = slice(group * outputs, (group + 1) * outputs)
            bias = None if self.bias is None else self.bias[rows]
            results.append(
                nn.functional.linear(x.narrow(-1, group * inputs, inputs), self.weight[rows], bias)
            )
        return torch.cat(results, -1)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, groups={self.groups}, bias={self.bias is not None}"


_running_block: ContextVar[tuple[nn.Module, Callable[..., Any]] | None] = ContextVar("block", default=None)


@stored
class GradientHook:
    """As a forward hook, it does what `tensor.register_hook(hook)` did in the source's forward."""

    def __init__(self, hook: Callable[..., Any] | None) -> None:
        self.hook = hook

    def __call__(self, scope: nn.Module, args: object, tensor: Tensor) -> None:
        if self.hook and tensor.requires_grad:
            tensor.register_hook(self.hook)

    def __deepcopy__(self, memo: object) -> "GradientHook":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.hook:
            warnings.warn("The gradient hooks that the source's forward sets are not pickled.", stacklevel=2)
        return GradientHook, (None,)


@stored
class Scope(nn.Module):
    """Stands in for a block of the source, so that the layers inside keep their names.

    The block's forward is part of its Subnet's program, which calls the Scope only while it has hooks.
    """

    runs_only_for_hooks = True

    def call_as(self, forward: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """`self(*args)`, hooks and all, with `forward` as the block's steps."""
        token = _running_block.set((self, forward))
        try:
            return self(*args)
        finally:
            _running_block.reset(token)

    def forward(self, *args: Any) -> Any:
        running = _running_block.get()
        if running is None or running[0] is not self:
            raise BranchifyError(
                "A block of an ensemble runs only as a part of its trunk or branch. "
                "Call that, and read the block's result with register_forward_hook."
            )
        return running[1](*args)

    def __getitem__(self, key: int | str) -> nn.Module:
        if isinstance(key, int) and key < 0:
            return list(self.children())[key]
        if str(key) not in self._modules:
            raise IndexError(f"No child {key!r} here, only {list(self._modules)}")
        return self.get_submodule(str(key))

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[nn.Module]:
        return self.children()
