import pytest
import torch

from branchify._utils import timing
from branchify.bench.workloads import peak_bytes, settled, training_step
from tests.support import SMALL, same_weights, small_net

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
]


def test_a_machine_that_slows_down_does_not_bend_the_ratio(monkeypatch):
    clock = {"now": 0.0, "calls": 0}

    def work(seconds):
        clock["calls"] += 1
        clock["now"] += seconds * (1 if clock["calls"] < 20 else 5)

    monkeypatch.setattr(timing, "perf_counter", lambda: clock["now"])
    times = timing.take_turns({"a": lambda: work(1), "b": lambda: work(2)}, torch.device("cpu"), seconds=60)
    assert (len(times["a"]), times["a"][0], times["a"][-1]) == (20, 1, 5)
    assert timing.ratio(times["b"], times["a"]) == timing.Spread(2, 2, 2)


@pytest.mark.parametrize("device", DEVICES)
def test_peak_memory_is_the_most_held_at_once(device):
    def task():
        for _ in range(3):
            first, second = torch.empty(1024, device=device), torch.empty(2048, device=device)
            del first, second

    assert peak_bytes(task, torch.device(device)) == 4 * (1024 + 2048)


def test_measuring_leaves_the_model_as_it_was(images):
    model = small_net()
    before = small_net()
    before.load_state_dict(model.state_dict())
    training_step(model, images)()
    assert not settled(model, SMALL).training
    assert model.training and same_weights(model, before)
