"""`branchify bench`: the models that a name or a path stands for, measured."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from branchify._utils.checks import MAX_BATCH, check_choice, check_count, check_number
from branchify._utils.introspect import format_size
from branchify.core.answer import Answering, without_thresholds
from branchify.core.info import input_size_of
from branchify.engines.accelerate import ENGINES, Engine
from branchify.engines.workloads import throughput_batch
from branchify.errors import BranchifyError, summarise
from branchify.nn.stack import Stack
from branchify.workflows.audit import refuse_for_an_ensemble
from branchify.workflows.bench.side_by_side import describe_device, measure
from branchify.workflows.transform import transform
from branchify.zoo.by_name import build_for_timing

_DTYPES = ("float32", "float16", "bfloat16")
_MAX_THREADS = 1024


@dataclass(frozen=True)
class Conditions:
    device: str | None
    engine: str
    dtype: str
    threads: int | None
    batch_size: int | None
    seconds: float
    train: bool


def bench_by_name(
    spec: str, source: str | None, num_classes: int | None, options: dict[str, Any], conditions: Conditions
) -> dict[str, Any]:
    """`options` are those of `transform`. Gives what `--json` prints."""
    engine = cast(Engine, check_choice("engine", conditions.engine, ENGINES))
    device, dtype = _device(conditions.device, engine), check_choice("dtype", conditions.dtype, _DTYPES)
    batch = throughput_batch(device) if conditions.batch_size is None else conditions.batch_size
    check_count("batch_size", batch, MAX_BATCH)
    check_number("seconds", conditions.seconds, most=3600)
    if conditions.threads is not None:
        torch.set_num_threads(check_count("threads", conditions.threads, _MAX_THREADS))
    if options.get("widths") == "latency":
        options = options | {"engine": engine}
    models = _models(spec, source, num_classes, options, device, getattr(torch, dtype))
    size = options.get("input_size") or input_size_of(models["ensemble"])
    trains = conditions.train and not isinstance(models["ensemble"], Stack)
    try:
        results = [
            result.to_dict() for result in measure(models, size, batch, conditions.seconds, trains, engine)
        ]
    except (RuntimeError, ValueError) as error:
        raise BranchifyError(
            f"A batch of {batch} at {format_size(size)} in {dtype} does not run ({summarise(error)}). "
            "Try another batch_size, input_size or dtype=, or train=False."
        ) from error
    about = {"model": spec, "input_size": size, "device": str(device), "hardware": describe_device(device)}
    return about | {"dtype": dtype, "results": results}


def _device(name: str | None, engine: str) -> torch.device:
    known = ["cpu", *["cuda"] * torch.cuda.is_available()]
    indexed = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    default = known[-1] if engine in ("auto", "torch") else "cpu"
    return torch.device(check_choice("On this machine, device", name or default, known + indexed))


def _models(
    spec: str, source: str | None, classes: int | None, options: dict[str, Any], *place: Any
) -> dict[str, nn.Module]:
    """Thresholds are left off: they cost next to nothing, and early exit's time depends on real images."""
    model = without_thresholds(build_for_timing(spec, classes, options.get("input_size", [None])[0])).to(
        *place
    )
    if not isinstance(model, Answering):
        if source:
            raise BranchifyError(f"{spec} is itself the source, and no saved ensemble. Leave out source.")
        sized: dict[str, Any] = {"input_size": input_size_of(model)} | options
        return {"source": model, "ensemble": transform(model, **sized, init="fresh")}
    refuse_for_an_ensemble({name: value for name, value in options.items() if name != "input_size"}, "timed")
    if not source:
        return {"ensemble": model}
    beside = build_for_timing(source, getattr(model, "num_classes", None), input_size_of(model)[0])
    return {"source": beside.to(*place), "ensemble": model}
