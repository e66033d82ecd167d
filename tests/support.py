"""Small networks and independent measurements that the tests share."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import branchify

SMALL = (3, 32, 32)
SIGNAL = (2, 64)
CLIP = (3, 4, 16, 16)


def conv_block(inputs, outputs, stride=1, rank=2):
    conv = getattr(nn, f"Conv{rank}d")(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(conv, getattr(nn, f"BatchNorm{rank}d")(outputs), nn.ReLU())


def small_net(middle=None, classes=10, widths=(24, 48, 96), rank=2, channels=3):
    """Three plain stages, with `middle` on the channels of the second."""
    first, second, third = widths
    layers = {
        "stage1": conv_block(channels, first, 1, rank),
        "stage2": nn.Sequential(conv_block(first, second, 2, rank), conv_block(second, second, 1, rank)),
        "middle": nn.Identity() if middle is None else middle,
        "stage3": nn.Sequential(conv_block(second, third, 2, rank), conv_block(third, third, 1, rank)),
        "pool": getattr(nn, f"AdaptiveAvgPool{rank}d")(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(third, classes),
    }
    return nn.Sequential(OrderedDict(layers))


def signal_net(classes=5):
    """Takes `SIGNAL`."""
    return small_net(classes=classes, rank=1, channels=SIGNAL[0])


def video_net(classes=5):
    """Takes `CLIP`."""
    return small_net(classes=classes, widths=(12, 24, 48), rank=3)


class UNet(nn.Module):
    """Takes any size that 4 divides. With `auxiliary` it returns {"out": ..., "aux": ...}."""

    def __init__(self, classes=4, channels=3, widths=(16, 32, 64), rank=2, auxiliary=False):
        super().__init__()
        first, second, third = widths
        conv, transposed = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
        self.down1 = conv_block(channels, first, 1, rank)
        self.down2 = conv_block(first, second, 2, rank)
        self.down3 = nn.Sequential(conv_block(second, third, 2, rank), conv_block(third, third, 1, rank))
        self.up2 = transposed(third, second, 2, 2)
        self.merge2 = conv_block(2 * second, second, 1, rank)
        self.merge1 = conv_block(second + first, first, 1, rank)
        self.head = conv(first, classes, 1)
        self.aux_head = conv(second, classes, 1) if auxiliary else None

    def forward(self, x):
        fine = self.down1(x)
        middle = self.down2(fine)
        middle = self.merge2(torch.cat([self.up2(self.down3(middle)), middle], 1))
        out = self.head(self.merge1(torch.cat([F.interpolate(middle, fine.shape[2:]), fine], 1)))
        if self.aux_head is None:
            return out
        return {"out": out, "aux": F.interpolate(self.aux_head(middle), x.shape[2:])}


class TwoHeads(nn.Module):
    """Takes `SMALL`, and returns class logits (B, classes) and one number (B, 1)."""

    def __init__(self, classes=10):
        super().__init__()
        self.backbone = small_net()[:-1]
        self.label = nn.Linear(96, classes)
        self.number = nn.Linear(96, 1)

    def forward(self, x):
        features = self.backbone(x)
        return self.label(features), self.number(features)


class Apply(nn.Module):
    """A block whose forward is `function(self, x)`, holding the given layers and tensors."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def with_slow(cases, *slow):
    """As parameters, with the `slow` ones left to `make test-zoo`."""
    assert set(slow) <= set(cases)
    return [pytest.param(case, marks=[pytest.mark.zoo] * (case in slow)) for case in cases]


def with_quick(cases, *quick):
    """As parameters, with all but the `quick` ones left to `make test-zoo`."""
    assert set(quick) <= set(cases)
    return with_slow(cases, *(case for case in cases if case not in quick))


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


def assert_same_outputs(first, second):
    """Bit for bit, in a tensor, a tuple or a dict."""
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_rebuilt_faithfully(source, size):
    """With one branch and the source's weights, both modes give the source's outputs."""
    rebuilt = copy_weights(source, branchify.transform(source, n=1, input_size=size, init="fresh"))
    images = torch.randn(2, *size)
    for training in (False, True):
        outputs = []
        for model in (source, rebuilt):
            torch.manual_seed(1)
            with torch.no_grad():
                outputs.append(model.train(training)(images))
        assert_same_outputs(*outputs)


def assert_every_parameter_gets_a_gradient(ensemble, images):
    ensemble.zero_grad()
    sum(output.square().mean() for output in tree_leaves(ensemble.train()(images, members=True))).backward()
    assert [name for name, p in ensemble.named_parameters() if p.grad is None or p.grad.isnan().any()] == []


def assert_survives_saving(ensemble, images, folder, source=None):
    path = folder / "ensemble.safetensors"
    branchify.save(ensemble.eval(), path)
    loaded = branchify.load(path, model=source)
    path.unlink()
    with torch.no_grad():
        assert_same_outputs(loaded(images, members=True), ensemble(images, members=True))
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
