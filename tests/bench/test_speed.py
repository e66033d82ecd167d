import pytest
import torch

import branchify
from branchify._utils import timing
from branchify.engines.workloads import peak_bytes, settled, training_step
from tests.support import SIGNAL, SMALL, TwoHeads, UNet, same_weights, signal_net, small_net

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


@pytest.mark.parametrize(
    ("build", "size"), [(lambda: UNet(auxiliary=True), SMALL), (TwoHeads, SMALL), (signal_net, SIGNAL)]
)
def test_a_training_step_reaches_the_first_layer_of_any_network(build, size, monkeypatch):
    firsts = []
    monkeypatch.setattr(
        torch.optim.SGD, "zero_grad", lambda self: firsts.append(self.param_groups[0]["params"][0])
    )
    source = build()
    for model in (source, branchify.transform(source, n=2, input_size=size)):
        training_step(model, torch.randn(2, *size))()
    assert len(firsts) == 2 and all(weight.grad.any() for weight in firsts)
    assert all(w.is_contiguous(memory_format=torch.channels_last) for w in firsts if w.ndim == 4)
