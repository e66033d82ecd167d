"""Signals, and a number to predict for each. Run it with: python -m examples.signals

Video differs only in its shapes: 3-D layers, and an input_size of (channels, frames, height, width).
"""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import branchify
from branchify import metrics

INPUT_SIZE = (1, 64)  # channels, length
EPOCHS = 6
torch.manual_seed(0)


def waves(count: int, noise: float = 0.1) -> tuple[Tensor, Tensor]:
    """Noisy sine waves, (B, 1, 64), and each one's frequency, (B, 1), scaled to lie between -1 and 1."""
    frequency = 2 * torch.rand(count, 1) - 1
    angles = (0.8 + 0.5 * frequency) * torch.arange(INPUT_SIZE[1]) + 2 * torch.pi * torch.rand(count, 1)
    return (angles.sin() + noise * torch.randn_like(angles)).unsqueeze(1), frequency


def stage(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv1d(inputs, outputs, 5, 2, 2, bias=False), nn.BatchNorm1d(outputs), nn.ReLU())


stages = stage(1, 16), stage(16, 32), stage(32, 48), stage(48, 64)
network = nn.Sequential(*stages, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 1))
ensemble = branchify.transform(network, input_size=INPUT_SIZE)

loader = DataLoader(TensorDataset(*waves(256)), batch_size=32, shuffle=True)
criterion = branchify.SelfDistillationLoss(task="regression", criterion=nn.HuberLoss(), alpha=0.1)
optimizer = torch.optim.AdamW(ensemble.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=EPOCHS * len(loader))

for _ in range(EPOCHS):
    for signals, frequencies in loader:
        optimizer.zero_grad()
        criterion(ensemble(signals, members=True), frequencies).backward()
        optimizer.step()
        scheduler.step()

# The branches drift apart on signals unlike those that they learned from.
results = {}
for name, noise in {"clean": 0.1, "noisy": 2.0}.items():
    signals, frequencies = waves(256, noise)
    with torch.no_grad():
        members = ensemble.eval()(signals, members=True)
    error, spread = (members.mean(0) - frequencies).abs().mean(), metrics.spread(members).mean()
    results[name] = error, spread
    print(f"{name}: error {error:.3f}  spread {spread:.3f}")
