"""The networks whose speed is measured, and the ways to make an ensemble of each."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import branchify
from branchify.bench.workloads import settled
from branchify.models.spec import build_for_timing


@dataclass(frozen=True)
class Case:
    spec: str
    kind: str  # "dense" and "depthwise" have targets; "accuracy" is a network of that benchmark
    size: tuple[int, int, int] = (3, 224, 224)
    classes: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    resnet_depth: int | None = None  # where Packed-Ensembles has the same network


CASES = {
    "ResNet-18": Case("timm:resnet18", "dense", resnet_depth=18),
    "ResNet-50": Case("timm:resnet50", "dense", resnet_depth=50),
    "WRN-28-10": Case("paper:wrn28_10", "dense", (3, 32, 32)),
    "DenseNet-121": Case("timm:densenet121", "dense"),
    "RegNetY-8GF": Case("timm:regnety_080", "dense"),
    "EfficientNet-B0": Case("timm:efficientnet_b0", "depthwise"),
    "MobileNetV3": Case("timm:mobilenetv3_large_100", "depthwise"),
    "ConvNeXt-T": Case("timm:convnext_tiny", "depthwise"),
    "scratch": Case("benchmarks.cifar_subset:small_resnet", "accuracy", (3, 32, 32)),
    "finetune": Case("timm:resnet18", "accuracy", (3, 64, 64), 20, {"split": "layer4"}),
}


class Looped(nn.Module):
    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.members = nn.ModuleList(perturbed(source) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self.members]).mean(0)


class Vmapped(nn.Module):
    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.network = source
        parameters, buffers = torch.func.stack_module_state([perturbed(source) for _ in range(3)])
        self.state = {name: tensor.detach() for name, tensor in (parameters | buffers).items()}

    def forward(self, x: Tensor) -> Tensor:
        members = torch.vmap(lambda state: torch.func.functional_call(self.network, state, x))
        return members(self.state).mean(0)


@torch.no_grad()
def perturbed(source: nn.Module) -> nn.Module:
    """A compiler would compute equal members once."""
    member = copy.deepcopy(source)
    for parameter in member.parameters():
        parameter.mul_(1 + torch.rand_like(parameter) / 100)
    return member


def packed(case: Case, source: nn.Module) -> nn.Module | None:
    """The setting that its authors give for CIFAR: four members, width factor 2, two groups in each."""
    if case.resnet_depth is None or not find_spec("torch_uncertainty"):
        return None
    from torch_uncertainty.models.classification.resnet.packed import packed_resnet

    network = packed_resnet(3, 1000, case.resnet_depth, num_estimators=4, alpha=2, gamma=2)
    return settled(network.to(next(source.parameters())), case.size)


def branched(widths: str) -> Callable[[Case, nn.Module], nn.Module]:
    def build(case: Case, source: nn.Module) -> nn.Module:
        ensemble = branchify.transform(source, widths=widths, input_size=case.size, seed=0, **case.options)
        return settled(ensemble, case.size)

    return build


ARMS: dict[str, Callable[[Case, nn.Module], nn.Module | None]] = {
    "source": lambda _, source: source,
    "ensemble": branched("parity"),
    "latency": branched("latency"),
    "paper": branched("paper"),
    "looped": lambda _, source: Looped(source).eval(),
    "vmap": lambda _, source: Vmapped(source).eval(),
    "packed": packed,
}


def contenders(case: Case, arms: list[str], device: torch.device, dtype: torch.dtype) -> dict[str, nn.Module]:
    torch.manual_seed(0)
    source = settled(build_for_timing(case.spec, case.classes, None).to(device, dtype), case.size)
    return {arm: model for arm in arms if (model := ARMS[arm](case, source)) is not None}
