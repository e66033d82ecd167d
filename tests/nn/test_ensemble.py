"""The result of `transform` is an ordinary module."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import branchify
from benchmarks.catalogue import build
from branchify.nn.layers import GroupedLinear
from tests.support import SMALL, Apply, small_net

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
]


@pytest.fixture
def with_dropout():
    middle = Apply(lambda block, x: F.dropout(F.max_pool2d(x, 1), 0.5, block.training))
    return branchify.transform(small_net(middle), input_size=SMALL)


def tiny_convnext():
    return build(
        "convnext_atto",
        conv_mlp=False,
        depths=(1, 1, 1, 1),
        dims=(8, 16, 48, 96),
        drop_path_rate=0.1,
        num_classes=10,
    )


@pytest.mark.parametrize("training", [False, True])
def test_output_is_the_mean_of_the_members(ensemble, images, training):
    members = ensemble.train(training)(images, members=True)
    assert members.shape == (3, 3, 10)
    torch.testing.assert_close(ensemble(images), (members[0] + members[1] + members[2]) / 3)


def test_names_and_configuration_survive():
    source = build("resnet18", num_classes=7, channels=(8, 16, 32, 64))
    ensemble = pickle.loads(pickle.dumps(copy.deepcopy(branchify.transform(source, n=2, input_size=SMALL))))
    assert "branches.1.layer3.0.conv1.weight" in ensemble.state_dict()
    assert [*ensemble.trunk.state_dict(), *ensemble.branches[1].state_dict()] == list(source.state_dict())
    assert ensemble.branches[1].layer4[-1].conv2 is ensemble.get_submodule("branches.1.layer4.1.conv2")
    assert (ensemble.num_classes, ensemble.pretrained_cfg) == (7, source.pretrained_cfg)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("training", [False, True])
def test_copies_are_independent_and_still_switch_modes(with_dropout, images, clone, training):
    twin = clone(with_dropout.train(training))
    assert torch.equal(twin.eval()(images), with_dropout.eval()(images))
    nn.init.zeros_(twin.branches[0].fc.weight)
    assert not torch.equal(twin(images), with_dropout(images))
    assert not torch.equal(twin.train()(images), twin(images))


def test_state_dict_loads_into_a_second_transform(ensemble, images):
    second = branchify.transform(small_net(), input_size=SMALL).eval()
    second.load_state_dict(ensemble.state_dict())
    assert torch.equal(second(images), ensemble(images))


def test_weights_of_another_plan_are_refused_with_the_way_round(ensemble):
    with pytest.raises(RuntimeError, match='widths="legacy"'):
        ensemble.load_state_dict(small_net().state_dict())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", [small_net, tiny_convnext])
def test_device_autocast_and_channels_last(make, device, images):
    ensemble = branchify.transform(make().to(device), input_size=SMALL, head="attention").eval()
    images = images.to(device)
    expected, combined = ensemble(images, members=True), ensemble(images)
    tolerance = 1e-5 if device == "cpu" else 1e-2  # a GPU's convs round to TF32
    ensemble.to(memory_format=torch.channels_last)
    images = images.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(ensemble(images, members=True), expected, atol=tolerance, rtol=0)
    with torch.autocast(device, torch.bfloat16):
        members = ensemble(images, members=True)
        torch.testing.assert_close(ensemble(images).float(), combined, atol=0.05, rtol=0.05)
    assert members.dtype == torch.bfloat16
    torch.testing.assert_close(members.float(), expected, atol=0.05, rtol=0.05)


@pytest.mark.zoo
def test_compiles_to_one_graph_in_each_mode(with_dropout, images):
    compiled = torch.compile(with_dropout.eval(), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(images, members=True), with_dropout(images, members=True))
    compiled.train()
    assert not torch.equal(compiled(images), compiled(images))


@pytest.mark.zoo
def test_grouped_linear_layers_compile_and_export(images):
    ensemble = branchify.transform(tiny_convnext(), input_size=SMALL).eval()
    torch.testing.assert_close(
        torch.compile(ensemble, fullgraph=True, backend="eager")(images), ensemble(images)
    )
    torch.testing.assert_close(torch.export.export(ensemble, (images,)).module()(images), ensemble(images))


def test_grouped_linear_is_a_grouped_pointwise_conv():
    layer, x = GroupedLinear(12, 18, groups=3), torch.randn(2, 5, 4, 12)
    expected = F.conv2d(x.permute(0, 3, 1, 2), layer.weight[..., None, None], layer.bias, groups=3)
    torch.testing.assert_close(layer(x), expected.permute(0, 2, 3, 1))


@pytest.mark.parametrize("head", ["linear", "attention"])
def test_learned_heads_weight_the_members(head, images):
    ensemble = branchify.transform(small_net(), input_size=SMALL, head=head)
    members = ensemble(images, members=True)
    combined = ensemble.head(members)
    torch.testing.assert_close(ensemble(images), combined)
    weights = torch.linalg.lstsq(members.permute(1, 2, 0), combined).solution
    torch.testing.assert_close(weights.sum(1), torch.ones(3))
    assert weights.gt(0).all() and not torch.allclose(combined, members.mean(0))
    combined.square().sum().backward()
    assert all(parameter.grad.any() for parameter in ensemble.head.parameters())


def test_a_few_steps_lower_the_loss(ensemble):
    images, labels = torch.randn(8, *SMALL), torch.arange(8)
    optimiser, losses = torch.optim.SGD(ensemble.train().parameters(), 0.1, 0.9), []
    for _ in range(15):
        loss = sum(F.cross_entropy(logits, labels) for logits in ensemble(images, members=True))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
