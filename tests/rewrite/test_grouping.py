from functools import partial

import pytest
import torch
from torch import nn

import branchify
from benchmarks.catalogue import build
from tests.support import SMALL, conv_block, randomise_scales, small_net


def one_conv_stages():
    stages = conv_block(3, 24), conv_block(24, 96, 2), conv_block(96, 192, 2)
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(192, 10))


@pytest.mark.parametrize("widths", ["parity", "paper"])
@pytest.mark.parametrize(
    "make",
    [
        small_net,
        one_conv_stages,
        *(
            pytest.param(partial(build, spec), marks=pytest.mark.zoo)
            for spec in ("resnet18", "mobilenetv1_100", "torchvision:vgg11_bn")
        ),
    ],
)
def test_every_feature_depends_on_every_trunk_channel(make, widths):
    ensemble = branchify.transform(make(), groups=(2, 2, 4), widths=widths, input_size=(3, 64, 64)).eval()
    branch = ensemble.branches[2].double()
    with torch.no_grad():
        for parameter in branch.parameters():
            parameter.fill_(0.01)  # all positive, so that no ReLU or cancellation hides a path
    features = []
    last_conv = [module for module in branch.modules() if isinstance(module, nn.BatchNorm2d)][-1]
    first_linear = next(module for module in branch.modules() if isinstance(module, nn.Linear))
    first_linear.register_forward_pre_hook(lambda _, args: features.append(args[0]))
    shared = torch.full_like(ensemble.trunk(torch.zeros(1, 3, 64, 64)), 0.1).double().requires_grad_()
    branch(shared)
    assert features[0].shape[1] % last_conv.num_features == 0
    for feature in (features[0][0, 0], features[0][0, -1]):
        (gradient,) = torch.autograd.grad(feature, shared, retain_graph=True)
        assert gradient.abs().sum((0, 2, 3)).gt(0).all()


def test_stages_of_one_conv_still_get_groups():
    ensemble = branchify.transform(one_conv_stages(), input_size=SMALL)
    assert [branch.get_submodule("2.0").groups for branch in ensemble.branches] == [1, 2, 3]


@pytest.mark.zoo
def test_inverted_blocks_group_the_expansion_and_mix_in_the_projection():
    block = branchify.transform(build("mobilenetv2_100")).branches[2].blocks[5][1]
    assert (block.conv_pw.groups, block.conv_pwl.groups) == (3, 1)


def test_plan_lists_each_layer_with_fewer_groups_than_asked():
    source = randomise_scales(build("resnet10t", channels=(16, 16, 64, 128), num_classes=10))
    ensemble = branchify.transform(source, groups=(1, 2, 3), init="fresh")
    short = {
        f"branches.{index}.{path}"
        for index, branch in enumerate(ensemble.branches)
        for path, layer in branch.named_modules()
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3) and layer.groups < index + 1
    }
    assert short == {"branches.2.layer3.0.conv1"}
    assert {d.place for d in ensemble.plan.deviations if "fewer groups" in d.reason} == short
