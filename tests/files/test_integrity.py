"""A file opens as it was saved, or not at all."""

import os
import pickle
import pickletools
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import branchify
from branchify import BranchifyError
from branchify.files.origins import Origin, origin_of
from tests.support import small_net

RELEASED = Path(__file__).parents[1] / "release/format2"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX paths and modes")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_no_flipped_bit_in_the_header_or_the_weights_changes_the_model(path):
    model = nn.Sequential(nn.Conv2d(1, 2, 1, stride=2))
    model.class_names = ["cat", "dog"]
    branchify.save(model, path)
    content = path.read_bytes()
    for position in range(len(content)):
        path.write_bytes(
            content[:position] + bytes([content[position] ^ 1 << position % 7]) + content[position + 1 :]
        )
        with pytest.raises(BranchifyError):
            branchify.load(path)


def test_a_damaged_file_of_the_last_release_is_refused(path):
    content = bytearray((RELEASED / "ensemble.safetensors").read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    with pytest.raises(BranchifyError, match="checksum"):
        branchify.load(path)


@pytest.mark.parametrize(
    "hook",
    [
        lambda module, args, output: -output,
        lambda module, args, output: output.clamp(max=1e6),
        lambda module, args, output: output.data.mul_(2).sum().item() and None,
        lambda module, args, output: 2 * output if module.training else None,
    ],
)
def test_a_hook_that_may_change_a_value_is_refused(hook, path):
    model = small_net().eval()
    model.fc.register_forward_hook(hook)
    with pytest.raises(BranchifyError, match="hook of fc changes a value"):
        branchify.save(model, path)
    assert not path.exists()


def test_a_hook_that_only_watches_is_left_behind(path, images):
    model = small_net().eval()
    model.fc.register_forward_hook(lambda module, args, output: output)
    with pytest.warns(UserWarning, match="hooks of fc are not saved"):
        branchify.save(model, path)
    assert torch.equal(branchify.load(path)(images), model(images))


@posix
def test_a_replaced_file_keeps_its_mode_and_a_new_one_gets_the_usual(path):
    (usual := path.with_name("usual")).touch()
    branchify.save(small_net(), path)
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o600)
    branchify.save(small_net(), path)
    assert path.stat().st_mode & 0o777 == 0o600


@posix
def test_a_path_that_could_not_be_read_again_is_not_written(tmp_path):
    with pytest.raises(BranchifyError, match="not valid UTF-8"):
        branchify.save(small_net(), tmp_path / os.fsdecode(b"caf\xe9.safetensors"))


@pytest.mark.parametrize(
    ("given", "origin"),
    [
        ("resnet18", Origin.NAME),
        ("hf-hub:timm/resnet18.a1_in1k", Origin.NAME),
        ("package.module:factory", Origin.NAME),
        ("finished", Origin.RUN),
        ("finished/checkpoint.safetensors", Origin.SAVED_MODEL),
        ("finished/snapshots", Origin.FOLDER),
        ("finished/snapshots/step-0000003-min.safetensors", Origin.CHECKPOINT),
        ("state_dict.pth", Origin.CHECKPOINT),
        ("ensemble.onnx", Origin.ONNX),
    ],
)
def test_what_a_path_or_name_is(given, origin, monkeypatch):
    monkeypatch.chdir(RELEASED)
    assert origin_of(given) is origin


def test_a_runs_folder_loads_as_its_predictor_or_else_its_model(tmp_path):
    run = shutil.copytree(RELEASED / "finished", tmp_path / "run")
    assert isinstance(branchify.load(run), branchify.Predictor)
    (run / "predictor.safetensors").unlink()
    assert isinstance(branchify.load(run), branchify.Ensemble)
    with pytest.raises(BranchifyError, match="has not finished"):
        branchify.load(RELEASED / "interrupted")


@pytest.mark.parametrize("name", ["ensemble", "calibrated_early_exit", "stack", "segmenter"])
def test_a_new_pickle_names_no_module_inside_the_package(name):
    content = pickle.dumps(branchify.load(RELEASED / f"{name}.safetensors"), protocol=2)
    named = {
        argument.split()[0] for code, argument, _ in pickletools.genops(content) if code.name == "GLOBAL"
    }
    assert {module for module in named if module.startswith("branchify")} == {"branchify"}
