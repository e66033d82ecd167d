"""A hook on a block sees in the ensemble what it sees in the source."""

import copy
import pickle
import warnings

import pytest
import torch
from timm import create_model
from torch import nn

import branchify
from tests.support import SMALL, Apply, copy_weights, randomise_scales, small_net


def resnet():
    return randomise_scales(create_model("resnet10t", num_classes=4, channels=(8, 8, 16, 16))).eval()


def rebuilt(source, **options):
    return copy_weights(
        source, branchify.transform(source, n=1, input_size=SMALL, **{"init": "fresh"} | options)
    )


@pytest.fixture(scope="module")
def pair():
    source = resnet()
    return source, rebuilt(source)


def seen_by(register, model, images):
    """Every tensor that a hook is handed in a forward and a backward pass."""
    seen = []

    def hook(module, *values):
        for value in values:
            seen.extend(tensor.clone() for tensor in (value if isinstance(value, tuple) else [value]))

    with register(hook):
        model(images).square().sum().backward()
    assert seen
    return seen


KINDS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("path", ["layer2", "layer4", "layer4.0"])
def test_a_hook_on_a_block_sees_the_sources_values(pair, path, kind, images):
    source, ensemble = pair
    part = ensemble.trunk if path == "layer2" else ensemble.branches[0]
    found = seen_by(getattr(part.get_submodule(path), f"register_{kind}"), ensemble, images)
    expected = seen_by(getattr(source.get_submodule(path), f"register_{kind}"), source, images)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("stored", ["copy", "pickle", "file"])
def test_a_hook_replaces_a_blocks_input_and_result_until_it_is_removed(pair, stored, images, tmp_path):
    source, ensemble = pair
    branchify.save(ensemble, tmp_path / "file")
    ensemble = {
        "copy": lambda: copy.deepcopy(ensemble),
        "pickle": lambda: pickle.loads(pickle.dumps(ensemble)),
        "file": lambda: branchify.load(tmp_path / "file"),
    }[stored]()
    plain, outputs = source(images), []
    for model, holder in ((source, source), (ensemble, ensemble.branches[0])):
        with (
            holder.layer4[0].register_forward_pre_hook(lambda _, args: args[0] + 1),
            holder.layer4.register_forward_hook(lambda _, args, result: -result),
        ):
            outputs.append(model(images))
    assert torch.equal(*outputs)
    assert not torch.equal(outputs[0], plain)
    assert torch.equal(ensemble(images), plain)


@pytest.mark.parametrize(("path", "calls"), [("", 1), ("stage1", 1), ("stage3", 2), ("stage3.0.0", 2)])
def test_a_hook_that_the_source_had_fires_wherever_its_module_runs(path, calls, images):
    source, seen = small_net(widths=(8, 16, 32)), []
    source.get_submodule(path).register_forward_hook(lambda _, args, result: seen.append(result))
    ensemble = branchify.transform(source, n=2, input_size=SMALL, tolerance=0.2, init="fresh")
    seen.clear()
    ensemble(images)
    assert [len(result) for result in seen] == [len(images)] * calls


@pytest.mark.parametrize(
    "hook",
    [lambda _, args, x: 2 * x, lambda _, args, x: x.add_(1), lambda _, args, x: x / x.max().item()],
    ids=["returns", "in place", "reads a value"],
)
@pytest.mark.parametrize("path", ["stage1", "stage3.0.2"])
def test_a_hook_that_changes_a_value_does_so_once(path, hook, images):
    source = small_net(widths=(8, 8, 8)).eval()
    source.get_submodule(path).register_forward_hook(hook)
    assert torch.equal(rebuilt(source)(images), source(images))


def keeps_gradient(block, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: block.gradients.append(gradient))
    return x


def test_a_tensor_hook_set_in_forward_gets_the_sources_gradient(images):
    source = small_net(Apply(keeps_gradient, gradients=[]), widths=(8, 8, 8)).eval()
    ensemble = rebuilt(source)
    for model in (source, ensemble):
        model(images).sum().backward()
    torch.testing.assert_close(*source.middle.gradients)
    with pytest.warns(match="not pickled"):
        assert torch.equal(pickle.loads(pickle.dumps(ensemble))(images), source(images))


@pytest.mark.parametrize(
    "zero",
    [
        lambda weight: weight.register_hook(torch.zeros_like),
        lambda weight: weight.register_post_accumulate_grad_hook(lambda own: own.grad.__setitem__(..., 0)),
    ],
)
def test_a_hook_on_a_weight_changes_its_gradient(zero, images):
    source = small_net(widths=(8, 8, 8))
    zero(source.fc.weight)
    ensemble = rebuilt(source)
    ensemble(images).sum().backward()
    assert ensemble.branches[0].fc.bias.grad.all()
    assert not ensemble.branches[0].fc.weight.grad.any()


@pytest.mark.zoo
def test_a_hooked_ensemble_saves_optimizes_and_exports(images, tmp_path):
    source = small_net(widths=(8, 8, 8)).eval()
    source.stage3.register_forward_pre_hook(lambda *_: None)
    ensemble, expected = rebuilt(source), source(images)
    with pytest.warns(match="hooks of branches.0.stage3 are not saved"):
        branchify.save(ensemble, tmp_path / "file")
    assert torch.equal(branchify.load(tmp_path / "file")(images), expected)
    torch.testing.assert_close(branchify.optimize(ensemble, images, engine="torch")(images), expected)
    branchify.export(ensemble, tmp_path / "model.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(images), expected)


def test_a_block_called_on_its_own_says_what_to_do(pair):
    with pytest.raises(branchify.BranchifyError, match="register_forward_hook"):
        pair[1].branches[0].layer4(torch.zeros(1, 16, 2, 2))


@pytest.mark.parametrize("store", [lambda m, x: setattr(m, "maps", x), lambda m, x: m.maps.append(x)])
def test_what_a_forward_stores_on_itself_is_reported(store):
    source = small_net(Apply(lambda m, x: store(m, x) or x, maps=[]), widths=(8, 8, 8))
    with pytest.warns(match="middle: its forward stores self.maps"):
        rebuilt(source)


def test_torchscript_is_named_as_the_cause():
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(nn.ReLU())
    with pytest.raises(branchify.BranchifyError, match="middle is a TorchScript module"):
        rebuilt(small_net(scripted))
