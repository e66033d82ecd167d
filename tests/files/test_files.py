import os
from dataclasses import replace
from pathlib import Path
from types import MethodType
from typing import NamedTuple

import numpy as np
import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import branchify
from benchmarks.catalogue import build
from branchify import BranchifyError
from branchify.core.info import ModelInfo
from branchify.files import header
from branchify.files.own_code import called_by
from branchify.nn.predictor import Predictor
from branchify.zoo.paper import NETWORKS
from tests.files.support import edit_metadata
from tests.support import SMALL, same_weights, small_net

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", ["format1_ensemble", "format1_plain"])
def test_files_of_format_1_still_load(name):
    """These files are never regenerated: they stand for what users have on disk."""
    model = branchify.load(FIXTURES / f"{name}.safetensors")
    expected = load_file(FIXTURES / "format1_outputs.safetensors")
    torch.testing.assert_close(model(expected["images"]), expected[name], atol=1e-5, rtol=1e-4)
    assert model.train()(expected["images"]).shape == expected[name].shape
    assert branchify.audit(model, model).ok


@pytest.mark.parametrize(
    "make",
    [
        lambda: build("resnet10t", num_classes=3, in_chans=1, act_layer="gelu"),
        pytest.param(lambda: build("convnext_atto", num_classes=5, in_chans=4), marks=pytest.mark.zoo),
        lambda: build("torchvision:shufflenet_v2_x0_5", num_classes=2),
        pytest.param(lambda: NETWORKS["resnet18"](num_classes=4, in_chans=2), marks=pytest.mark.zoo),
    ],
)
@pytest.mark.parametrize("branched", [False, True])
def test_load_alone_restores_library_models(make, branched, path):
    source = make().eval()
    model = branchify.transform(source, head="attention") if branched else source
    branchify.save(model, path)
    loaded = branchify.load(str(path))
    images = torch.randn(2, next(source.parameters()).shape[1], 32, 32)
    assert type(loaded) is type(model) and same_weights(loaded, model)
    assert torch.equal(loaded(images), model(images))
    assert getattr(loaded, "default_cfg", None) == getattr(source, "default_cfg", None)


def test_dtype_layout_modes_and_frozen_flags(ensemble, path):
    ensemble.half().to(memory_format=torch.channels_last).train().trunk.eval().requires_grad_(False)
    branchify.save(nn.DataParallel(ensemble), path)
    loaded = branchify.load(path)
    assert same_weights(loaded, ensemble)
    assert [m.training for m in loaded.modules()] == [m.training for m in ensemble.modules()]
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in ensemble.parameters()]
    assert load_file(path).keys() == ensemble.state_dict().keys()


def test_tied_weights_stay_tied(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    branchify.save(model, path)
    loaded = branchify.load(path)
    assert loaded[0].weight is loaded[1].weight


def test_loading_needs_no_tracer_and_draws_no_random_numbers(ensemble, images, path, monkeypatch):
    branchify.save(ensemble, path)
    monkeypatch.delattr(torch.fx.Tracer, "trace")
    state = torch.get_rng_state()
    loaded = branchify.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(loaded(images), ensemble(images)) and torch.equal(state, torch.get_rng_state())


class ActivatedConv(nn.Conv2d):
    def __init__(self):
        super().__init__(48, 48, 1)
        self.activation = lambda x: x.clamp(min=0.1)

    def forward(self, x):
        return self.activation(super().forward(x))


def test_users_own_layers_need_the_source(images, path):
    ensemble = branchify.transform(small_net(ActivatedConv()), input_size=SMALL).eval()
    branchify.save(ensemble, path)
    for wrong in (None, small_net()):
        with pytest.raises(BranchifyError, match=r"ActivatedConv.*model="):
            branchify.load(path, model=wrong)
    assert torch.equal(branchify.load(path, model=small_net(ActivatedConv()))(images), ensemble(images))


def test_a_wrapped_model_finds_its_code_in_the_source(images, path):
    predictor = Predictor(branchify.stacking.Stack([small_net(ActivatedConv())], torch.ones(1)), 10, False)
    branchify.save(predictor.eval(), path)
    loaded = branchify.load(path, model=small_net(ActivatedConv()))
    assert torch.equal(loaded(images).probs, predictor(images).probs)


def test_failed_save_leaves_the_earlier_file(ensemble, path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(BranchifyError, match="No space left"):
        branchify.save(ensemble, path)
    assert path.read_bytes() == b"earlier" and list(path.parent.iterdir()) == [path]


def test_what_cannot_be_saved_is_named(ensemble, path):
    with pytest.raises(BranchifyError, match="folder that exists"):
        branchify.save(ensemble, path / "inner")
    with pytest.raises(BranchifyError, match="middle has a forward pre-hook"):
        branchify.save(small_net(nn.utils.spectral_norm(nn.Conv2d(48, 48, 1))), path)
    with pytest.raises(BranchifyError, match="middle is lazy"):
        branchify.save(small_net(nn.LazyConv2d(48, 1)), path)
    with pytest.raises(BranchifyError, match="meta device"):
        branchify.save(ensemble.to("meta"), path)
    assert not path.exists()


def drop_a_tensor(path):
    with safe_open(path, "pt") as file:
        save_file({"trunk.stage1.0.weight": torch.zeros(1)}, path, file.metadata())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.unlink(), "does not exist"),
        (lambda p: p.write_bytes(b""), "cut short"),
        (lambda p: p.write_bytes(p.read_bytes()[:-1]), "cut short"),
        (lambda p: torch.save({"a": torch.ones(1)}, p), "not a safetensors file"),
        (lambda p: save_file({"a": torch.ones(1)}, p), "not written by branchify.save"),
        (lambda p: edit_metadata(p, lambda m: m.update({"branchify.format_version": "99"})), "newer.*99"),
        (lambda p: edit_metadata(p, lambda m: m.update({"branchify.model": "[1"})), "damaged"),
        (drop_a_tensor, "damaged"),
    ],
)
def test_bad_files_are_named(ensemble, path, damage, message):
    branchify.save(ensemble, path)
    damage(path)
    with pytest.raises(BranchifyError, match=f"model.safetensors .*{message}"):
        branchify.load(path)


def test_a_file_knows_the_libraries_that_wrote_it(path):
    branchify.save(nn.Linear(2, 2), path)
    libraries = ModelInfo.of(branchify.load(path)).libraries
    assert libraries["timm"] == timm.__version__ and torch.__version__.startswith(libraries["torch"])
    newer = {"branchify.libraries": '{"timm": "9.0"}', "branchify.model": '{"class": "timm.layers.new.Conv"}'}
    edit_metadata(path, lambda metadata: metadata.update(newer))
    with pytest.raises(
        BranchifyError, match=rf"needs timm.layers.new.Conv.*timm 9.0 \(here {timm.__version__}"
    ):
        branchify.load(path)


def test_a_file_passes_each_migration_after_its_own_format(path, monkeypatch):
    def mark(found):
        return replace(found, libraries=found.libraries | {"marked": "yes"})

    branchify.save(nn.Linear(2, 2), path)
    monkeypatch.setattr(header, "MIGRATIONS", (*header.MIGRATIONS, mark))
    old, new = (
        ModelInfo.of(branchify.load(f)).libraries for f in (FIXTURES / "format1_plain.safetensors", path)
    )
    assert old == {"branchify": "0.1.0", "marked": "yes"}
    assert new == header.installed_libraries() | {"marked": "yes"}


class Answer(NamedTuple):
    logits: torch.Tensor
    squashed: torch.Tensor


@torch.fx.wrap
def squash(x):
    return x / (1 + x.abs().max().item())


def squash_each(values):
    return [squash(value) for value in values]


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net()

    def forward(self, x):
        return self.answer(self.net(x))

    def answer(self, logits):
        return Answer(logits, *squash_each([logits]))

    def unreached(self):
        return edit_metadata


def test_the_source_supplies_what_its_forward_reaches_through_helpers(images, path):
    ensemble = branchify.transform(Indirect(), n=1, input_size=SMALL).eval()
    branchify.save(ensemble, path)
    found = branchify.load(path, model=Indirect())(images)
    assert type(found) is Answer
    torch.testing.assert_close(found, ensemble(images), rtol=0, atol=0)
    assert set(called_by(Indirect)) == {Answer, squash, squash_each}


def with_a_bound_forward(layer):
    layer.forward = MethodType(lambda self, x: nn.Conv2d.forward(self, x).tanh(), layer)


def with_a_closure(layer):
    plain = layer.forward
    layer.forward = lambda x: plain(x).tanh()


@pytest.mark.parametrize("replace_forward", [with_a_bound_forward, with_a_closure])
@pytest.mark.parametrize("branched", [False, True])
def test_a_replaced_forward_runs_with_the_files_weights(replace_forward, branched, images, path):
    def make():
        middle = nn.Conv2d(48, 48, 1)
        replace_forward(middle)
        return small_net(middle).eval()

    model = branchify.transform(make(), input_size=SMALL, tolerance=0.2) if branched else make()
    branchify.save(model, path)
    torch.testing.assert_close(branchify.load(path, model=make())(images), model(images), rtol=0, atol=0)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)
        self.steps = {"first": [self.conv]}

    def forward(self, x):
        return self.steps["first"][0](x)


def test_layers_in_plain_containers_have_the_files_weights(images, path):
    model, source = Listed(), Listed()
    branchify.save(model, path)
    torch.testing.assert_close(branchify.load(path, model=source)(images), model(images), rtol=0, atol=0)
    assert source.steps["first"][0] is source.conv


def test_names_and_preprocessing_that_are_arrays_need_no_source(ensemble, path):
    ensemble.class_names = np.array(list("abcdefghij"))
    ensemble.preprocessing = {"input_size": SMALL, "mean": np.full(3, 0.5), "std": torch.ones(3)}
    branchify.save(ensemble, path)
    loaded = branchify.load(path)
    assert loaded.class_names == list("abcdefghij")
    assert (loaded.preprocessing["mean"], loaded.preprocessing["std"]) == ((0.5,) * 3, (1.0,) * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_flipped_bit_is_reported(dtype, ensemble, path, recwarn):
    branchify.save(ensemble.to(dtype), path)
    branchify.load(path)
    assert not recwarn.list
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)
    with pytest.raises(BranchifyError, match="does not match its checksum"):
        branchify.load(path)
