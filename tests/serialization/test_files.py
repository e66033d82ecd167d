import json
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import branchify
from benchmarks.catalogue import build
from branchify import BranchifyError
from branchify.models.paper import NETWORKS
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
        lambda: build("convnext_atto", num_classes=5, in_chans=4),
        lambda: build("torchvision:shufflenet_v2_x0_5", num_classes=2),
        lambda: NETWORKS["resnet18"](num_classes=4, in_chans=2),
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
        with pytest.raises(BranchifyError, match=r"ActivatedConv.*model=source"):
            branchify.load(path, model=wrong)
    assert torch.equal(branchify.load(path, model=small_net(ActivatedConv()))(images), ensemble(images))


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
    with pytest.raises(BranchifyError, match="meta device"):
        branchify.save(ensemble.to("meta"), path)
    assert not path.exists()


def edit_metadata(path, edit):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    edit(metadata)
    save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, path, metadata)


def drop_a_tensor(path):
    with safe_open(path, "pt") as file:
        save_file({"trunk.stage1.0.weight": torch.zeros(1)}, path, file.metadata())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.unlink(), "is not a file"),
        (lambda p: p.write_bytes(b""), "cut short"),
        (lambda p: p.write_bytes(p.read_bytes()[:-1]), "cut short"),
        (lambda p: torch.save({"a": torch.ones(1)}, p), "not a safetensors file"),
        (lambda p: save_file({"a": torch.ones(1)}, p), "not written by branchify.save"),
        (lambda p: edit_metadata(p, lambda m: m.update({"branchify.format_version": "2"})), "version '2'"),
        (lambda p: edit_metadata(p, lambda m: m.update({"branchify.model": "[1"})), "damaged"),
        (drop_a_tensor, "damaged"),
    ],
)
def test_bad_files_are_named(ensemble, path, damage, message):
    branchify.save(ensemble, path)
    damage(path)
    with pytest.raises(BranchifyError, match=f"model.safetensors .*{message}"):
        branchify.load(path)


def add_step(*step):
    return lambda trunk: trunk["attributes"]["_eval_program"]["tuple"].insert(1, {"step": list(step)})


INPUT = {"record": ["branchify.Ref", {"step": 0}]}


@pytest.mark.parametrize(
    "alter",
    [
        add_step("call_function", "builtins.print", ["ran"], {}),
        add_step("call_function", "torch.load", ["x"], {}),
        add_step("call_function", "torch.from_file", ["x"], {}),
        add_step("call_function", {"source": "builtins.print"}, ["ran"], {}),
        add_step("call_function", "getattr", [INPUT, "__class__"], {}),
        add_step("call_function", "torch.relu", [], {"input=print('ran'), x": 1}),
        add_step("call_method", "numpy", [INPUT], {}),
        add_step("get_attr", "forward.__globals__", [], {}),
        add_step("call_module", 'stage1");print("ran', [], {}),
        add_step("placeholder", "y=print('ran')", [], {}),
        lambda trunk: trunk.update({"class": "pathlib.Path"}),
        lambda trunk: trunk.update({"class": "this.Module"}),
        lambda trunk: trunk["attributes"].update(act={"callable": "builtins.print"}),
        lambda trunk: trunk["attributes"].update(forward={"callable": "torch.relu"}),
    ],
)
def test_a_file_cannot_name_code(ensemble, path, alter, capsys):
    def edit(metadata):
        record = json.loads(metadata["branchify.model"])
        alter(record["children"]["trunk"])
        metadata["branchify.model"] = json.dumps(record)

    branchify.save(ensemble, path)
    edit_metadata(path, edit)
    with pytest.raises(BranchifyError):
        branchify.load(path)
    assert capsys.readouterr().out == ""
