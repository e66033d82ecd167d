"""The networks that are trained from scratch."""

import torch
from timm.models.resnet import BasicBlock, ResNet
from torch import Tensor, nn


def small_resnet(num_classes: int) -> nn.Module:
    """1.2 M parameters, for a few thousand photos. A stem that cuts patches is quick on a CPU."""
    model = ResNet(BasicBlock, (1, 1, 1, 1), num_classes, channels=(32, 64, 128, 256))
    model.conv1, model.maxpool = nn.Conv2d(3, model.bn1.num_features, 4, 4, bias=False), nn.Identity()
    return model


def _two_convs(inputs: int, outputs: int) -> nn.Sequential:
    def conv(channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(*conv(inputs), *conv(outputs))


class UNet(nn.Module):
    """Four levels, each twice as wide as the last."""

    def __init__(self, num_classes: int, width: int = 16) -> None:
        super().__init__()
        self.down1 = _two_convs(3, width)
        self.down2 = nn.Sequential(nn.MaxPool2d(2), _two_convs(width, 2 * width))
        self.down3 = nn.Sequential(nn.MaxPool2d(2), _two_convs(2 * width, 4 * width))
        self.down4 = nn.Sequential(nn.MaxPool2d(2), _two_convs(4 * width, 8 * width))
        self.up3 = nn.ConvTranspose2d(8 * width, 4 * width, 2, 2)
        self.merge3 = _two_convs(8 * width, 4 * width)
        self.up2 = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2)
        self.merge2 = _two_convs(4 * width, 2 * width)
        self.up1 = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.merge1 = _two_convs(2 * width, width)
        self.head = nn.Conv2d(width, num_classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        first = self.down1(x)
        second = self.down2(first)
        third = self.down3(second)
        x = self.merge3(torch.cat([self.up3(self.down4(third)), third], 1))
        x = self.merge2(torch.cat([self.up2(x), second], 1))
        return self.head(self.merge1(torch.cat([self.up1(x), first], 1)))
