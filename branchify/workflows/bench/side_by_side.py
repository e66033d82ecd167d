"""The source beside the ensemble on the present hardware: what `branchify bench` measures and shows."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from branchify._utils.checks import InputSize
from branchify._utils.timing import Spread, ratio, take_turns
from branchify.engines.accelerate import Engine
from branchify.engines.optimize import optimize
from branchify.engines.workloads import (
    Workload,
    inference,
    peak_bytes,
    random_images,
    settled,
    training_step,
)


@dataclass(frozen=True)
class Measurement:
    """One task for each of the models, which are called "source" and "ensemble". The source may be absent."""

    task: str
    batch: int
    seconds: Mapping[str, list[float]]
    peak_bytes: Mapping[str, int]  # empty for optimized modules, whose engines hide their memory
    engine: str = "torch"

    @property
    def ratio(self) -> Spread | None:
        return ratio(self.seconds["ensemble"], self.seconds["source"]) if "source" in self.seconds else None

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = {"task": self.task, "batch": self.batch, "engine": self.engine}
        for name, seconds in self.seconds.items():
            spread = Spread.of([1000 * value for value in seconds])
            document[name] = {
                "milliseconds": asdict(spread),
                "images_per_second": 1000 * self.batch / spread.median,
                "peak_bytes": self.peak_bytes.get(name),
            }
        return document | {"ratio": self.ratio and asdict(self.ratio)}


def measure(
    models: Mapping[str, nn.Module],
    size: InputSize,
    batch: int,
    seconds: float,
    train: bool,
    engine: Engine = "auto",
    compile: bool = False,
) -> Iterator[Measurement]:
    """The models are optimized at once, and timed as the result is read.

    They are on the device, and in the dtype, to be measured.
    """
    models = {name: settled(model, size) for name, model in models.items()}
    example = random_images(models["ensemble"], batch, size)
    optimized: dict[str, nn.Module] = {}
    for name, model in models.items():
        optimized[name] = fast = optimize(model, example, engine=engine, compile=compile)
        engine = cast(Engine, fast.engine)  # the first chooses, so the source runs where it is deployed
    return _timed(models, optimized, engine, example, seconds, train)


def _timed(
    models: Mapping[str, nn.Module],
    optimized: Mapping[str, nn.Module],
    engine: str,
    example: Tensor,
    seconds: float,
    train: bool,
) -> Iterator[Measurement]:
    device, batch = example.device, len(example)

    def peaks(tasks: Mapping[str, Workload]) -> dict[str, int]:
        return {name: peak_bytes(task, device) for name, task in tasks.items()}

    for count in dict.fromkeys((1, batch)):
        images = example[:count]
        ways = {
            "eager": {name: inference(model, images) for name, model in models.items()},
            "optimized": {name: inference(model, images) for name, model in optimized.items()},
        }
        together = {(way, name): task for way, tasks in ways.items() for name, task in tasks.items()}
        times = take_turns(together, device, seconds)
        for way, tasks in ways.items():
            memory, ran_in = (peaks(tasks), "torch") if way == "eager" else ({}, engine)
            yield Measurement(way, count, {name: times[way, name] for name in models}, memory, ran_in)
    if train:
        steps = {name: training_step(model, example) for name, model in models.items()}
        yield Measurement("training step", batch, take_turns(steps, device, seconds), peaks(steps))


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.backends.cpu.get_cpu_capability()} CPU, threads: {torch.get_num_threads()}"
