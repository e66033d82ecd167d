"""Your own loop. Run it with: python -m examples.plain_loop"""

import torch
from torch.utils.data import DataLoader

import branchify
from branchify import metrics, schedules
from examples import toy

EPOCHS = 4
torch.manual_seed(0)

ensemble = branchify.transform(toy.backbone(), input_size=toy.INPUT_SIZE)
loader = DataLoader(toy.dataset(256, seed=0), batch_size=32, shuffle=True)
criterion = branchify.SelfDistillationLoss(temperature=3, alpha=1)
optimizer = torch.optim.SGD(ensemble.parameters(), lr=0.02, momentum=0.9, nesterov=True, weight_decay=5e-4)
scheduler = schedules.cifar(optimizer, total_steps=EPOCHS * len(loader))

for _ in range(EPOCHS):
    for images, labels in loader:
        optimizer.zero_grad()
        criterion(ensemble(images, members=True), labels).backward()
        optimizer.step()
        scheduler.step()

images, labels = toy.dataset(128, seed=1).tensors
with torch.no_grad():
    members = ensemble.eval()(images, members=True)
probs = members.mean(0).softmax(-1)
print(f"accuracy {metrics.accuracy(probs, labels):.3f}  ECE {metrics.ece(probs, labels):.3f}")
print(f"disagreement {metrics.disagreement(members.softmax(-1)):.3f}")
