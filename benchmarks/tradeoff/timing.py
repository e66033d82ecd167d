"""Time every contender on the test images, taking turns with the source."""

from collections import defaultdict
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

from benchmarks.record import Row
from benchmarks.tradeoff import deployed
from benchmarks.tradeoff.networks import inputs

BATCHES = (1, 16)
TURN = 80  # images that one contender runs before the next takes over
SOURCE = ("source", None)


def measure(work: Path, contenders: list[Row], seconds: float) -> list[Row]:
    images, _ = inputs(work, "test")
    shuffled = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]
    runners = defaultdict(list)
    for row in contenders:
        runners[row["name"], row["max_drop"]].append(deployed.runner(work, row))
    rows = []
    for batch in BATCHES:
        times = _take_turns(runners, shuffled, batch, seconds)
        for (name, max_drop), own in times.items():
            rows.append({"name": name, "max_drop": max_drop, "batch": batch} | _summary(own, times[SOURCE]))
    return rows


def _take_turns(runners: dict, images: torch.Tensor, batch: int, seconds: float) -> dict:
    """For each contender, the seconds of every call as (turns, calls). Its seeds share the turns."""
    times = {key: [] for key in runners}
    deadline = perf_counter() + seconds
    while perf_counter() < deadline:
        for part in images.split(TURN):
            batches = [chunk.numpy() for chunk in part.split(batch)]
            for key, seeds in runners.items():
                run = seeds[len(times[key]) % len(seeds)]
                run(batches[0])  # brings its weights back into the cache
                times[key].append([_timed(run, chunk) for chunk in batches])
    return {key: np.array(calls) for key, calls in times.items()}


def _timed(run: deployed.Runner, images: np.ndarray) -> float:
    start = perf_counter()
    run(images)
    return perf_counter() - start


def _summary(own: np.ndarray, source: np.ndarray) -> Row:
    """The ratio of mean times with its 95% interval over turns, and that of the 95th percentiles."""
    resampled = np.random.default_rng(0).integers(len(own), size=(2000, len(own)))
    ratios = own.sum(1)[resampled].sum(1) / source.sum(1)[resampled].sum(1)
    low, high = np.quantile(ratios, [0.025, 0.975]).tolist()
    return {
        "milliseconds": 1000 * float(own.mean()),
        "ratio": float(own.sum() / source.sum()),
        "low": low,
        "high": high,
        "slowest_ratio": float(np.quantile(own, 0.95) / np.quantile(source, 0.95)),
    }
