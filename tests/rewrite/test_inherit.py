from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import branchify
from benchmarks.catalogue import build
from tests.support import SMALL, Apply, randomise_scales, same_weights, small_net

LARGER = ["mobilenetv3_small_050", "convnext_atto", "efficientnet_cc_b0_4e"]


@pytest.mark.parametrize("spec", ["resnet10t", *(pytest.param(s, marks=pytest.mark.zoo) for s in LARGER)])
def test_one_branch_is_the_source_however_its_weights_are_rescaled(spec):
    source, images = randomise_scales(build(spec)).eval(), torch.randn(2, 3, 64, 64)
    rebuilt = branchify.transform(source, n=1, init="inherit")
    torch.testing.assert_close(rebuilt(images), source(images), rtol=1e-4, atol=1e-5)


SHARING = {
    "one conv, two norms": lambda m, x: m.norm2(m.conv1(m.norm1(m.conv1(x)).relu())),
    "two convs, one norm": lambda m, x: m.norm1(m.conv2(m.norm1(m.conv1(x)).relu())),
    "a conv with and without its norm": lambda m, x: m.conv1(m.norm1(m.conv1(x))),
    "a norm with and without its conv": lambda m, x: m.norm1(m.norm1(m.conv1(x)).relu()),
    "a weight read directly": lambda m, x: m.norm1(m.conv1(x)) + F.conv2d(x, m.conv1.weight),
    "a second reader in train mode": lambda m, x: m.norm1(y := m.conv1(x)) + (y if m.training else 0),
}


@pytest.mark.parametrize("sharing", SHARING)
def test_one_branch_is_the_source_when_layers_are_shared(sharing, images):
    convs = {name: nn.Conv2d(8, 8, 1) for name in ("conv1", "conv2")}
    norms = {name: nn.BatchNorm2d(8) for name in ("norm1", "norm2")}
    source = randomise_scales(small_net(Apply(SHARING[sharing], **convs, **norms), widths=(8, 8, 8)))
    source.middle.conv1.weight.data *= 5
    rebuilt = branchify.transform(source, n=1, init="inherit", input_size=SMALL, tolerance=0.1)
    for training in (False, True):
        found, expected = rebuilt.train(training)(images), source.train(training)(images)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def on_its_forward(layer, change):
    def forward(self, x):
        return change(type(self).forward(self, x))

    layer.forward = MethodType(forward, layer)


BETWEEN = {
    "a hook on the conv": lambda m: m[0][0].register_forward_hook(lambda _, __, y: y.clamp(-1, 1)),
    "a hook on its block": lambda m: m[0].register_forward_hook(lambda _, __, y: y.clamp(-1, 1)),
    "a pre-hook on the norm": lambda m: m[1].register_forward_pre_hook(lambda _, x: x[0] + 1),
    "a replaced forward": lambda m: on_its_forward(m[0][0], torch.tanh),
}


@pytest.mark.parametrize("init", ["inherit", "fit"])
@pytest.mark.parametrize("between", BETWEEN)
def test_one_branch_is_the_source_when_code_runs_between_a_layer_and_its_norm(between, init, images):
    middle = nn.Sequential(nn.Sequential(nn.Conv2d(8, 8, 1)), nn.BatchNorm2d(8))
    source = randomise_scales(small_net(middle, widths=(8, 8, 8))).eval()
    middle[0][0].weight.data *= 5
    BETWEEN[between](middle)
    data = {"data": torch.randn(200, *SMALL)} if init == "fit" else {}
    rebuilt = branchify.transform(source, n=1, init=init, input_size=SMALL, tolerance=0.1, **data)
    torch.testing.assert_close(rebuilt(images), source(images), rtol=1e-3, atol=1e-3)


def test_large_weights_before_a_norm_return_to_a_fresh_layers_size():
    source = randomise_scales(small_net())
    source.stage3[1][0].weight.data *= 20
    for branch in branchify.transform(source, init="inherit", input_size=SMALL).branches:
        weight = branch.stage3[1][0].weight
        assert weight.std().item() == pytest.approx((3 * weight[0].numel()) ** -0.5, rel=0.05)


def sparse(layer, live_outputs, live_inputs):
    """Only some channels carry anything, and they are scattered."""
    mask = torch.zeros_like(layer.weight)
    mask[live_outputs[:, None], live_inputs] = 1
    layer.weight.data *= mask
    return layer


def test_branches_find_the_channels_that_matter_and_keep_their_wiring(images):
    """Through a split, a concat, a depthwise conv and a flatten. ReLUs let each layer's scale pass."""
    first, second = torch.randperm(48)[:6], torch.randperm(96)[:6]

    def forward(m, x):
        left, right = m.one(m.stem(x)).relu().chunk(2, 1)
        x = m.two(m.depthwise(torch.cat([right, left], 1))).relu()
        return m.fc(F.adaptive_avg_pool2d(x, 2).flatten(1))

    both_halves = torch.cat([first, first + 48])
    source = Apply(
        forward,
        stem=nn.Conv2d(3, 16, 3, 2),
        one=sparse(nn.Conv2d(16, 96, 3, bias=False), both_halves, torch.arange(16)),
        depthwise=nn.Conv2d(96, 96, 3, groups=96, bias=False),
        two=sparse(nn.Conv2d(96, 96, 3, bias=False), second, both_halves),
        fc=sparse(
            nn.Linear(384, 10, bias=False),
            torch.arange(10),
            (4 * second[:, None] + torch.arange(4)).flatten(),
        ),
    )
    ensemble = branchify.transform(
        source, groups=(1, 1), split="one", init="inherit", input_size=SMALL, tolerance=0.3
    )
    assert ensemble.branches[0].two.in_channels < 96 > ensemble.branches[0].two.out_channels
    for logits in ensemble(images, members=True):
        assert F.cosine_similarity(logits, source(images)).tolist() == pytest.approx([1] * 3, abs=1e-4)


def test_a_grouped_layer_keeps_the_connections_inside_its_groups():
    source = small_net(nn.Conv2d(48, 48, 3, padding=1))
    channels = torch.arange(1.0, 49)
    source.stage2[1][1].bias.data = source.middle.bias.data = channels
    source.middle.weight.data = (100 * channels[:, None] + channels)[..., None, None].repeat(1, 1, 3, 3)
    branch = branchify.transform(source, init="inherit", input_size=SMALL).branches[1]
    inputs, outputs = branch.stage2[1][1].bias.view(2, 1, -1), branch.middle.bias.view(2, -1, 1)
    assert branch.middle.groups == 2
    ratio = branch.middle.weight[..., 0, 0] / (100 * outputs + inputs).flatten(0, 1)
    assert ratio.std() / ratio.mean() < 1e-5


def test_branches_differ_cover_the_source_and_follow_the_seed():
    source = small_net()
    source.stage3[1][1].bias.data = torch.arange(96.0)
    ensembles = [
        branchify.transform(source, groups=(1, 1, 1), init="inherit", input_size=SMALL, seed=0) for _ in "ab"
    ]
    taken = [frozenset(branch.stage3[1][1].bias.tolist()) for branch in ensembles[0].branches]
    assert len(set(taken)) == 3
    assert len(frozenset.union(*taken)) >= 90
    assert same_weights(*ensembles)
