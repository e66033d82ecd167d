"""`branchify bench`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, cast

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from torch import nn

from branchify._utils.checks import MAX_BATCH, check_choice, check_count, check_number
from branchify._utils.introspect import format_size
from branchify.cli import transform_flags as flags
from branchify.cli.parsing import MODEL_HELP
from branchify.engines.accelerate import ENGINES, Engine
from branchify.engines.interface import has_members, input_size_of
from branchify.engines.workloads import throughput_batch
from branchify.errors import BranchifyError, summarise
from branchify.files.run_files import model_file_of
from branchify.nn.stack import Stack
from branchify.rewrite.transform import transform
from branchify.workflows.bench import Measurement, describe_device, measure
from branchify.workflows.train.run_folder import RunFolder
from branchify.zoo.by_name import build_for_timing

DTYPES = ("float32", "float16", "bfloat16")
MAX_THREADS = 1024


def bench(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Or a run's folder.")],
    source: Annotated[
        str | None, typer.Option(help="For a saved ensemble: the model to set beside it.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(help="For throughput and training.", show_default="16, on a GPU 128")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="cuda, else cpu")
    ] = None,
    engine: Annotated[
        str, typer.Option(help="For the optimized models: auto, torch, onnxruntime or openvino.")
    ] = "auto",
    dtype: Annotated[str, typer.Option(help="float32, float16 or bfloat16.")] = "float32",
    threads: Annotated[int | None, typer.Option(help="CPU threads.", show_default="torch's")] = None,
    seconds: Annotated[float, typer.Option(help="To spend on each comparison, if five turns fit.")] = 3,
    train: Annotated[bool, typer.Option(help="Time a training step too.")] = True,
    num_classes: flags.NumClasses = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    n: flags.N = None,
    groups: flags.Groups = None,
    split: flags.Split = None,
    shared_groups: flags.SharedGroups = None,
    input_size: flags.InputSize = None,
    widths: flags.Widths = None,
    head: flags.Head = None,
) -> None:
    """Time the source and the ensemble on this machine, turn by turn, and measure their memory."""
    options, place = flags.transform_options(locals()), _device(device, engine)
    runs_in = cast(Engine, check_choice("--engine", engine, ENGINES))
    if options.get("widths") == "latency":
        options["engine"] = runs_in
    precision = getattr(torch, check_choice("--dtype", dtype, DTYPES))
    batch = (
        throughput_batch(place) if batch_size is None else check_count("--batch-size", batch_size, MAX_BATCH)
    )
    check_number("--seconds", seconds, most=3600)
    if threads is not None:
        torch.set_num_threads(check_count("--threads", threads, MAX_THREADS))
    with redirect_stdout(sys.stderr), Console(stderr=True).status("Optimizing and timing"):
        models = _models(model, source, num_classes, options, place, precision)
        size = options.get("input_size") or input_size_of(models["ensemble"])
        trains = train and not isinstance(models["ensemble"], Stack)
        try:
            results = list(measure(models, size, batch, seconds, trains, runs_in))
        except (RuntimeError, ValueError) as error:
            raise BranchifyError(
                f"A batch of {batch} at {format_size(size)} in {dtype} does not run ({summarise(error)}). "
                "Try another --batch-size, --input-size or --dtype, or --no-train."
            ) from error
    hardware = describe_device(place)
    if as_json:
        about = {
            "model": model,
            "input_size": size,
            "device": str(place),
            "hardware": hardware,
            "dtype": dtype,
        }
        print(json.dumps(about | {"results": [result.to_dict() for result in results]}, indent=2))
        return
    print(f"{model} at {format_size(size)}, {dtype}, on {hardware}\n")
    Console(width=None if sys.stdout.isatty() else 110).print(_table(results))
    print("\nMedians, with quartiles in brackets. Memory is the peak beyond the weights.")


def _device(name: str | None, engine: str) -> torch.device:
    known = ["cpu", *["cuda"] * torch.cuda.is_available()]
    indexed = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    default = known[-1] if engine in ("auto", "torch") else "cpu"
    return torch.device(check_choice("On this machine, --device", name or default, known + indexed))


def _models(
    spec: str, source: str | None, classes: int | None, options: dict[str, Any], *place: Any
) -> dict[str, nn.Module]:
    if RunFolder(Path(spec)).settings_file.exists():
        spec = str(model_file_of(spec))
    model = build_for_timing(spec, classes, options.get("input_size", [None])[0]).to(*place)
    if not has_members(model):
        if source:
            raise BranchifyError(f"{spec} is itself the source, and no saved ensemble. Leave out --source.")
        return {"source": model, "ensemble": transform(model, **options)}
    flags.refuse_for_an_ensemble({k: v for k, v in options.items() if k != "input_size"}, "timed")
    if not source:
        return {"ensemble": model}
    beside = build_for_timing(source, getattr(model, "num_classes", None), input_size_of(model)[0])
    return {"source": beside.to(*place), "ensemble": model}


def _table(results: list[Measurement]) -> Table:
    figures = (
        Column(name, justify="right") for name in ("Batch", "Milliseconds", "Images/s", "Memory", "Ratio")
    )
    table = Table("Task", "Engine", "Model", *figures, box=box.HORIZONTALS, pad_edge=False, show_edge=False)
    for result in results:
        document = result.to_dict()
        for index, name in enumerate(result.seconds):
            row, is_compared = document[name], index == 1
            table.add_row(
                "" if index else result.task,
                "" if index else result.engine,
                name,
                str(result.batch),
                "{median:.2f} ({low:.2f}-{high:.2f})".format(**row["milliseconds"]),
                f"{row['images_per_second']:,.1f}",
                "" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e6:,.1f} MB",
                "{median:.2f}x ({low:.2f}-{high:.2f})".format(**document["ratio"]) if is_compared else "",
            )
        table.add_section()
    return table
