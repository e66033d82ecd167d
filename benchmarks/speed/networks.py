"""The networks whose speed is measured, and their ONNX files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

import branchify
from branchify.engines.workloads import settled
from branchify.zoo.by_name import build_for_timing

ARMS = ("source", "ensemble")


@dataclass(frozen=True)
class Case:
    spec: str
    size: tuple[int, int, int] = (3, 224, 224)


CASES = {
    "ResNet-18": Case("timm:resnet18"),
    "ResNet-50": Case("timm:resnet50"),
    "WRN-28-10": Case("paper:wrn28_10", (3, 32, 32)),
    "DenseNet-121": Case("timm:densenet121"),
    "RegNetY-8GF": Case("timm:regnety_080"),
    "EfficientNet-B0": Case("timm:efficientnet_b0"),
    "MobileNetV3": Case("timm:mobilenetv3_large_100"),
    "ConvNeXt-T": Case("timm:convnext_tiny"),
}


def source_of(name: str) -> nn.Module:
    torch.manual_seed(0)
    return like_trained(build_for_timing(CASES[name].spec, None, None), CASES[name].size)


def ensemble_of(name: str, source: nn.Module, **options: Any) -> branchify.Ensemble:
    return like_trained(
        branchify.transform(source, input_size=CASES[name].size, init="fresh", **options), CASES[name].size
    )


@torch.no_grad()
def like_trained(model: nn.Module, size: tuple[int, ...]) -> Any:
    """A fresh block's last norm is zero, and an engine may then share or skip that block's weights."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d) and not norm.weight.any():
            norm.weight.fill_(0.2)
    return settled(model, size)


def file_of(work: Path, name: str, arm: str) -> Path:
    return work / f"{name}-{arm}.onnx"


def plan_file_of(work: Path, name: str) -> Path:
    return work / f"{name}-plan.json"


def costs(plan: branchify.Plan) -> dict[str, Any]:
    return {
        "split": plan.split,
        "params_ratio": plan.ensemble.params / plan.source.params,
        "macs_ratio": plan.ensemble.macs / plan.source.macs,
    }


def export(work: Path, name: str) -> None:
    """Files that exist are kept."""
    if not (missing := [arm for arm in ARMS if not file_of(work, name, arm).exists()]):
        return
    work.mkdir(parents=True, exist_ok=True)
    source = source_of(name)
    ensemble = ensemble_of(name, source)
    plan_file_of(work, name).write_text(json.dumps(costs(ensemble.plan)))
    for arm in missing:
        model = source if arm == "source" else ensemble
        branchify.export(model, file_of(work, name, arm), input_size=CASES[name].size)
