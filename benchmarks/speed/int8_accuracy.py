"""What INT8 costs in accuracy, on trained networks."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

import branchify
from benchmarks.record import Row
from benchmarks.tradeoff.networks import CONTENDERS, inputs
from branchify.engines.int8 import RANGE_INPUTS


def measure(trained: Path) -> Iterator[Row]:
    """The first batch sets the ranges, so only test images are scored."""
    validation, _ = inputs(trained, "val")
    chosen = torch.randperm(len(validation), generator=torch.Generator().manual_seed(0))[:RANGE_INPUTS]
    test = zip(*(tensor.split(100) for tensor in inputs(trained, "test")), strict=True)
    data = [validation[chosen], *test]
    models = {name: CONTENDERS[name].network(trained, 0) for name in ("source", "branched")}
    for name, model in zip(("Source", "Ensemble"), models.values(), strict=True):
        fast = branchify.optimize(model, validation[:2], engine="onnxruntime", int8=data)
        yield {"model": name} | asdict(fast.int8)
