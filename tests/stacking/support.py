"""Checkpoints whose right combination can be worked out by hand."""

import torch
from torch import nn


def net(value=None, classes=3):
    """With `value`, every parameter holds it."""
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, classes))
    for parameter in model.parameters() if value is not None else ():
        nn.init.constant_(parameter, value)
    return model.eval()


def write(folder, models, wrap=lambda state: state):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"epoch{index}.pt" for index in range(len(models))]
    for path, model in zip(paths, models, strict=True):
        torch.save(wrap(model.state_dict()), path)
    return paths


def value_of(model):
    (value,) = torch.cat([p.detach().flatten() for p in model.parameters()]).unique().tolist()
    return round(value, 5)


def batches(count=4, size=32, seed=0):
    """The label is the largest of the first three inputs."""
    inputs = torch.randn(count, size, 4, generator=torch.Generator().manual_seed(seed))
    return [(x, x[:, :3].argmax(1)) for x in inputs]


def trained(snapshots=4):
    """Copies of one model along its training."""
    model, copies = net().train(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for seed in range(snapshots):
        for x, y in batches(8, seed=10 + seed):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        copies.append(net())
        copies[-1].load_state_dict(model.state_dict())
    return copies
