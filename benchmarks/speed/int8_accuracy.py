"""What INT8 costs in accuracy, on trained networks."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

import branchify
from benchmarks.record import Row
from benchmarks.tradeoff.exporting import inputs
from branchify.inference.int8 import RANGE_INPUTS


def measure(trained: Path) -> Iterator[Row]:
    """The first batch sets the ranges, so only test images are scored."""
    validation, _ = inputs(trained, "val")
    chosen = torch.randperm(len(validation), generator=torch.Generator().manual_seed(0))[:RANGE_INPUTS]
    test = zip(*(tensor.split(100) for tensor in inputs(trained, "test")), strict=True)
    data = [validation[chosen], *test]
    source = branchify.load(trained / "source-0.safetensors")
    ensemble = branchify.transform(source, init="fit", data=inputs(trained, "train")[0].split(100), seed=0)
    for name, model in {"Source": source, "Ensemble": ensemble}.items():
        fast = branchify.optimize(model, validation[:2], engine="onnxruntime", int8=data)
        yield {"model": name} | asdict(fast.int8)
