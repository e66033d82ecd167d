import inspect
import json
import subprocess
import sys
from functools import partial

import pytest

import branchify
from tests.support import SMALL, small_net


@pytest.fixture
def run(command):
    return partial(command, "audit")


def test_installed_command_reproduces_table_1_from_any_folder(tmp_path):
    command = [sys.executable, "-m", "branchify", "audit", "paper:wrn28_10", "--widths", "paper"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "36,546,980 -> 36,842,574" in result.stdout and result.stderr == ""


def test_table_shows_stages_branches_deviations_and_verdict(run):
    status, out, _ = run("torchvision:regnet_x_400mf")
    assert status == 0
    for text in ("trunk_output.block3", "branches.2", "Activations", "5,495,976", "PASS"):
        assert text in out


def test_json_is_one_document_and_flags_reach_the_transform(run):
    flags = "--n 2 --groups 2,4 --split layer4 --input-size 1,64,96 --num-classes 10 --shared-groups 2"
    status, out, _ = run("timm:resnet18", "--json", "--head", "linear", *flags.split())
    document = json.loads(out)
    assert (status, document["ok"], document["split"], document["groups"]) == (0, True, "layer4", [2, 4])
    assert document["input_size"] == [1, 64, 96]
    assert document["params"]["original"] == 11_689_512 - 990 * 513 - 2 * 64 * 49
    assert {(row["part"], max(row["groups"], default=0)) for row in document["stages"]} >= {
        ("trunk", 2),
        ("head", 0),
    }


def test_every_option_of_transform_that_changes_a_classifiers_cost_is_a_flag(run):
    _, out, _ = run("--help")
    _, *options = inspect.signature(branchify.transform).parameters
    assert [name for name in options if f"-{name.replace('_', '-')} " not in out] == [
        "part",
        "init",
        "data",
        "seed",
    ]


def test_status_is_1_outside_the_tolerance(run):
    status, out, _ = run("paper:resnet18", "--widths", "paper", "--markdown")
    assert status == 1 and "| layer3 | source | 256 |" in out and "**FAIL" in out
    assert run("paper:resnet18", "--widths", "paper", "--tolerance", 0.03)[0] == 0


def test_patterns_and_several_models(run):
    status, out, _ = run("torchvision:resnet[13][84]", "--json")
    assert status == 0
    assert [entry["model"] for entry in json.loads(out)] == ["torchvision:resnet18", "torchvision:resnet34"]
    status, out, err = run("nonesuch", "resnet10t")
    assert status == 2 and "1 of 2 within" in out and "nonesuch" in err


def test_factory_in_the_working_folder_cannot_spoil_the_json(run, tmp_path, monkeypatch):
    source = (
        "import timm\ndef make(num_classes=2):\n  print('hello')\n  return timm.create_model('resnet10t')"
    )
    (tmp_path / "my_nets.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    status, out, err = run("my_nets:make", "--json")
    assert (status, json.loads(out)["ok"], err) == (0, True, "hello\n")


def test_saved_files(run, tmp_path):
    source = small_net()
    ensemble = branchify.transform(source, input_size=SMALL)
    expected = branchify.audit(source, ensemble).to_dict()
    for name, model, flags in (("ensemble", ensemble, []), ("plain", source, ["--input-size", "3x32x32"])):
        branchify.save(model, tmp_path / name)
        assert json.loads(run(tmp_path / name, "--json", *flags)[1]) == {
            "model": str(tmp_path / name),
            **expected,
        }
    status, _, err = run(tmp_path / "ensemble", "--n", 2)
    assert status == 2 and "Leave out --n" in err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("resnt18", "Did you mean resnet18"),
        ("torchvision:resnet_18", "Did you mean resnet18"),
        ("mobilenet_v2", "Did you mean torchvision:mobilenet_v2"),
        ("torchvison:resnet18", "Did you mean torchvision"),
        ("resnet18.nonesuch", "nonesuch"),
        ("zzz*", "No timm model matches"),
        ("json:dumps", "Building json:dumps raised TypeError"),
        ("os:getcwd", "Expected a torch.nn.Module"),
        ("missing.safetensors", "does not exist"),
        ("vit_tiny_patch16_224", "vision transformer"),
        ("resnet18 vgg11 --n 2 --groups 1,2,3", "disagree"),
        ("resnet18 --groups a,b", "whole numbers"),
        ("resnet18 --n many", "--n"),
        ("resnet18 --split layer9", "layer3, layer4"),
        ("resnet18 --split fc", "budget cannot be met"),
        ("resnet18 --input-size 3,100000,100000", "8,192"),
        ("torchvision:vgg11 --input-size 3,8,8", "does not run at input size 3x8x8"),
        ("resnet18 --num-classes 0", "--num-classes must be"),
        ("resnet18 --json --markdown", "Choose one"),
        ("resnet18 --nonesuch", "--nonesuch"),
        ("", "MODEL"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run, args, message):
    status, out, err = run(*args.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
