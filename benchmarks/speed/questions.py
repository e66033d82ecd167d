"""The comparisons. Each gives a row for each batch size, with a ratio of times and its interval."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch
from scipy import stats
from torch import Tensor

import branchify
from benchmarks.record import Row
from benchmarks.speed import networks
from benchmarks.speed.networks import ARMS, CASES, file_of
from branchify._utils.engine_imports import import_onnxruntime, import_openvino
from branchify._utils.timing import take_turns
from branchify.engines.int8 import Quantizer
from branchify.engines.onnx_engines import openvino_settings, session_options

ENGINES = ("onnxruntime", "openvino")
BATCHES = (1, 16)
SECONDS = 2.5
LEAST_TURNS = 9  # the fewest at which a 95% interval leaves out the fastest and the slowest turn

Call = Callable[[], object]


def directly(engine: str, file: Path, images: Tensor) -> Call:
    """A call of the engine as its own manual has it, with nothing of ours in between."""
    threads, array = torch.get_num_threads(), images.numpy()
    if engine == "onnxruntime":
        session = import_onnxruntime().InferenceSession(file, session_options(threads))
        return partial(session.run, None, {"images": array})
    core = import_openvino().Core()
    model = core.read_model(file)
    model.reshape(list(array.shape))
    request = core.compile_model(model, "CPU", openvino_settings(threads)).create_infer_request()
    return partial(request.infer, [array], share_inputs=True)


def compared(own: list[float], reference: list[float]) -> Row:
    """The median of the turns' ratios, with a 95% interval that assumes no distribution."""
    ratios = [a / b for a, b in zip(own, reference, strict=True)]
    low, high = stats.quantile_test(ratios).confidence_interval(0.95)
    return {
        "ratio": median(ratios),
        "low": float(low),
        "high": float(high),
        "turns": len(ratios),
        "reference_milliseconds": 1000 * median(reference),
    }


def _times(calls: dict[str, Call]) -> dict[str, list[float]]:
    return take_turns(calls, torch.device("cpu"), SECONDS, LEAST_TURNS)


def _batches(name: str) -> list[Tensor]:
    return [torch.randn(batch, *CASES[name].size) for batch in BATCHES]


def exported(engine: str, work: Path, name: str) -> Iterator[Row]:
    """The exported ensemble, with the default plan, over its exported source."""
    costs = json.loads(networks.plan_file_of(work, name).read_text())
    for images in _batches(name):
        times = _times({arm: directly(engine, file_of(work, name, arm), images) for arm in ARMS})
        yield {"batch": len(images)} | compared(times["ensemble"], times["source"]) | costs


def optimized(work: Path, name: str) -> Iterator[Row]:
    """`optimize` over the faster engine used directly, both on the ensemble."""
    ensemble, file = networks.ensemble_of(name, networks.source_of(name)), file_of(work, name, "ensemble")
    batches = _batches(name)
    fast = branchify.optimize(ensemble, batches[0])
    for images in batches:
        direct = {engine: directly(engine, file, images) for engine in ENGINES}
        times = _times(direct | {"optimize": partial(fast, images)})
        best = min(ENGINES, key=lambda engine: median(times[engine]))
        engines = {"engine": fast.engine, "best": best}
        yield {"batch": len(images)} | engines | compared(times["optimize"], times[best])


def latency(work: Path, name: str) -> Iterator[Row]:
    """The plan that `widths="latency"` finds, exported and timed anew, over the exported source."""
    engine = ENGINES[0]
    ensemble = networks.ensemble_of(name, networks.source_of(name), widths="latency", engine=engine)
    branchify.export(ensemble, file_of(work, name, "latency"))
    for images in _batches(name):
        times = _times(
            {arm: directly(engine, file_of(work, name, arm), images) for arm in ("source", "latency")}
        )
        yield (
            {"batch": len(images)}
            | compared(times["latency"], times["source"])
            | networks.costs(ensemble.plan)
        )


def in_int8(work: Path, name: str) -> Iterator[Row]:
    """The quantized ensemble over the ensemble. Ranges from noise serve for timing."""
    ensemble, batches = networks.ensemble_of(name, networks.source_of(name)), _batches(name)
    quantizer = Quantizer(ensemble, batches, CASES[name].size)
    file_of(work, name, "int8").write_bytes(quantizer.quantized(file_of(work, name, "ensemble").read_bytes()))
    for images in batches:
        calls = {arm: directly(ENGINES[0], file_of(work, name, arm), images) for arm in ("ensemble", "int8")}
        times = _times(calls)
        yield {"batch": len(images)} | compared(times["int8"], times["ensemble"])


QUESTIONS = {
    **{engine: partial(exported, engine) for engine in ENGINES},
    "optimize": optimized,
    "latency": latency,
    "int8": in_int8,
}
