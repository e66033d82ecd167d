"""Parity holds however the source was configured, and for any number of branches."""

import pytest
import timm
import torch
from timm.layers import BlurPool2d, GroupNorm, LayerNorm2d
from torch import nn

import branchify
from benchmarks.catalogue import build
from tests.support import Apply, assert_parity, assert_rebuilt_faithfully, assert_survives_saving

SIZE = (3, 64, 64)


@pytest.mark.parametrize(
    ("spec", "options", "size"),
    [
        ("resnet10t", {"in_chans": 1, "num_classes": 1}, (1, 64, 64)),
        ("resnet10t", {"in_chans": 13, "num_classes": 2}, (13, 48, 112)),
        ("resnet10t", {"output_stride": 8}, SIZE),
        ("resnet10t", {"global_pool": "catavgmax"}, SIZE),
        ("resnet18", {"norm_layer": GroupNorm}, SIZE),
        ("resnet10t", {"norm_layer": LayerNorm2d, "aa_layer": BlurPool2d}, SIZE),
        ("mobilenetv3_small_050", {"global_pool": "avgmax", "num_classes": 1}, (3, 96, 64)),
        ("mobilenetv2_050", {"output_stride": 16, "global_pool": "max", "num_classes": 21843}, SIZE),
        ("convnext_atto", {"head_hidden_size": 256, "conv_mlp": False, "num_classes": 2}, SIZE),
        ("torchvision:resnet18", {"norm_layer": nn.InstanceNorm2d, "num_classes": 1}, SIZE),
    ],
)
@pytest.mark.zoo
def test_constructor_options(spec, options, size, tmp_path):
    source = build(spec, **options)
    ensemble = branchify.transform(source, input_size=size)
    images = torch.randn(2, *size)
    assert ensemble(images, members=True).shape == (3, 2, options.get("num_classes", 1000))
    assert_parity(source, ensemble, size)
    assert_survives_saving(ensemble, images, tmp_path)


@pytest.mark.parametrize("n", [2, 4, 5, 6])
@pytest.mark.parametrize("name", ["resnet26", "mobilenetv3_small_100", "convnext_atto"])
@pytest.mark.zoo
def test_two_to_six_branches(name, n):
    with torch.device("meta"):
        source = timm.create_model(name)
    ensemble = branchify.transform(source, n=n)
    assert branchify.audit(source, ensemble).ok
    shares = [branch.cost.macs for branch in ensemble.plan.branches]
    assert shares == pytest.approx([sum(shares) / n] * n, rel=0.1)


def test_own_head_on_a_timm_backbone():
    def classify(net, x):
        *_, middle, last = net.backbone(x)
        pooled = [last.clamp(min=1e-6).pow(net.power).mean((2, 3)).pow(1 / net.power), middle.amax((2, 3))]
        return net.head(torch.cat(pooled, 1))

    source = Apply(
        classify,
        backbone=timm.create_model("resnet10t", features_only=True),
        power=nn.Parameter(torch.tensor([3.0])),
        head=nn.Sequential(nn.Linear(768, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 5)),
    )
    ensemble = branchify.transform(source, input_size=SIZE)
    assert ensemble.plan.split == "backbone.layer3"
    assert_parity(source, ensemble, SIZE)
    assert_rebuilt_faithfully(source, SIZE)
