"""`branchify calibrate`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from branchify.cli import flags
from branchify.cli.output import print_json, print_text


def calibrate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help=flags.RUN_HELP)],
    data: flags.Data,
    split: Annotated[str | None, typer.Option(help="val, test or all.", show_default="val, else all")] = None,
    risk: Annotated[float, typer.Option(help="The most errors among accepted images, as a share.")] = 0.05,
    coverage: Annotated[float, typer.Option(help="How often the set must hold the true class.")] = 0.9,
    per_class: Annotated[bool, flags.switch("Keep the coverage in each class.", "--per-class")] = False,
    turn_away: Annotated[float, typer.Option(help="The share of known images to take for unknown.")] = 0.05,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The predictor: .onnx for an ONNX file.", show_default="in the run's folder"
        ),
    ] = None,
    overwrite: flags.Overwrite = False,
    batch_size: flags.BatchSize = 64,
    model: flags.OwnLayers = None,
    as_json: flags.Json = False,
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
    """Fit the thresholds that say when to trust a model, and save them with it."""
    from branchify.data.options import LabelOptions
    from branchify.workflows.calibrate import calibrate_saved
    from branchify.workflows.preprocessing import StatedPreprocessing
    from branchify.zoo.by_name import own_layers

    stated = flags.preprocessing(input_size, mean, std, crop_pct, crop_mode, interpolation)
    with redirect_stdout(sys.stderr):
        document = calibrate_saved(
            run,
            data,
            out,
            risk=risk,
            coverage=coverage,
            per_class=per_class,
            turn_away=turn_away,
            split=split,
            labels=LabelOptions(None, label_columns, images, masks, ignore_index),
            preprocessing=StatedPreprocessing(**stated),
            class_order=class_order,
            batch_size=batch_size,
            source=own_layers(model),
            overwrite=overwrite,
        )
    if as_json:
        print_json(document)
    else:
        print_text(_in_words(document))


def _in_words(figures: dict[str, Any]) -> str:
    from branchify.report.summary import promises_in_words

    left_out = f" {figures['left_out']:,} that the model has seen are left out." * bool(figures["left_out"])
    return (
        f"Wrote {figures['out']}, from {figures['inputs']:,} images.{left_out} "
        f"The temperature is {figures['temperature']:.2f}.\n{promises_in_words(figures)}"
    )
