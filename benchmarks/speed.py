"""Parity and time of the ensemble beside its source and the alternatives. It resumes.

Every ratio is taken within turns in which each contender runs once. Run it on a quiet machine.
"""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import median

import torch
import typer
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import branchify
from benchmarks import record
from benchmarks.contenders import CASES, Case, contenders
from branchify._utils.timing import ratio, take_turns
from branchify.bench.side_by_side import describe_device
from branchify.bench.workloads import Task, inference, random_images, throughput_batch, training_step

SECONDS = 6
ALTERNATIVES = ["source", "ensemble", "paper", "looped", "vmap", "packed"]
RUNTIMES = ("optimized", "eager", "training", "onnx", "compile")
CONDITIONS = ("hardware", "device", "dtype", "torch")  # one file never mixes these
Prepare = Callable[[nn.Module], Callable[[Tensor], Task]]


def arms_for(runtime: str, case: Case) -> list[str]:
    if runtime == "optimized":
        return ["source", "ensemble", *{"depthwise": ["latency"], "accuracy": ["looped"]}.get(case.kind, [])]
    if runtime == "training":
        return ["source", "ensemble"]
    return [arm for arm in ALTERNATIVES if (arm, runtime) != ("vmap", "onnx")]  # ONNX has no vmap


def in_onnx_runtime(size: tuple[int, int, int], model: nn.Module) -> Callable[[Tensor], Task]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # A session's idle threads would spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        branchify.export(model, file := Path(folder, "model.onnx"), input_size=size)
        session = onnxruntime.InferenceSession(file, options)
    return lambda images: partial(session.run, None, {"images": images.numpy()})


def preparer(runtime: str, case: Case) -> Prepare:
    """What is done once for a model, and gives what is done once for each batch size."""
    return {
        "eager": lambda model: partial(inference, model),
        "optimized": lambda model: lambda images: partial(branchify.optimize(model, images), images),
        "training": lambda model: partial(training_step, model),
        "onnx": partial(in_onnx_runtime, case.size),
        "compile": lambda model: partial(inference, torch.compile(model, dynamic=False)),
    }[runtime]


def cost(model: nn.Module, image: Tensor) -> tuple[int, int]:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(image)
    return sum(parameter.numel() for parameter in model.parameters()), counter.get_total_flops()


def parity(models: dict[str, nn.Module], image: Tensor) -> dict[str, record.Row]:
    costs = {arm: cost(model, image) for arm, model in models.items() if arm != "vmap"}
    params, flops = costs["source"]
    return {arm: {"params_ratio": p / params, "macs_ratio": f / flops} for arm, (p, f) in costs.items()}


def measure(case: Case, runtime: str, device: torch.device, dtype: torch.dtype) -> Iterator[record.Row]:
    torch.compiler.reset()
    models = contenders(case, arms_for(runtime, case), device, dtype)
    costs = parity(models, random_images(models["source"], 1, case.size))
    prepared = {arm: preparer(runtime, case)(model) for arm, model in models.items()}
    for batch in (1, throughput_batch(device))[runtime in ("training", "compile") :]:
        images = random_images(models["source"], batch, case.size)
        tasks = {arm: make(images) for arm, make in prepared.items()}
        eager = {} if runtime in ("eager", "training") else {"eager": inference(models["source"], images)}
        times = take_turns(tasks | eager, device, SECONDS)
        for arm in tasks:
            row = {"arm": arm, "batch": batch, "milliseconds": 1000 * median(times[arm])}
            row |= {"ratio": asdict(ratio(times[arm], times["source"]))} | costs.get(arm, {})
            if eager:
                row["to_eager"] = asdict(ratio(times[arm], times["eager"]))
            yield row


def results_file(device: str, runtime: str, folder: Path = record.RESULTS) -> Path:
    return folder / f"speed-{device}-{runtime}.json"


def earlier_rows(file: Path, about: record.Row) -> list[record.Row]:
    if not file.exists():
        return []
    earlier = record.environment_of(file)
    if changed := [f"{key} {earlier[key]}" for key in CONDITIONS if earlier[key] != about[key]]:
        raise typer.BadParameter(f"{file} was measured with {', '.join(changed)}. Delete it, or give --out.")
    return record.read(file)


def main(
    device: str = "cpu",
    dtype: str = "float32",
    runtimes: str = ",".join(RUNTIMES),
    models: str = ",".join(CASES),
    minutes: float = float("inf"),
    out: Path = record.RESULTS,
) -> None:
    """Writes a file for each runtime in the folder --out. After --minutes, nothing more is started."""
    warnings.simplefilter("ignore")
    place, deadline = torch.device(device), time.monotonic() + 60 * minutes
    out.mkdir(parents=True, exist_ok=True)
    compared = (name for name in ("onnxruntime", "torch_uncertainty") if find_spec(name))
    about = record.environment(*compared) | {"device": describe_device(place), "dtype": dtype}
    for runtime, name in product(runtimes.split(","), models.split(",")):
        file = results_file(place.type, runtime, out)
        label, rows = {"model": name, "runtime": runtime}, earlier_rows(file, about)
        is_wanted = CASES[name].kind != "accuracy" or runtime == "optimized"
        if is_wanted and not record.find(rows, label) and time.monotonic() < deadline:
            print(time.strftime("%X"), name, runtime, flush=True)
            measured = measure(CASES[name], runtime, place, getattr(torch, dtype))
            rows += [record.rounded(label | row) for row in measured]
            record.write(file, about, rows)


if __name__ == "__main__":
    typer.run(main)
