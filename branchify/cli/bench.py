"""`branchify bench`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer
from rich.console import Console

from branchify._utils.text import Table
from branchify.cli import transform_flags as flags
from branchify.cli.flags import MODEL_HELP, Json, switch
from branchify.cli.output import print_json, print_text


def bench(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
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
    train: Annotated[bool, switch("Time a training step too.")] = True,
    num_classes: flags.NumClasses = None,
    as_json: Json = False,
    n: flags.N = None,
    groups: flags.Groups = None,
    split: flags.Split = None,
    shared_groups: flags.SharedGroups = None,
    input_size: flags.InputSize = None,
    widths: flags.Widths = None,
    head: flags.Head = None,
) -> None:
    """Time the source and the ensemble on this machine, turn by turn, and measure their memory."""
    from branchify.workflows.bench.by_name import Conditions, bench_by_name

    stated = flags.transform_options(locals())
    with redirect_stdout(sys.stderr), Console(stderr=True).status("Optimizing and timing"):
        conditions = Conditions(device, engine, dtype, threads, batch_size, seconds, train)
        document = bench_by_name(model, source, num_classes, stated, conditions)
    if as_json:
        return print_json(document)
    size = "x".join(map(str, document["input_size"]))
    heading = f"{model} at {size}, {dtype}, on {document['hardware']}"
    return print_text(f"{heading}\n\n{_table(document['results'])}")


def _table(results: list[dict[str, Any]]) -> Table:
    rows = []
    for result in results:
        for index, name in enumerate(name for name in ("source", "ensemble") if name in result):
            own = result[name]
            rows.append(
                [
                    *(("", "") if index else (result["task"], result["engine"])),
                    name,
                    str(result["batch"]),
                    "{median:.2f} ({low:.2f}-{high:.2f})".format(**own["milliseconds"]),
                    f"{own['images_per_second']:,.1f}",
                    "" if own["peak_bytes"] is None else f"{own['peak_bytes'] / 1e6:,.1f} MB",
                    "{median:.2f}x ({low:.2f}-{high:.2f})".format(**result["ratio"]) if index else "",
                ]
            )
    header = ["Task", "Engine", "Model", "Batch", "Milliseconds", "Images/s", "Memory", "Ratio"]
    note = "Medians, with quartiles in brackets. Memory is the peak beyond the weights."
    return Table(header, rows, note, text_columns=3)
