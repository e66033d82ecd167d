import pytest
import torch

from branchify import schedules


def rates(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    scheduler, seen = make(optimizer), []
    for _ in range(steps):
        seen.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return seen


def test_cifar_holds_falls_and_stays():
    seen = rates(lambda optimizer: schedules.cifar(optimizer, 200), 200)
    assert [seen[epoch] for epoch in (0, 100, 140, 180, 199)] == pytest.approx(
        [0.1, 0.1, 0.0505, 0.001, 0.001]
    )


def test_imagenet_is_torchs_step_schedule():
    expected = rates(lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [50, 100, 130]), 150)
    assert rates(lambda optimizer: schedules.imagenet(optimizer, 150), 150) == pytest.approx(expected)
