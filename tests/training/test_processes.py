"""Real processes: two that train together over loopback, one that is killed, and the examples."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
import torch

import branchify
from tests.support import same_weights
from tests.training.support import FACTORY, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")


@pytest.fixture
def start(request):
    def popen(*args):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        environment = os.environ | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, *map(str, args)]
        return subprocess.Popen(
            command, cwd=request.config.rootpath, env=environment, stdout=subprocess.PIPE, text=True
        )

    return popen


def output_of(process):
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0
    return output


def command(data, out, *flags):
    return (
        "-m",
        "branchify",
        "train",
        FACTORY,
        "--data",
        data,
        "--out",
        out,
        "--batch-size",
        12,
        "--lr",
        0.02,
        *flags,
    )


def test_two_processes_train_one_model_and_score_each_image_once(start, data, tmp_path):
    report = json.loads(
        output_of(start(*command(data, tmp_path, "--epochs", 8, "--devices", 2, "--compare", "--json")))
    )
    alone = branchify.evaluate(tmp_path, data).to_dict()
    assert report["ensemble"]["images"] == 21
    assert report["ensemble"]["accuracy"] == report["plain"]["accuracy"] == 1
    # Half of the images were scored by the second process's weights, and only the first's were saved.
    assert report["ensemble"]["nll"] == pytest.approx(alone["nll"], rel=1e-3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's kernels are not repeatable")
def test_a_killed_process_resumes_to_the_same_weights(start, data, tmp_path, request):
    process = start(*command(data, tmp_path / "killed", "--epochs", 20))
    while not (tmp_path / "killed/metrics.csv").exists() and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    process.communicate()
    assert not (tmp_path / "killed/model.safetensors").exists()

    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    resumed = train(data, tmp_path / "killed", epochs=20, resume=True).model
    assert same_weights(resumed, train(data, tmp_path / "whole", epochs=20).model)


@pytest.mark.parametrize("example", ["plain_loop", "lightning_module", "ddp"])
def test_example_learns(example, start):
    accuracy = output_of(start("-m", f"examples.{example}")).split("accuracy")[-1].split()[0]
    assert float(accuracy) > 0.9
