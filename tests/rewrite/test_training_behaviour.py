"""With one branch, training the ensemble is training the source: the same outputs, gradients and buffers."""

import copy
import pickle

import numpy as np
import pytest
import torch
from timm import create_model
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torchvision.models import DenseNet

import branchify
from tests.support import (
    SMALL,
    Apply,
    conv_block,
    copy_weights,
    randomise_scales,
    same_weights,
    small_net,
    with_slow,
)


def tiny(middle=None):
    return randomise_scales(small_net(middle, widths=(8, 8, 8)))


def rebuilt(source, **options):
    return copy_weights(
        source, branchify.transform(source, n=1, input_size=SMALL, **{"init": "fresh"} | options)
    )


def assert_trains_alike(source, ensemble):
    images = torch.randn(3, *SMALL)
    outputs = []
    for model in (source, ensemble):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.train().parameters(), lr=0.01)
        for _ in range(2):
            optimizer.zero_grad()
            model(images).square().mean().backward()
            optimizer.step()
        outputs.append(model.eval()(images))
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        ensemble.trunk.state_dict() | ensemble.branches[0].state_dict(), dict(source.state_dict())
    )


def with_level(update):
    def forward(m, x):
        if m.training:
            update(m.level, x.detach().mean())
        return x - m.level

    return with_buffer(forward)


def tied_convs():
    first, second = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
    second.weight = first.weight
    return nn.Sequential(first, nn.ReLU(), second)


def without_gradients(m, x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x / scale


def counts_in_an_array(m, x):
    m.calls[0] += m.training
    return x * float(m.calls[0])


def averages_without_gradients(m, x):
    with torch.no_grad():
        m.level += 0.1 * (x.mean() - m.level) * m.training
    return x - m.level


def with_buffer(forward, **members):
    block = Apply(forward, **members)
    block.register_buffer("level", torch.zeros(()))
    return block


def with_replaced_forward():
    block = conv_block(8, 8)
    plain = block.forward
    block.forward = lambda x: 2 * plain(x)
    return block


BLOCKS = {
    "a count in an array": lambda: Apply(counts_in_an_array, calls=np.ones(1)),
    "a buffer under no_grad": lambda: with_buffer(averages_without_gradients),
    "a gradient behind a type test": lambda: Apply(
        lambda m, x: 2 * x - x.detach() if type(x) is Tensor else x
    ),
    "a forward that was replaced": with_replaced_forward,
    "a compiled layer": lambda: torch.compile(nn.Conv2d(8, 8, 1), backend=lambda graph, _: graph),
    "a buffer through .data": lambda: with_level(lambda level, new: level.data.mul_(0.9).add_(new)),
    "a buffer through detach": lambda: with_level(lambda level, new: level.detach().lerp_(new, 0.1)),
    "a buffer by its .data": lambda: with_level(lambda level, new: setattr(level, "data", level + new)),
    "a buffer by index": lambda: with_level(lambda level, new: level.view(1).__setitem__(0, new)),
    "a type test in train mode": lambda: Apply(
        lambda m, x: x + 1 if m.training and type(x) is torch.Tensor else x
    ),
    "a test for gradients": lambda: Apply(lambda m, x: 2 * x if x.requires_grad else x),
    "no_grad": lambda: Apply(without_gradients),
    "dropout": lambda: nn.Dropout(0.5),
    "a norm without momentum": lambda: nn.BatchNorm2d(8, momentum=None),
    "a tied weight": tied_convs,
}


@pytest.mark.parametrize("block", with_slow(BLOCKS, "a compiled layer"))
def test_what_a_block_does_in_training_is_kept(block):
    source = tiny(BLOCKS[block]())
    assert_trains_alike(source, rebuilt(source))


def test_the_top_level_forward_may_update_a_buffer_without_gradients():
    source = with_buffer(lambda m, x: averages_without_gradients(m, m.net(x)), net=tiny())
    assert_trains_alike(source, rebuilt(source))


def test_a_replaced_forward_does_not_run_the_sources_own_layers():
    source = tiny(with_replaced_forward())
    before = copy.deepcopy(source)
    rebuilt(source)
    assert same_weights(source, before)


def test_a_layer_reached_through_a_global_name_is_refused(monkeypatch):
    source = tiny(Apply(lambda m, x: globals()["MODEL"].middle.conv(x), conv=nn.Conv2d(8, 8, 1)))
    monkeypatch.setitem(globals(), "MODEL", source)
    with pytest.raises(branchify.BranchifyError, match=r"calls middle\.conv through a global name"):
        rebuilt(source)


def test_a_layer_on_both_sides_of_the_split_is_reported():
    source, shared = tiny(), nn.Conv2d(8, 8, 1, bias=False)
    source.stage1.append(shared), source.stage3.append(shared)
    with pytest.warns(match="weight: used before and after the split"):
        rebuilt(source)


def test_a_setting_that_train_changes_is_reported():
    class Switches(nn.Sequential):
        def train(self, mode=True):
            self[0].stage3[0][1].momentum = 0.5 if mode else 0.1
            return super().train(mode)

    with pytest.warns(match=r"0\.stage3\.0\.1: the source's train\(\) sets its momentum"):
        rebuilt(Switches(tiny()))


@pytest.mark.parametrize("setting", [{"momentum": 0}, {"track_running_stats": False}])
@pytest.mark.parametrize(("init", "moves"), [("fresh", True), ("inherit", False)])
def test_a_norm_that_was_stopped_measures_only_new_statistics(setting, init, moves, images):
    source = tiny()
    vars(source.stage3[0][1]).update(setting)
    ensemble = branchify.transform(source, n=1, init=init, input_size=SMALL)
    before = (norm := ensemble.branches[0].stage3[0][1]).running_mean.clone()
    ensemble(images)
    assert torch.equal(norm.running_mean, before) != moves


class KeepsNormsFrozen(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval().requires_grad_(False)
        return self


@pytest.mark.parametrize("stored", ["as it is", "pickle", "file"])
def test_frozen_norms_stay_frozen(stored, tmp_path):
    source = KeepsNormsFrozen(tiny()).train()
    ensemble = rebuilt(source, init="inherit")
    if stored == "pickle":
        ensemble = pickle.loads(pickle.dumps(ensemble))
    if stored == "file":
        branchify.save(ensemble, tmp_path / "file")
        ensemble = branchify.load(tmp_path / "file")
    assert_trains_alike(source, ensemble)


def test_fresh_norms_learn_although_the_sources_are_frozen(images):
    ensemble = branchify.transform(KeepsNormsFrozen(small_net()).train(), input_size=SMALL)
    ensemble.train()(images)
    assert ensemble.trunk.get_buffer("0.stage1.1.num_batches_tracked") == 0
    assert ensemble.branches[0].get_buffer("0.stage3.1.1.num_batches_tracked") == 1
    assert "frozen in the source" in str(ensemble.plan)


def test_a_frozen_layer_that_loses_inputs_trains_and_says_so():
    source = small_net()
    source.stage3[1][0].requires_grad_(False)
    with pytest.warns(match="stage3.1.0: frozen in the source"):
        ensemble = branchify.transform(source, init="inherit", input_size=SMALL)
    assert ensemble.branches[0].stage3[1][0].weight.requires_grad


def bytes_kept(model):
    """For the backward pass."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        copy.deepcopy(model).train()(torch.randn(4, *SMALL))
    return sum(sizes)


def checkpointed(call):
    return tiny(Apply(call, body=nn.Sequential(conv_block(8, 8), nn.Dropout(0.2), conv_block(8, 8))))


def timm_resnet():
    model = create_model("resnet10t", num_classes=4, channels=(8, 8, 16, 16), act_layer="tanh")
    model.set_grad_checkpointing()
    return randomise_scales(model)


CHECKPOINTED = {
    "plain": lambda: checkpointed(lambda m, x: checkpoint(m.body, x, use_reentrant=False)),
    "reentrant": lambda: checkpointed(lambda m, x: checkpoint(m.body, x, use_reentrant=True)),
    "sequential": lambda: checkpointed(lambda m, x: checkpoint_sequential(m.body, 2, x, use_reentrant=False)),
    "timm": timm_resnet,
    "torchvision": lambda: DenseNet(4, (1, 2, 2), 8, num_classes=4, memory_efficient=True),
}


@pytest.mark.parametrize("kind", with_slow(CHECKPOINTED, "sequential", "torchvision"))
def test_checkpointing_keeps_as_little_as_the_source_and_trains_alike(kind, tmp_path):
    source = CHECKPOINTED[kind]()
    branchify.save(rebuilt(source), tmp_path / "file")
    ensemble = branchify.load(tmp_path / "file", source)
    kept = bytes_kept(ensemble)
    assert kept == pytest.approx(bytes_kept(source), rel=0.02)
    assert_trains_alike(source, ensemble)
    ensemble.set_grad_checkpointing(False)
    assert kept < 0.97 * bytes_kept(ensemble)


def test_checkpointing_can_be_turned_on_afterwards_and_changes_no_gradient(ensemble, images):
    plain = copy.deepcopy(ensemble)
    ensemble.set_grad_checkpointing()
    assert bytes_kept(ensemble) < 0.6 * bytes_kept(plain)
    for model in (plain, ensemble):
        model.train()(images).square().sum().backward()
    torch.testing.assert_close([p.grad for p in ensemble.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.zoo
def test_a_checkpointed_ensemble_optimizes_and_exports(images, tmp_path):
    source = CHECKPOINTED["plain"]().eval()
    ensemble, expected = rebuilt(source), source(images)
    torch.testing.assert_close(branchify.optimize(ensemble, images, engine="torch")(images), expected)
    branchify.export(ensemble, tmp_path / "model.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(images), expected)
