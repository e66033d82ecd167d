"""Small networks and independent measurements that the tests share."""

from collections import OrderedDict

import timm
import torch
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

SMALL = (3, 32, 32)


def build(spec, **options):
    library, _, name = spec.rpartition(":")
    if library == "torchvision":
        return torchvision.models.get_model(name, **options)
    return timm.create_model(name, **options)


def conv_block(inputs, outputs, stride=1):
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def small_net(middle=None, classes=10, widths=(24, 48, 96)):
    """Three plain stages, with `middle` on the channels of the second."""
    first, second, third = widths
    layers = {
        "stage1": conv_block(3, first),
        "stage2": nn.Sequential(conv_block(first, second, 2), conv_block(second, second)),
        "middle": nn.Identity() if middle is None else middle,
        "stage3": nn.Sequential(conv_block(second, third, 2), conv_block(third, third)),
        "pool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(third, classes),
    }
    return nn.Sequential(OrderedDict(layers))


class Apply(nn.Module):
    """A block whose forward is `function(self, x)`, holding the given layers and tensors."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def params_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


def macs_of(model, size):
    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(1, *size))
    return counter.get_total_flops() // 2


def randomise_scales(model):
    """Zeroed norms and tiny layer scales would hide a wrong residual path."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.squeeze().ndim <= 1:
                low, high = (-0.2, 0.2) if name.endswith(("bias", "running_mean")) else (0.6, 1.2)
                tensor.uniform_(low, high)
    return model


def copy_weights(source, ensemble):
    weights = source.state_dict()
    for part in (ensemble.trunk, *ensemble.branches):
        part.load_state_dict({name: weights[name] for name in part.state_dict()})
    return ensemble


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return list(a) == list(b) and all(a[k].dtype == b[k].dtype and torch.equal(a[k], b[k]) for k in a)
