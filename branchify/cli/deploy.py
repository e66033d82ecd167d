"""`branchify deploy`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from branchify.cli import flags
from branchify.cli.output import print_json, print_text

_choice, _promises, _files = (partial(flags.option, panel) for panel in ("Choosing", "Promises", "Files"))


def deploy(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...", help="Runs or saved models, or an architecture and its checkpoints."
        ),
    ],
    data: Annotated[
        str, typer.Option(metavar="DIR", help="Labelled images as for train, or a folder of unlabelled ones.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .onnx file to serve.")],
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The HTML report.", show_default="beside --out")
    ] = None,
    split: Annotated[str | None, typer.Option(help="val, test or all.", show_default="val, else all")] = None,
    unlabelled: Annotated[bool, flags.switch("The folders in DIR are no classes.", "--unlabelled")] = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    max_drop: Annotated[float, _choice("Take the fastest within this of the best score.", "0.005")] = 0.005,
    budget: Annotated[
        float | None, _choice("Take the best within this multiple of the first model's time.", "none")
    ] = None,
    batch_size: Annotated[int, _choice("The service's, at which candidates are timed.", "1")] = 1,
    risk: Annotated[float, _promises("The most errors among accepted images, as a share.", "0.05")] = 0.05,
    coverage: Annotated[float, _promises("How often the set must hold the true class.", "0.9")] = 0.9,
    turn_away: Annotated[float, _promises("The share of known images to take for unknown.", "0.05")] = 0.05,
    ema: Annotated[bool | None, _files("EMA or raw weights.", "EMA if present")] = None,
    key: Annotated[str | None, _files("Where the weights are in each file.", "found")] = None,
    model: flags.OwnLayers = None,
    task: flags.Task = None,
    class_order: flags.ClassOrder = None,
    label_columns: flags.LabelColumns = None,
    images: flags.Images = None,
    masks: flags.Masks = None,
    ignore_index: flags.IgnoreIndex = None,
    input_size: flags.InputSize = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    crop_pct: flags.CropPct = None,
    crop_mode: flags.CropMode = None,
    interpolation: flags.Interpolation = None,
) -> None:
    """Find the fastest accurate way to serve your models, and write it as one calibrated ONNX file."""
    from branchify.workflows.deploy.deploy import deploy as deploy_models
    from branchify.zoo.by_name import own_layers

    keywords: dict[str, Any] = {
        "risk": risk,
        "max_drop": max_drop,
        "budget": budget,
        "report": report,
        "coverage": coverage,
        "turn_away": turn_away,
        "batch_size": batch_size,
        "split": split,
        "unlabelled": unlabelled,
        "overwrite": overwrite,
        "ema": ema,
        "key": key,
        "model": own_layers(model),
        "task": task,
        "class_order": class_order,
        "label_columns": label_columns,
        "images": images,
        "masks": masks,
        "ignore_index": ignore_index,
    }
    stated = flags.preprocessing(input_size, mean, std, crop_pct, crop_mode, interpolation)
    with redirect_stdout(sys.stderr):
        result = deploy_models(models, data, out, **keywords, **stated)
    if as_json:
        print_json(result.to_dict())
    else:
        print_text(str(result))
