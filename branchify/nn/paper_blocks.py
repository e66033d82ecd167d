"""The blocks of the paper's networks, which saved files may hold."""

import torch
from torch import Tensor, nn

from branchify._utils.pickling import stored


@stored
class PreActBlock(nn.Module):
    """A pre-activation residual block, with the stride on its second conv as the paper has it."""

    def __init__(self, inputs: int, width: int, stride: int, shortcut_norm: bool) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, width, 3, padding=1)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, padding=1)
        projects = stride != 1 or inputs != width
        self.shortcut = nn.Conv2d(inputs, width, 1, stride) if projects else nn.Identity()
        self.shortcut_bn = nn.BatchNorm2d(width) if projects and shortcut_norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv1(torch.relu(self.bn1(x)))
        return torch.add(self.conv2(torch.relu(self.bn2(y))), self.shortcut_bn(self.shortcut(x)))


@stored
class DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, 4 * growth, 1)
        self.bn2 = nn.BatchNorm2d(4 * growth)
        self.conv2 = nn.Conv2d(4 * growth, growth, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv1(torch.relu(self.bn1(x)))
        return torch.cat([x, self.conv2(torch.relu(self.bn2(y)))], 1)
