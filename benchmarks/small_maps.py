"""Convs as matrix products, which train several times as fast on a CPU when a feature map is 2x2."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class ConvsAsProducts(TorchFunctionMode):
    """Gives the same values. It is fastest with weights in channels_last."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (_conv2d if function is F.conv2d else function)(*args, **kwargs or {})


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride, padding, dilation, groups: int) -> Tensor:
    batch, _, height, width = x.shape
    kernel = weight.shape[2:]
    one_hot = torch.eye(height * width).view(-1, 1, height, width)
    taps = F.conv2d(one_hot, torch.eye(kernel.numel()).view(-1, 1, *kernel), None, stride, padding, dilation)
    by_group = x.flatten(2).unflatten(1, (groups, -1)).permute(1, 0, 3, 2)
    patches = taps.flatten(2).permute(2, 1, 0).flatten(0, 1) @ by_group.contiguous()
    matrices = weight.permute(0, 2, 3, 1).reshape(groups, len(weight) // groups, -1)
    rows = patches.reshape(groups, -1, matrices.shape[2])
    products = torch.cat([F.linear(*pair) for pair in zip(rows, matrices, strict=True)], 1)
    products = products if bias is None else products + bias
    return products.view(batch, *taps.shape[2:], -1).permute(0, 3, 1, 2)
