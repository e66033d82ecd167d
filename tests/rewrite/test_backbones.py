"""Real networks from both libraries, checked against the source model and torch's own counter."""

import pytest
import timm
import torch
from torch import nn

import branchify
from benchmarks.catalogue import build
from tests.support import (
    assert_every_parameter_gets_a_gradient,
    assert_parity,
    assert_survives_saving,
    copy_weights,
    params_of,
    randomise_scales,
    same_weights,
    with_quick,
)

# Each with the module that starts its last two stages, or its last one if it is depthwise or dense.
BACKBONES = {
    "resnet18": "layer3",
    "resnet34": "layer3",
    "resnet50": "layer3",
    "resnext50_32x4d": "layer3",
    "wide_resnet50_2": "layer3",
    "densenet121": "features.transition3",
    "vgg11": "features.11",
    "regnety_002": "s3",
    "mobilenetv2_100": "blocks.5",
    "mobilenetv3_small_100": "blocks.4",
    "efficientnet_b0": "blocks.5",
    "convnext_atto": "stages.3",
    "convnext_tiny": "stages.3",
    "torchvision:resnet18": "layer3",
    "torchvision:resnext50_32x4d": "layer3",
    "torchvision:wide_resnet50_2": "layer3",
    "torchvision:densenet121": "features.transition3",
    "torchvision:vgg11_bn": "features.15",
    "torchvision:regnet_x_400mf": "trunk_output.block3",
    "torchvision:mobilenet_v2": "features.14",
    "torchvision:mobilenet_v3_large": "features.13",
    "torchvision:efficientnet_b0": "features.6",
    "torchvision:convnext_tiny": "features.6",
}
SIZE = (3, 224, 224)


@pytest.fixture(scope="module", params=with_quick(BACKBONES, "regnety_002"))
def spec(request):
    return request.param


@pytest.fixture(scope="module")
def source(spec):
    torch.manual_seed(0)
    return randomise_scales(build(spec)).eval()


@pytest.fixture(scope="module")
def branched(source):
    return branchify.transform(source, n=3, groups=(1, 2, 3), input_size=SIZE, seed=0, init="fresh")


def test_one_branch_with_copied_weights_is_the_source(source):
    rebuilt = copy_weights(
        source, branchify.transform(source, n=1, groups=(1,), input_size=SIZE, init="fresh")
    )
    images = torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        assert torch.equal(rebuilt(images), source(images))


def test_costs_match_and_branches_share_them_equally(spec, source, branched):
    assert_parity(source, branched, SIZE)
    assert branched.plan.split == BACKBONES[spec]
    for shares in ([params_of(b) for b in branched.branches], [b.cost.macs for b in branched.plan.branches]):
        assert shares == pytest.approx([sum(shares) / 3] * 3, rel=0.1)


def test_groups_apply_and_depthwise_stays_depthwise(source, branched):
    for groups, branch in zip((1, 2, 3), branched.branches, strict=True):
        regrouped = []
        for path, layer in branch.named_modules():
            before = getattr(source.get_submodule(path), "groups", 1) if hasattr(layer, "weight") else None
            if before == 1:
                regrouped.append(getattr(layer, "groups", 1))
            elif isinstance(layer, nn.Conv2d) and before == source.get_submodule(path).in_channels:
                assert layer.groups == layer.in_channels
        assert max(regrouped) == groups


def test_channels_per_group_are_multiples_of_eight_or_reported(branched):
    reported = {d.place for d in branched.plan.deviations if "multiple of 8" in d.reason}
    convs = {
        path: layer.out_channels // layer.groups
        for path, layer in branched.branches.named_modules(prefix="branches")
        if isinstance(layer, nn.Conv2d) and layer.groups <= 3 and layer.out_channels >= 64
    }
    odd = {path for path, per_group in convs.items() if per_group % 8} - reported
    trunk_widths = {layer.outputs for layer in branched.plan.trunk.layers} | {1000}
    assert {path for path in odd if branched.get_submodule(path).out_channels not in trunk_widths} == set()
    # These budgets are loose enough for all but layers with under 8 channels a group.
    assert {path for path in reported if branched.get_submodule(path).weight.shape[0] >= 24} == set()


def test_every_parameter_gets_a_gradient(branched):
    assert_every_parameter_gets_a_gradient(branched, torch.randn(2, 3, 64, 64))


def test_save_and_load_give_the_same_logits(branched, tmp_path):
    assert_survives_saving(branched, torch.randn(1, 3, 64, 64), tmp_path)


@pytest.mark.zoo
def test_pretrained_resnet18_keeps_its_trunk_and_starts_its_branches_as_timm_would():
    try:
        source = timm.create_model("resnet18.a1_in1k", pretrained=True)
    except OSError:
        pytest.skip("the weights cannot be downloaded")
    ensemble = branchify.transform(source)
    assert branchify.audit(source, ensemble).ok
    assert same_weights(ensemble.trunk.layer2, source.layer2)
    assert ensemble.pretrained_cfg == source.pretrained_cfg
    block = ensemble.branches[0].layer4[1]
    assert block.bn1.weight.eq(1).all() and block.bn2.weight.eq(0).all() and block.bn2.running_var.eq(1).all()
    assert block.conv1.weight.std().item() == pytest.approx(
        (2 / 9 / block.conv1.out_channels) ** 0.5, rel=0.02
    )
