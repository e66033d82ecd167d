"""The peak tensor memory of a training step, for networks that are not image classifiers.

The step runs on the meta device, with shapes and no values, so that full sizes need no large machine.
"""

import weakref
from pathlib import Path

import torch
import typer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import branchify
from benchmarks import record
from benchmarks.accuracy.networks import UNet
from benchmarks.accuracy.studies import CAMVID
from benchmarks.targets import Target, list_targets

RESULTS = record.RESULTS / "training-memory.json"
BATCH = 8
OWN_UNET = Target("own", lambda: UNet(num_classes=11), CAMVID.keywords["input_size"], (3, 32, 32))
NETWORKS = (
    "own:UNet",
    "torchvision:deeplabv3_resnet50",
    "torchvision:lraspp_mobilenet_v3_large",
    "torchvision:r3d_18",
    "smp:Unet-resnet34",
    "smp:FPN-resnet34",
    "monai:UNet-3d",
    "monai:DynUNet-2d",
    "monai:SegResNet-3d",
    "own:resnet18-1d",
)


class LiveTensors(TorchDispatchMode):
    """Counts the bytes of each storage that an operation makes, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = _storages((args, kwargs))
        self.sizes.update({one: one.nbytes() for one in _storages(result) if one not in given})
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def _storages(values: object) -> list[torch.UntypedStorage]:
    return [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def loss_of(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """On every output, with class 0 as each label."""
    is_branched = isinstance(model, branchify.Ensemble)
    criterion = branchify.SelfDistillationLoss() if is_branched else cross_entropy
    losses = []
    for output in tree_leaves(model(inputs, members=True) if is_branched else model(inputs)):
        logits = output[0] if is_branched else output
        losses.append(criterion(output, torch.zeros_like(logits[:, 0], dtype=torch.long)))
    return sum(losses)


def peak_bytes(model: nn.Module, size: tuple[int, ...]) -> int:
    """Of the forward and backward pass, with the weights and the momentum of SGD."""
    model.train().zero_grad()
    with LiveTensors() as live:
        loss_of(model, torch.zeros(BATCH, *size, device="meta")).backward()
    return live.peak + 2 * sum(parameter.nbytes for parameter in model.parameters())


def measure(name: str) -> record.Row:
    target = (list_targets() | {"own:UNet": OWN_UNET})[name]
    source, size = target.build_weightless(), target.input_size
    ensemble = branchify.transform(source, input_size=size)
    peaks = {"source_bytes": peak_bytes(source, size), "bytes": peak_bytes(ensemble, size)}
    ensemble.set_grad_checkpointing()
    return {"model": name, "input_size": size, **peaks, "checkpointed_bytes": peak_bytes(ensemble, size)}


def main(file: Path = RESULTS) -> None:
    rows = []
    for name in NETWORKS:
        rows.append(measure(name))
        record.write(file, record.environment("monai", "segmentation-models-pytorch"), rows)


if __name__ == "__main__":
    typer.run(main)
