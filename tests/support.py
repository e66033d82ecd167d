"""Small networks and independent measurements that the tests share."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import branchify

SMALL = (3, 32, 32)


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
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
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


def assert_rebuilt_faithfully(source, size):
    """With one branch and the source's weights, both modes give the source's outputs."""
    rebuilt = copy_weights(source, branchify.transform(source, n=1, input_size=size))
    images = torch.randn(2, *size)
    for training in (False, True):
        outputs = []
        for model in (source, rebuilt):
            torch.manual_seed(1)
            with torch.no_grad():
                outputs.append(model.train(training)(images))
        assert torch.equal(*outputs)


def assert_every_parameter_gets_a_gradient(ensemble, images):
    ensemble.zero_grad()
    ensemble.train()(images, members=True).square().mean().backward()
    assert [name for name, p in ensemble.named_parameters() if p.grad is None or p.grad.isnan().any()] == []


def assert_survives_saving(ensemble, images, folder, source=None):
    path = folder / "ensemble.safetensors"
    branchify.save(ensemble.eval(), path)
    loaded = branchify.load(path, model=source)
    path.unlink()
    with torch.no_grad():
        assert torch.equal(loaded(images, members=True), ensemble(images, members=True))
    assert loaded.plan == ensemble.plan


def assert_parity(source, ensemble, size, tolerance=0.02):
    """By torch's own counter, which also confirms the plan's figures."""
    params, macs = params_of(ensemble), macs_of(ensemble, size)
    assert params == pytest.approx(params_of(source), rel=tolerance)
    assert macs == pytest.approx(macs_of(source, size), rel=tolerance)
    assert (ensemble.plan.ensemble.params, ensemble.plan.ensemble.macs) == (params, macs)


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return list(a) == list(b) and all(a[k].dtype == b[k].dtype and torch.equal(a[k], b[k]) for k in a)
