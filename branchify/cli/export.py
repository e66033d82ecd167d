"""`branchify export`."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from branchify.cli import flags
from branchify.cli.output import print_json, print_text


def export(
    run: Annotated[Path, typer.Argument(metavar="FILE_OR_RUN", help="A saved model, or a run's folder.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Ends in .onnx or .pt2.")],
    overwrite: flags.Overwrite = False,
    members: Annotated[bool, flags.switch("Also output each branch's logits.", "--members")] = False,
    calibrated: Annotated[
        bool, flags.switch("Refuse a model that is not calibrated.", "--calibrated")
    ] = False,
    early_exit: Annotated[
        bool,
        flags.switch("Run a cheap stage first, and the rest only in doubt. Needs --data.", "--early-exit"),
    ] = False,
    int8: Annotated[bool, flags.switch("Quantize, and report the change. Needs --data.", "--int8")] = False,
    data: Annotated[
        str | None, typer.Option(metavar="DIR", help="Labelled images that fit --early-exit or --int8.")
    ] = None,
    split: Annotated[str | None, typer.Option(help="val, test or all.", show_default="val, else all")] = None,
    max_drop: Annotated[
        float | None,
        typer.Option(help="The score that may be lost.", show_default="0.002, or 0.01 with --int8"),
    ] = None,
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
    """Write a model for ONNX Runtime or torch.export, with any batch size, and check the file."""
    from branchify.data.options import LabelOptions
    from branchify.workflows.export import ExportOptions, export_saved
    from branchify.workflows.preprocessing import StatedPreprocessing
    from branchify.zoo.by_name import own_layers

    stated = flags.preprocessing(input_size, mean, std, crop_pct, crop_mode, interpolation)
    options = ExportOptions(
        members=members,
        calibrated=calibrated,
        early_exit=early_exit,
        int8=int8,
        max_drop=max_drop,
        data=data,
        split=split,
        labels=LabelOptions(None, label_columns, images, masks, ignore_index),
        preprocessing=StatedPreprocessing(**stated),
        class_order=class_order,
        overwrite=overwrite,
    )
    with redirect_stdout(sys.stderr):
        document = export_saved(run, out, options, own_layers(model))
    if as_json:
        print_json(document)
    else:
        print_text("\n".join(_in_words(document)))


def _in_words(document: dict[str, Any]) -> Iterator[str]:
    from branchify._utils.introspect import format_size
    from branchify.decide.exit_thresholds import describe_exits
    from branchify.engines.int8_change import Int8Change

    decides = ", with the decisions of its calibration" * bool(document["calibration"])
    yield f"Wrote {document['out']} for inputs of {format_size(document['input_size'])}{decides}."
    if "int8" in document:
        yield str(Int8Change(**document["int8"]))
    else:
        yield f"It matches its model within {document['error']:.1e} of the largest output."
    if fitted := document.get("early_exit"):
        yield describe_exits(fitted)
