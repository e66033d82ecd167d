"""From a run to a service that abstains, and to a file that exits early."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import branchify
from branchify.core.info import ModelInfo
from branchify.data.pixels.decoding import decode
from branchify.data.pixels.resizing import make_resize
from branchify.workflows.image_model import open_model
from tests.training.support import COLOURS, make_folder, train

PREDICTOR = "predictor.safetensors"
SERVICE = Path(__file__).parents[2] / "examples" / "onnx_service.py"
WITHOUT_TORCH = "import runpy, sys; sys.modules['torch'] = None; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"  # noqa: E501


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("calibrate")
    train(make_folder(home / "data", 24), home / "run")
    make_folder(home / "fresh", 30, seed=1)
    return home


@pytest.fixture
def run(home, tmp_path):
    return shutil.copytree(home / "run", tmp_path / "run")


def inputs_for(model, files):
    preprocessing = ModelInfo.of(model).preprocessing
    return preprocessing.normalise(
        torch.stack([make_resize(preprocessing)(decode(f, 3, None)) for f in files])
    )


def test_the_command_fits_what_the_function_does(command, home, run):
    status, out, _ = command("calibrate", run, "--data", home / "fresh", "--risk", 0.1, "--json")
    assert status == 0 and json.loads(out)["inputs"] == 90

    model, files = branchify.load(run / "model.safetensors"), sorted(home.glob("fresh/*/*.png"))
    images, labels = inputs_for(model, files), torch.tensor([[*COLOURS].index(f.parent.name) for f in files])
    found, expected = open_model(run)(images), branchify.calibrate(model, [(images, labels)], 0.1)(images)
    torch.testing.assert_close(found.probs, expected.probs)
    assert found.label_set.equal(expected.label_set) and found.accept.double().mean() > 0.8


def write_sheet(file, header, rows):
    """As a spreadsheet saves it in much of Europe."""
    lines = [header, *(";".join(map(str, row)) for row in rows)]
    file.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    return file


def test_a_sheet_calibrates_as_its_folders_do(command, home, run, tmp_path):
    files = sorted(home.glob("fresh/*/*.png"))
    rows = [(file, file.parent.name, [*COLOURS][index % 3]) for index, file in enumerate(files)]
    sheet = write_sheet(tmp_path / "labels.csv", "File;Paint;Wall", rows)
    status, _, err = command("calibrate", run, "--data", sheet)
    assert status == 2 and "--label-column" in err

    found = command("calibrate", run, "--data", sheet, "--label-column", "paint", "--json")[1]
    expected = command("calibrate", run, "--data", home / "fresh", "--json")[1]
    assert json.loads(found) == json.loads(expected)


def test_the_column_that_was_learned_is_taken_though_another_has_more_of_its_classes(command, home, tmp_path):
    def sheet(name, files):
        rows = [(file, int(file.parent.name == "red"), index % 2) for index, file in enumerate(files)]
        return write_sheet(tmp_path / name, "File;Ripe;Batch", rows)

    run, learned = tmp_path / "run", sheet("old.csv", sorted(home.glob("data/*/*.png")))
    train(learned, run, label_columns=["Ripe"])
    unripe = sheet("new.csv", sorted(home.glob("fresh/[bg]*/*.png")))
    status, out, _ = command("calibrate", run, "--data", unripe, "--json")
    assert status == 0 and json.loads(out)["accepted"] == 1
    scores = json.loads(command("evaluate", run, "--data", unripe, "--json")[1])
    assert scores["confusion_matrix"] == {"0": {"0": 60}} and scores["calibrated"]["on_calibration_data"]


def test_a_runs_predictor_is_tied_to_its_model(command, home, run):
    assert (
        command("calibrate", run / "best.safetensors", "--data", home / "fresh", "--out", run / PREDICTOR)[0]
        == 0
    )
    assert isinstance(branchify.load(run), branchify.Predictor)
    branchify.save(branchify.load(run / "model.safetensors").train(), run / "best.safetensors")
    with pytest.raises(branchify.BranchifyError, match="calibrated for another model"):
        branchify.load(run)


def test_a_service_without_torch_decides_as_the_predictor_does(command, home, run, tmp_path):
    assert "at most 5% of what it accepts" in command("calibrate", run, "--data", home / "fresh")[1]
    assert command("export", run, "--calibrated", "--out", tmp_path / "m.onnx")[0] == 0
    files = [tmp_path / "red.png", tmp_path / "grey.png"]
    Image.open(home / "fresh/red/0.png").resize((45, 30)).save(files[0])
    Image.new("RGB", (20, 33), (93, 93, 93)).save(files[1])

    program = [sys.executable, "-c", WITHOUT_TORCH, SERVICE, tmp_path / "m.onnx", *files]
    answers = map(json.loads, subprocess.check_output(program, text=True).splitlines())
    predictor = open_model(run)
    expected = predictor(inputs_for(predictor, files))
    assert expected.accept[0]
    for answer, label, confidence, accept in zip(
        answers, expected.label, expected.confidence, expected.accept, strict=True
    ):
        assert answer["label"] == ([*COLOURS][label] if accept else None)
        assert not accept or answer["confidence"] == pytest.approx(confidence.item(), abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "inputs"), [((), 90), pytest.param(("--int8",), 45, marks=pytest.mark.zoo)]
)
def test_export_fits_an_early_exit(flags, inputs, command, home, run, tmp_path):
    file, data = tmp_path / "quick.onnx", home / "fresh"
    status, out, _ = command("export", run, "--early-exit", *flags, "--data", data, "--out", file, "--json")
    fitted = json.loads(out)["early_exit"]
    assert status == 0 and fitted["macs"] < 0.9
    assert fitted["inputs"] == inputs and fitted["accuracy"] >= fitted["ensemble_accuracy"] - 0.002
    quick = open_model(file)
    assert quick(inputs_for(quick, [home / "fresh/red/0.png"])).argmax() == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("calibrate {run} --data {home}/data", "needs at least 59 validation inputs"),
        ("calibrate {run} --data {home}/data --split train", "training images"),
        ("calibrate {run} --data {home}/fresh --risk 5", "risk"),
        ("calibrate {run}/model.safetensors --data {home}/fresh", "--out"),
        ("calibrate {run} --data {home}/fresh --out {run}/checkpoint.safetensors", "own record"),
        ("calibrate {run} --data {home}/fresh --out {home}/run/predictor.safetensors", "stand for the run"),
        ("calibrate {run}/absent.onnx --data {home}/fresh", "does not exist"),
        ("export {run} --out {run}/m.onnx --early-exit", "need --data"),
        (
            "export {run} --out {run}/m.onnx --early-exit --data {home}/fresh --calibrated",
            "calibrate the file",
        ),
    ],
)
def test_bad_input_changes_nothing(command, home, run, line, message):
    before = {file: file.read_bytes() for file in run.glob("*.*")}
    status, _, err = command(*(word.format(run=run, home=home) for word in line.split()))
    assert status == 2 and message in err
    assert {file: file.read_bytes() for file in run.glob("*.*")} == before


def test_only_an_earlier_predictor_is_replaced(command, home, run, tmp_path):
    other = shutil.copy(run / "model.safetensors", tmp_path / "other.safetensors")
    line = ("calibrate", run, "--data", home / "fresh", "--out")
    assert "did not write it" in command(*line, other)[2]
    assert [command(*line, tmp_path / "new.safetensors")[0] for _ in range(2)] == [0, 0]


def test_a_predictor_that_the_user_saved_in_the_run_is_not_replaced(command, home, run):
    line = "calibrate", run, "--data", home / "fresh"
    assert command(*line)[0] == 0
    branchify.save(branchify.load(run), file := run / "predictor.safetensors")
    own = file.read_bytes()
    assert "--overwrite" in command(*line)[2] and file.read_bytes() == own
    assert command(*line, "--overwrite")[0] == 0 and file.read_bytes() != own


def test_a_class_that_the_promises_leave_out_is_named(command, home, run, tmp_path):
    data = shutil.copytree(home / "fresh", tmp_path / "two", ignore=shutil.ignore_patterns("green"))
    assert "None of these images is of green." in command("calibrate", run, "--data", data)[2]


def test_another_task_is_refused_before_more_data_is_asked_for(command, home, tmp_path):
    rows = [(file, f"{index},5") for index, file in enumerate(home.glob("data/red/*.png"))]
    train(sheet := write_sheet(tmp_path / "sizes.csv", "File;Size", rows), tmp_path / "run", epochs=0)
    assert "not regression" in command("calibrate", tmp_path / "run", "--data", sheet)[2]


@pytest.mark.parametrize(
    "line",
    [
        "predict .",
        "evaluate --data .",
        "calibrate --data .",
        "export --out m.onnx",
        "train --data . --out new",
        "stack --out s.safetensors",
    ],
)
def test_a_bare_checkpoint_is_asked_for_its_model(command, line, home, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home / "fresh", tmp_path / "photos"))
    torch.save({}, file := tmp_path / "last.pth")
    name, *flags = line.split()
    status, _, err = command(name, file, *flags)
    assert status == 2 and ("MODEL" in err or "weights but no model" in err)
