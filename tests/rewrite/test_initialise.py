import pytest
import torch
from torch import nn

import branchify
from benchmarks.catalogue import build
from branchify import BranchifyError
from tests.support import SMALL, randomise_scales, same_weights, small_net


def std(layer):
    return layer.weight.std().item()


@pytest.mark.zoo
def test_constants_follow_the_options_the_source_was_built_with():
    zeroed = branchify.transform(build("torchvision:resnet18", zero_init_residual=True)).branches[1]
    assert zeroed.layer4[0].bn2.weight.eq(0).all() and zeroed.layer4[0].bn1.weight.eq(1).all()
    kept = branchify.transform(build("resnet18", zero_init_last=False)).branches[1]
    assert kept.layer4[0].bn2.weight.eq(1).all()
    scaled = branchify.transform(build("convnext_atto", ls_init_value=0.25)).branches[1]
    assert scaled.stages[3].blocks[0].gamma.eq(0.25).all()


@pytest.mark.zoo
def test_spread_follows_the_source_law_at_the_new_width():
    branch = branchify.transform(build("resnet18")).branches[0]
    conv = branch.layer4[0].conv1
    assert std(conv) == pytest.approx((2 / (9 * conv.out_channels)) ** 0.5, rel=0.01)
    assert branch.fc.weight.abs().max().item() == pytest.approx(branch.fc.in_features**-0.5, rel=0.01)
    grouped = branchify.transform(build("convnext_atto")).branches[2].stages[3].blocks[0].mlp.fc1
    assert std(grouped) == pytest.approx(0.02, rel=0.02) and not grouped.bias.any()


@pytest.mark.parametrize(
    ("spec", "path", "value"),
    [
        ("resnet18", "layer3.0.bn2.weight", 0),
        ("convnext_atto", "stages.3.blocks.0.gamma", 1e-6),
        ("torchvision:convnext_tiny", "features.7.0.layer_scale", 1e-6),
    ],
)
@pytest.mark.zoo
def test_a_trained_backbone_gets_the_constants_it_started_from(spec, path, value):
    source = nn.Sequential(randomise_scales(build(spec)), nn.Linear(1000, 5))
    assert branchify.transform(source, init="fresh").branches[0].get_parameter(f"0.{path}").eq(value).all()


def test_a_small_resnet_starts_its_branches_as_timm_would():
    source = randomise_scales(build("resnet10t", channels=(16, 16, 64, 128), num_classes=10))
    block = branchify.transform(source, n=2, input_size=SMALL, init="fresh").branches[0].layer4[0]
    assert block.bn1.weight.eq(1).all() and block.bn2.weight.eq(0).all()
    assert std(block.conv2) == pytest.approx((2 / (9 * block.conv2.out_channels)) ** 0.5, rel=0.02)


def test_a_trained_network_of_ones_own_gets_its_layers_defaults():
    norm = (
        branchify.transform(randomise_scales(small_net()), input_size=SMALL, init="fresh")
        .branches[0]
        .stage3[0][1]
    )
    assert same_weights(norm, nn.BatchNorm2d(norm.num_features))


@pytest.mark.zoo
def test_standardised_convs_are_scaled_for_their_new_fan_in():
    source = build("nf_regnet_b0")
    old, new = (m.stages[3][0].conv3 for m in (source, branchify.transform(source).branches[0]))
    assert new.in_channels != old.in_channels
    assert new.scale * new.in_channels**0.5 == pytest.approx(old.scale * old.in_channels**0.5)


def test_branches_of_one_shape_differ():
    first, second = branchify.transform(small_net(), groups=(1, 1), input_size=SMALL).branches
    corners = (branch.stage2[0][0].weight[:8] for branch in (first, second))
    assert not torch.isclose(*corners).all()


def test_either_kind_of_seed_repeats():
    source = small_net()

    def make(torch_seed, **options):
        torch.manual_seed(torch_seed)
        return branchify.transform(source, input_size=SMALL, head="linear", **options)

    assert same_weights(make(1), make(1)) and not same_weights(make(1), make(2))
    assert same_weights(make(1, seed=5), make(2, seed=5)) and not same_weights(
        make(1, seed=5), make(1, seed=6)
    )
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(1).get_state())


def test_broken_weights_are_named():
    source = small_net()
    nn.init.constant_(source.fc.weight[0], torch.nan)
    with pytest.raises(BranchifyError, match=r"fc\.weight holds NaN"):
        branchify.transform(source, input_size=SMALL)
