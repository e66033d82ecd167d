"""Layers that cannot be traced into, and the hook that teaches the rewrite to resize them."""

import pytest
import torch
from torch import nn

import branchify
from branchify import BranchifyError, register_rule
from branchify.rewrite.analyse.rules import registry
from tests.support import (
    SMALL,
    Apply,
    assert_every_parameter_gets_a_gradient,
    assert_parity,
    assert_rebuilt_faithfully,
    assert_survives_saving,
    copy_weights,
    small_net,
    with_quick,
)


@pytest.fixture(autouse=True)
def forget_rules(monkeypatch):
    monkeypatch.setattr(registry, "_RULES", dict(registry._RULES))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class ReverseGradient(nn.Module):
    def forward(self, x):
        return Reverse.apply(x)


class ScaleWithoutGradient(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            scale = x.abs().mean()
        return x / scale


class ChecksExactType(nn.Module):
    """Like einops, it picks its backend by the tensor's class."""

    def __init__(self, channels=48):
        super().__init__()
        self.channels = channels
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x):
        return {torch.Tensor: self.norm}[type(x)](x).view(len(x), self.channels, *x.shape[2:])


class ReadsValues(nn.Module):
    def forward(self, x):
        return -x if x.sum() > 0 else x


def first_branch_width(source):
    return branchify.transform(source, input_size=SMALL).branches[0].stage3[0][0].in_channels


@pytest.mark.parametrize("layer", [ReverseGradient, ChecksExactType])
def test_untraceable_layer_keeps_its_width_and_its_gradient(layer, images, tmp_path):
    source = small_net(layer())
    ensemble = branchify.transform(source, input_size=SMALL)
    assert f"middle: no rule resizes this {layer.__name__}" in str(ensemble.plan)
    assert_parity(source, ensemble, SMALL)
    assert_survives_saving(ensemble, images, tmp_path, source)

    rebuilt = copy_weights(source, branchify.transform(source, n=1, input_size=SMALL))
    gradients = (torch.autograd.grad(m(images.requires_grad_()).sum(), images)[0] for m in (source, rebuilt))
    assert torch.equal(*gradients)


def test_a_block_that_computes_without_gradients_is_resized():
    assert first_branch_width(small_net(ScaleWithoutGradient())) < 48


def test_no_grad_in_the_top_level_forward_is_refused():
    source = Apply(lambda m, x: m.fc(torch.no_grad()(m.body)(x)), body=small_net(), fc=nn.Linear(10, 10))
    with pytest.raises(BranchifyError, match=r"no_grad.*requires_grad_\(False\)"):
        branchify.transform(source, input_size=SMALL)


RULES = {
    "new channels": (
        lambda: nn.ConvTranspose2d(48, 48, 3, padding=1),
        {
            "tensors": {"weight": ("in", "out"), "bias": ("out",)},
            "attributes": {"in_channels": "in", "out_channels": "out"},
        },
    ),
    "nested": (
        ChecksExactType,
        {
            "tensors": {f"norm.{name}": ["in"] for name in ("weight", "bias", "running_mean", "running_var")},
            "attributes": {"channels": "in", "norm.num_features": "in"},
        },
    ),
    "stateless": (ReverseGradient, {}),
    "data-dependent": (ReadsValues, {}),
}


@pytest.mark.parametrize("kind", with_quick(RULES, "new channels", "nested"))
def test_registered_layer_is_resized(kind, images, tmp_path):
    make, arguments = RULES[kind]
    source = small_net(make())
    register_rule(type(source.middle), **arguments)
    ensemble = branchify.transform(source, input_size=SMALL)
    assert ensemble.branches[0].stage3[0][0].in_channels < 48
    assert "no rule" not in str(ensemble.plan)
    assert_parity(source, ensemble, SMALL)
    assert_every_parameter_gets_a_gradient(ensemble, images)
    assert_survives_saving(ensemble, images, tmp_path, source)
    assert_rebuilt_faithfully(source, SMALL)


def test_registered_function_is_resized():
    source = small_net(Apply(lambda _, x: torch.roll(x, 1, 2)))
    assert first_branch_width(source) == 48
    register_rule(torch.roll)
    assert first_branch_width(source) < 48


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "turns 48 channels into 32"),
        ({"tensors": {"weight": ("out", "in")}}, "axis 0 of weight is 48, but 'out' is 32"),
        ({"tensors": {"kernel": ("in", "out")}}, "has no kernel"),
        ({"tensors": {"bias": ("out", None)}}, "not a tensor with 2 axes"),
        ({"attributes": {"in_channels": "out"}}, "in_channels is 48"),
    ],
)
def test_rule_that_does_not_fit_names_the_layer_and_the_cause(arguments, cause):
    register_rule(nn.ConvTranspose2d, **arguments)
    source = small_net(nn.Sequential(nn.ConvTranspose2d(48, 32, 1), nn.Conv2d(32, 48, 1)))
    with pytest.raises(BranchifyError, match=rf"ConvTranspose2d at middle\.0.*{cause}"):
        branchify.transform(source, input_size=SMALL)


@pytest.mark.parametrize(
    ("layer", "arguments", "message"),
    [
        (ReadsValues(), {}, "takes a module class or a function"),
        ("roll", {}, "takes a module class or a function"),
        (Reverse, {}, "takes a module class or a function"),
        (torch.roll, {"attributes": {"channels": "in"}}, "A function has no tensors"),
        (ReadsValues, {"tensors": {"weight": "in"}}, "tensors must look like"),
        (ReadsValues, {"attributes": {"channels": "input"}}, "attributes must look like"),
        (ReadsValues, {"axis": "1"}, "axis must be a whole number"),
    ],
)
def test_bad_rule_is_refused_at_once(layer, arguments, message):
    with pytest.raises(BranchifyError, match=message):
        register_rule(layer, **arguments)


@pytest.mark.parametrize("constrained", [nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm])
def test_a_refusal_names_the_weight_norm_that_holds_the_widths(constrained):
    source = small_net()
    for block in source.stage3:
        constrained(block[0])
    with pytest.raises(BranchifyError, match=r"Conv2d with weight norm.*remove_parametrizations"):
        branchify.transform(source, input_size=SMALL, split="stage3")


def test_a_refusal_names_the_code_that_reads_a_layers_weight():
    source = small_net()
    source.stage3[1][0] = Apply(lambda m, x: m.conv(x) / m.conv.weight.norm(), conv=source.stage3[1][0])
    with pytest.raises(BranchifyError, match=r"code that reads stage3\.1\.0\.conv\.weight directly"):
        branchify.transform(source, input_size=SMALL)
