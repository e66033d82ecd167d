"""The time and memory of `init="fit"`, as the images grow in number. Each count has a process of its own."""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import timm
import torch
import typer

import branchify
from benchmarks import record

RESULTS = record.RESULTS / "fit-cost.json"
MODEL, SIZE, BATCH = "resnet18.a1_in1k", (3, 96, 96), 50
COUNTS = (250, 1000, 3000, 9000)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(images: int) -> record.Row:
    """The work does not depend on what the images show, so they are noise, made as it is read."""
    model = timm.create_model(MODEL, pretrained=True).eval()
    batches = (torch.randn(BATCH, *SIZE) for _ in range(images // BATCH))
    before, start = peak_bytes(), time.perf_counter()
    branchify.transform(model, init="fit", data=batches, seed=0)
    return {
        "images": images,
        "threads": torch.get_num_threads(),
        "seconds": round(time.perf_counter() - start, 1),
        "added_bytes": peak_bytes() - before,
    }


def main(file: Path = RESULTS) -> None:
    rows = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for row in pool.map(measure, COUNTS):
            rows.append(row)
            record.write(file, record.environment(), rows)


if __name__ == "__main__":
    typer.run(main)
