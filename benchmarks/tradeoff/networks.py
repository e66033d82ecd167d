"""The contenders. All train as the runs of `benchmarks.scratch cifar` do, and reuse those."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor, nn

import branchify
from benchmarks import scratch
from benchmarks.cifar_subset import CLASSES, small_resnet
from benchmarks.shifts import SHIFTS
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.data.datasets import open_dataset
from branchify.data.images import Images

PROTOCOL = scratch.PROTOCOLS["cifar"]
SIZE = (3, 32, 32)
PACKED_MEMBERS = 4
DEEP_MEMBERS = 3


def trained(
    work: Path, seed: int, arm: str, build: Callable[[], nn.Module] | None = None, **options: object
) -> nn.Module:
    run = scratch.Run("cifar", work, arm, *PROTOCOL.weight_decays, seed)
    return branchify.load(run.trained(build, **options)).eval()


def plain(work: Path, seed: int, width: int = PROTOCOL.width) -> nn.Module:
    """A run saves it as an ensemble of one, whose head would add to its time."""
    arm = "plain" if width == PROTOCOL.width else f"width{width}"
    one = trained(work, seed, arm, partial(small_resnet, width=width), n=1)
    network = small_resnet(width=width)
    network.load_state_dict(one.trunk.state_dict() | one.branches[0].state_dict())
    return network.eval()


def variant(work: Path, seed: int, arm: str, alpha: float = 1, **options: object) -> nn.Module:
    def build() -> nn.Module:
        return branchify.transform(small_resnet(width=PROTOCOL.width), input_size=SIZE, **options)

    return trained(work, seed, arm, build, alpha=alpha)


def packed(work: Path, seed: int) -> nn.Module:
    """Packed-Ensembles (arXiv 2210.09184) at the source's cost: twice its width, in a group for each member.

    The groups share nothing, so each is trained as a network of its own and then put in its place.
    """
    width = 2 * PROTOCOL.width
    seeds = range(seed * PACKED_MEMBERS, (seed + 1) * PACKED_MEMBERS)
    members = [plain(work, each, width // PACKED_MEMBERS).state_dict() for each in seeds]
    network = small_resnet(width=width)
    for path, conv in list(network.named_modules()):
        if isinstance(conv, nn.Conv2d) and conv.in_channels > SIZE[0]:
            shape = conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding
            network.set_submodule(path, nn.Conv2d(*shape, groups=PACKED_MEMBERS, bias=False))

    weights = {}
    for name, first in members[0].items():
        tensors = [member[name] for member in members]
        weights[name] = torch.cat(tensors) if first.ndim else first
    # One classifier over all the groups gives the mean of the members' logits.
    weights["fc.weight"] = torch.cat([member["fc.weight"] for member in members], 1) / PACKED_MEMBERS
    weights["fc.bias"] = weights["fc.bias"].view(PACKED_MEMBERS, CLASSES).mean(0)
    network.load_state_dict(weights)
    return network.eval()


@dataclass(frozen=True)
class Contender:
    network: Callable[[Path, int], nn.Module]  # of a seed; it is trained if the folder lacks it
    seeds: int = 1


CONTENDERS = {
    "source": Contender(plain, PROTOCOL.seeds),
    "branched": Contender(partial(trained, arm="branched"), PROTOCOL.seeds),
    "narrow": Contender(partial(plain, width=24)),
    "half": Contender(partial(plain, width=16), PACKED_MEMBERS),
    "packed": Contender(packed),
    # More distillation brings each branch closer to the whole, so that fewer inputs need them all.
    "distilled": Contender(partial(variant, arm="distilled", alpha=3)),
    "latency": Contender(partial(variant, arm="latency", widths="latency", engine="onnxruntime")),
    # The control for the default plan, whose widths suit the engines.
    "legacy": Contender(partial(variant, arm="legacy", widths="legacy"), PROTOCOL.seeds),
}


@cache
def preprocessing(work: Path) -> Preprocessing:
    """Every run measures the same on the training images."""
    return ModelInfo.of(trained(work, 0, "plain")).preprocessing


@cache
def inputs(work: Path, split: str, shift: str = "clean") -> tuple[Tensor, Tensor]:
    dataset = open_dataset(work / "data-cifar")
    images = Images(dataset.splits[split], dataset.classes, preprocessing(work), reused=False)
    ((pixels, classes),) = images.batches([torch.arange(len(images))])
    shifted = (255 * SHIFTS[shift](pixels / 255)).round().byte()
    return preprocessing(work).normalise(shifted), classes


def main(
    cifar: Path, work: Path, only: Annotated[list[str] | None, typer.Argument()] = None, first_seed: int = 0
) -> None:
    """CIFAR holds train/CLASS/ and test/CLASS/. The runs are kept in WORK, and resume."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    PROTOCOL.make_subset(cifar, work / "data-cifar", PROTOCOL.train_images)
    for name in only or CONTENDERS:
        for seed in range(first_seed, CONTENDERS[name].seeds):
            CONTENDERS[name].network(work, seed)


if __name__ == "__main__":
    typer.run(main)
