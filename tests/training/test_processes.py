"""Real processes: two that train together over loopback, one that is killed, and the examples."""

import json
import os
import runpy
import socket
import subprocess
import sys
import time
from types import ModuleType

import pytest
import torch

import branchify
from branchify.workflows.train.steps.processes import make_fabric
from tests.support import same_weights
from tests.training.support import FACTORY, on_a_cpu, train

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
        process = subprocess.Popen(
            command, cwd=request.config.rootpath, env=environment, stdout=subprocess.PIPE, text=True
        )
        request.addfinalizer(process.kill)
        return process

    return popen


def output_of(process):
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0
    return output


def command(data, out, *flags):
    settings = "--batch-size", 12, "--lr", 0.02
    return "-m", "branchify", "train", FACTORY, "--data", data, "--out", out, *settings, *flags


@pytest.mark.zoo
def test_two_processes_train_one_model_and_score_each_image_once(start, data, tmp_path):
    report = json.loads(
        output_of(start(*command(data, tmp_path, "--epochs", 8, "--devices", 2, "--compare", "--json")))
    )
    alone = branchify.evaluate(tmp_path, data).to_dict()
    assert report["ensemble"]["images"] == 21
    assert report["ensemble"]["accuracy"] == report["plain"]["accuracy"] == 1
    # Half of the images were scored by the second process's weights, and only the first's were saved.
    assert report["ensemble"]["nll"] == pytest.approx(alone["nll"], rel=1e-3)


@pytest.mark.zoo
@on_a_cpu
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


def reported_accuracy(output):
    return float(output.split("accuracy")[-1].split()[0])


@pytest.mark.zoo
@pytest.mark.parametrize("example", ["plain_loop", "lightning_module"])
def test_example_learns(example, capsys):
    runpy.run_module(f"examples.{example}", run_name="__main__")
    assert reported_accuracy(capsys.readouterr().out) > 0.9


@pytest.mark.zoo
def test_the_ddp_example_learns(start):
    assert reported_accuracy(output_of(start("-m", "examples.ddp"))) > 0.9


@pytest.fixture
def cluster(monkeypatch):
    """Who would start the processes, given these variables. Nothing is launched."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def chosen(devices, nodes=1, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return make_fabric(devices, nodes, "auto")._connector.cluster_environment

    return chosen


def test_apples_gpu_is_chosen_for_one_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr("lightning.fabric.Fabric", lambda accelerator, **_: accelerator)
    assert [make_fabric(devices, 1, "auto") for devices in (1, 2)] == ["mps", "cpu"]


def test_with_one_slurm_task_the_run_starts_its_own_processes(cluster):
    assert not cluster(4, SLURM_NTASKS=1, SLURM_JOB_NAME="job").creates_processes_externally


def test_slurm_may_start_a_process_for_each_device(cluster):
    tasks = {"SLURM_NTASKS": 4, "SLURM_NTASKS_PER_NODE": 4, "SLURM_JOB_NAME": "job"}
    tasks |= {"SLURM_NODEID": 0, "SLURM_LOCALID": 0, "SLURM_PROCID": 0}
    chosen = cluster(4, **tasks)
    assert chosen.creates_processes_externally and chosen.world_size() == 4
    with pytest.raises(branchify.BranchifyError, match=r"SLURM started 4 processes.*needs 2"):
        cluster(2, **tasks)
    with pytest.raises(branchify.BranchifyError, match=r"under SLURM.*ntasks-per-node=4"):
        cluster(2, nodes=2, **tasks)


@pytest.mark.parametrize("devices", [1, 2])
def test_mpi_is_not_asked_unless_it_started_the_run(devices, cluster, monkeypatch):
    class Broken(ModuleType):
        @property
        def MPI(self):
            raise RuntimeError("cannot load MPI library")

    monkeypatch.setitem(sys.modules, "mpi4py", Broken("mpi4py"))
    monkeypatch.setattr("lightning.fabric.plugins.environments.mpi._MPI4PY_AVAILABLE", True)
    assert not cluster(devices).creates_processes_externally
    with pytest.raises(branchify.BranchifyError, match=r"under MPI.*cannot load MPI library"):
        cluster(2, OMPI_COMM_WORLD_SIZE=2)
