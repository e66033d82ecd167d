import json

import torch
from torch.testing import assert_close

import branchify
from tests.training.support import make_folder, train


def test_a_run_is_exported_with_its_preprocessing(command, tmp_path):
    model = train(make_folder(tmp_path / "data", 8), tmp_path / "run", epochs=1).model.eval()
    status, out, _ = command(
        "export",
        tmp_path / "run",
        "--out",
        tmp_path / "m.pt2",
        "--members",
        "--json",
        "--input-size",
        "3,24,24",
    )
    assert status == 0 and json.loads(out)["error"] < 1e-4
    notes = {"preprocessing": ""}
    module = torch.export.load(tmp_path / "m.pt2", extra_files=notes).module()
    images = torch.randn(4, *json.loads(notes["preprocessing"])["input_size"])
    assert images.shape[-1] == 24 and torch.__path__[0].encode() not in (tmp_path / "m.pt2").read_bytes()
    assert_close(module(images), (model(images), model(images, members=True)))


def test_bad_paths_are_one_line(command, ensemble, tmp_path):
    branchify.save(ensemble, saved := tmp_path / "m.safetensors")
    for run, out, message in ((tmp_path / "none", "m.onnx", "does not exist"), (saved, saved, "must end in")):
        status, _, err = command("export", run, "--out", out)
        assert status == 2 and message in err and err.count("\n") == 1


def test_int8_is_scored_on_the_runs_validation_images(command, tmp_path):
    train(data := make_folder(tmp_path / "data", 8), tmp_path / "run", epochs=1)
    line = ("export", tmp_path / "run", "--out", tmp_path / "m.onnx", "--int8")
    assert "need --data" in command(*line)[2]
    status, out, _ = command(*line, "--data", data, "--json")
    document = json.loads(out)
    assert status == 0 and 0 < document["error"] == document["int8"]["error"]
    assert document["int8"]["accuracy"] is not None
