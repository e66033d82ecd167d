"""Each contender as a function of a batch, made of ONNX Runtime sessions alone."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.record import Row
from benchmarks.tradeoff.networks import DEEP_MEMBERS
from branchify._utils.engine_imports import import_onnxruntime
from branchify.engines.onnx_engines import session_options

Runner = Callable[[np.ndarray], np.ndarray]
CASCADE = ("half", "source")


def onnx_file(work: Path, name: str, seed: int, max_drop: float | None = None) -> Path:
    exits = "" if max_drop is None else f"-exit{max_drop}"
    return work / f"{name}-{seed}{exits}.onnx"


@cache
def session(file: Path) -> Runner:
    opened = import_onnxruntime().InferenceSession(file, session_options(threads=1))
    return lambda images: opened.run(None, {"images": images})[0]


def margins(logits: np.ndarray) -> np.ndarray:
    ordered = np.sort(logits, 1)
    return ordered[:, -1] - ordered[:, -2]


def cascade(first: Runner, second: Runner, threshold: float) -> Runner:
    """As in Wisdom of Committees (arXiv 2012.01988): inputs in doubt get the mean of both networks."""

    def run(images: np.ndarray) -> np.ndarray:
        logits = first(images)
        in_doubt = margins(logits) < threshold
        if in_doubt.any():
            logits[in_doubt] = (logits[in_doubt] + second(images[in_doubt])) / 2
        return logits

    return run


def runner(work: Path, row: Row) -> Runner:
    seed = row["seed"]
    if row["name"] == "deep ensemble":
        members = [session(onnx_file(work, "source", each)) for each in range(DEEP_MEMBERS)]
        return lambda images: sum(member(images) for member in members) / len(members)
    if row["name"] == "cascade":
        return cascade(*(session(onnx_file(work, name, seed)) for name in CASCADE), row["threshold"])
    return session(onnx_file(work, row["name"], seed, row["max_drop"]))
