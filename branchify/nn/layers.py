"""The layers that an ensemble may hold and its source did not."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn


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
        weight = self.weight.unflatten(0, (self.groups, -1))
        y = torch.einsum(self.EQUATION, x.unflatten(-1, (self.groups, -1)), weight).flatten(-2)
        # Under autocast the bias is still float32, and would promote the result.
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, groups={self.groups}, bias={self.bias is not None}"


class Scope(nn.Module):
    """Stands in for a block of the source, so that the layers inside keep their names.

    It is not called: the block's forward is part of its Subnet's program.
    """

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
