"""The single networks of Table 1 in Lee and Lee (arXiv 2408.02307), for 32x32 images.

The paper does not spell out biases and shortcut norms. Those here give the table's parameter counts.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from torch import nn

from branchify.nn.paper_blocks import DenseLayer, PreActBlock


def _classifier(body: dict[str, nn.Module], width: int, num_classes: int, in_chans: int) -> nn.Module:
    head = {
        "bn": nn.BatchNorm2d(width),
        "relu": nn.ReLU(),
        "pool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(width, num_classes),
    }
    model = nn.Sequential(OrderedDict(body | head))
    vars(model).update(num_classes=num_classes, default_cfg={"input_size": (in_chans, 32, 32)})
    return model


def _resnet(
    stem: int,
    widths: Sequence[int],
    depths: Sequence[int],
    shortcut_norm: bool,
    num_classes: int,
    in_chans: int,
) -> nn.Module:
    body: dict[str, nn.Module] = {"conv1": nn.Conv2d(in_chans, stem, 3, padding=1)}
    inputs = stem
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True), start=1):
        first = PreActBlock(inputs, width, 1 if stage == 1 else 2, shortcut_norm)
        rest = (PreActBlock(width, width, 1, shortcut_norm) for _ in range(depth - 1))
        body[f"layer{stage}"] = nn.Sequential(first, *rest)
        inputs = width
    return _classifier(body, inputs, num_classes, in_chans)


def wrn28_10(num_classes: int = 100, in_chans: int = 3) -> nn.Module:
    return _resnet(16, (160, 320, 640), (4, 4, 4), False, num_classes, in_chans)


def resnet18(num_classes: int = 100, in_chans: int = 3) -> nn.Module:
    return _resnet(64, (64, 128, 256, 512), (2, 2, 2, 2), True, num_classes, in_chans)


def resnet34(num_classes: int = 100, in_chans: int = 3) -> nn.Module:
    return _resnet(64, (64, 128, 256, 512), (3, 4, 6, 3), True, num_classes, in_chans)


def densenet169(num_classes: int = 100, in_chans: int = 3) -> nn.Module:
    growth, width = 32, 64
    body: dict[str, nn.Module] = {"conv1": nn.Conv2d(in_chans, width, 3, padding=1)}
    for stage, depth in enumerate((6, 12, 32, 32), start=1):
        body[f"dense{stage}"] = nn.Sequential(*(DenseLayer(width + i * growth, growth) for i in range(depth)))
        width += depth * growth
        if stage < 4:
            body[f"transition{stage}"] = nn.Sequential(
                nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width // 2, 1), nn.AvgPool2d(2)
            )
            width //= 2
    return _classifier(body, width, num_classes, in_chans)


NETWORKS: dict[str, Callable[..., nn.Module]] = {
    network.__name__: network for network in (wrn28_10, resnet18, resnet34, densenet169)
}
