import json

import pytest

import branchify
from branchify.engines import accelerate, stopwatch
from branchify.rewrite import latency
from tests.support import SMALL, small_net

FACTORY = "tests.support:small_net"
QUICK = ("--seconds", 0, "--batch-size", 2, "--engine", "torch")


def test_json_holds_every_task_with_its_spread_and_memory(command):
    status, out, _ = command("bench", FACTORY, "--input-size", "3,32,32", "--n", 2, *QUICK, "--json")
    document = json.loads(out)
    assert (status, document["dtype"], document["input_size"]) == (0, "float32", [3, 32, 32])
    results = {(row["task"], row["batch"]): row for row in document["results"]}
    assert list(results) == [
        ("eager", 1),
        ("optimized", 1),
        ("eager", 2),
        ("optimized", 2),
        ("training step", 2),
    ]
    for row in results.values():
        times = row["ensemble"]["milliseconds"]
        assert 0 < times["low"] <= times["median"] <= times["high"]
        assert row["ensemble"]["images_per_second"] == pytest.approx(1000 * row["batch"] / times["median"])
    one, two, step = (results[key]["source"]["peak_bytes"] for key in results if key[0] != "optimized")
    # The first conv's output, and its norm's.
    held = 2 * 24 * 32 * 32 * 4
    assert held <= one and 2 * held <= two < step


def test_a_saved_ensemble_is_timed_as_it_is(command, tmp_path):
    branchify.save(branchify.transform(small_net(), n=2, input_size=SMALL), tmp_path / "m.safetensors")
    status, out, _ = command(
        "bench",
        tmp_path / "m.safetensors",
        "--seconds",
        0,
        "--batch-size",
        1,
        "--no-train",
        "--engine",
        "onnxruntime",
    )
    assert status == 0 and "at 3x32x32, float32, on" in out and "onnxruntime" in out and "training" not in out
    assert "Leave out --n" in command("bench", tmp_path / "m.safetensors", "--n", 2)[2]


def test_audit_gives_latency_widths_real_weights(command, monkeypatch):
    monkeypatch.setattr(latency, "ALLOWED_SLOWDOWN", 1000)
    monkeypatch.setattr(stopwatch, "_SECONDS", 0)
    monkeypatch.setattr(accelerate, "installed_onnx_engines", list)
    _, out, _ = command("audit", "test_resnet", "--widths", "latency", "--input-size", "3,32,32")
    assert "spend 100% of their budget" in out and "torch" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--device", "cuda:99"), "--device must be 'cpu'"),
        (("--engine", "tensorrt"), "--engine must be"),
        (("--dtype", "int8"), "--dtype must be"),
        (("--batch-size", 0), "--batch-size must be"),
        (("--source", "resnet18"), "Leave out --source"),
    ],
)
def test_bad_flags_are_one_line(flags, message, command):
    status, out, err = command("bench", FACTORY, *flags)
    assert (status, out, len(err.strip().splitlines())) == (2, "", 1) and message in err
