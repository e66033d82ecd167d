"""Train the contenders, all with one loop and one recipe. It resumes after the last finished network."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import torch
import typer
from torch import nn

import branchify
from benchmarks.cifar_subset import CLASSES, make_subset, small_resnet
from branchify.data.augment import Augment
from branchify.data.datasets import open_dataset
from branchify.data.images import Images
from branchify.nn.preprocessing import Preprocessing

WIDTH, TRAIN_IMAGES, EPOCHS, BATCH = 32, 100, 25, 50
PREPROCESSING = Preprocessing((3, 32, 32), (0.5, 0.49, 0.44), (0.27, 0.26, 0.28))


def packed(members: int = 4) -> nn.Module:
    """Packed-Ensembles (arXiv 2210.09184) at the same cost: twice the width, a group for each member."""
    network = small_resnet(width=2 * WIDTH)
    for path, conv in list(network.named_modules()):
        if isinstance(conv, nn.Conv2d) and conv.in_channels > 3:
            shape = conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding
            network.set_submodule(path, nn.Conv2d(*shape, groups=members, bias=False))
    network.flatten = nn.Conv2d(network.fc.in_features, members * CLASSES, 1, groups=members)
    network.fc = nn.Sequential(nn.Flatten(), nn.Unflatten(1, (members, CLASSES)))
    return network


def branched(**options: object) -> nn.Module:
    return branchify.transform(small_resnet(width=WIDTH), input_size=PREPROCESSING.input_size, **options)


@dataclass(frozen=True)
class Contender:
    build: Callable[[], nn.Module]
    seed: int = 0
    alpha: float = 1.0


CONTENDERS = {
    **{f"source-{seed}": Contender(partial(small_resnet, width=WIDTH), seed) for seed in range(3)},
    "narrow": Contender(partial(small_resnet, width=24)),
    "half": Contender(partial(small_resnet, width=16)),
    "packed": Contender(packed, alpha=0),
    "branched": Contender(branched),
    # More distillation brings each branch closer to the whole, so that fewer inputs need them all.
    "distilled": Contender(branched, alpha=3),
    "latency": Contender(partial(branched, widths="latency", engine="onnxruntime")),
}


def images_of(work: Path, split: str) -> Images:
    dataset = open_dataset(work / "data")
    return Images(dataset.splits[split], dataset.classes, PREPROCESSING, reused=True)


def member_logits(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    if isinstance(model, branchify.Ensemble):
        return model(inputs, members=True)
    logits = model(inputs)
    return logits.transpose(0, 1) if logits.ndim == 3 else logits[None]


def train(contender: Contender, images: Images) -> nn.Module:
    torch.manual_seed(contender.seed)
    model = contender.build().to(memory_format=torch.channels_last).train()
    augment = Augment(SimpleNamespace(crop="padded", flip=True, mix="none"), PREPROCESSING, CLASSES)
    criterion = branchify.SelfDistillationLoss(alpha=contender.alpha)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-3, nesterov=True)
    steps = EPOCHS * len(images) // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.05, steps, pct_start=0.15, cycle_momentum=False
    )
    for _ in range(EPOCHS):
        for pixels, labels in images.batches(torch.randperm(len(images)).split(BATCH)):
            inputs, target = augment(pixels, labels)
            members = member_logits(model, inputs.contiguous(memory_format=torch.channels_last))
            optimizer.zero_grad()
            criterion(members, target).backward()
            optimizer.step()
            schedule.step()
    return model.to(memory_format=torch.contiguous_format).eval()


def main(cifar: Path, work: Path, only: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """CIFAR holds train/CLASS/ and test/CLASS/. The networks are kept in WORK."""
    make_subset(cifar, work / "data", TRAIN_IMAGES)
    images = images_of(work, "train")
    for name in only or CONTENDERS:
        if not (file := work / f"{name}.safetensors").exists():
            branchify.save(train(CONTENDERS[name], images), file)
            print("trained", name, flush=True)


if __name__ == "__main__":
    typer.run(main)
