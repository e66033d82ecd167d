"""`branchify stack`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from branchify.cli import flags
from branchify.cli.flags import DATA_HELP, MODEL_HELP, option
from branchify.cli.output import print_json, print_text, with_flags

_choice, _student, _files = (partial(option, panel) for panel in ("Choosing", "Distilling", "Files"))


def stack(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Runs, or their folder, need no other.")
    ],
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILES_OR_FOLDER", help="Checkpoints, saved models or runs."),
    ] = None,
    data: Annotated[str | None, typer.Option(metavar="DIR", help=DATA_HELP, show_default="the run's")] = None,
    split: Annotated[
        str | None, typer.Option(help="all: no checkpoint has seen this folder without splits.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save here.", show_default="in the run")
    ] = None,
    overwrite: flags.Overwrite = False,
    batch_size: flags.BatchSize = 64,
    as_json: flags.Json = False,
    pick: Annotated[
        str | None, _choice("What to save: best, 1x or a row's name.", "best, given 50 images to choose on")
    ] = None,
    by: Annotated[str, _choice("What best means: accuracy or nll.", "accuracy")] = "accuracy",
    budget: Annotated[int, _choice("The most members of stack-budget.", "4")] = 4,
    losses: Annotated[str | None, _choice("recorded, training or validation.", "recorded if present")] = None,
    distil: Annotated[
        int | None, _student("Train one model to predict as the stack.", "no", metavar="EPOCHS")
    ] = None,
    unlabelled: Annotated[Path | None, _student("More images to distil on.", "none", metavar="DIR")] = None,
    n: Annotated[int | None, _student("Give that model so many branches.", "none", "--n", "-n")] = None,
    also: Annotated[
        list[str] | None,
        _files("Another architecture among the files. Repeat it for several.", "none", metavar="MODEL"),
    ] = None,
    ema: Annotated[bool | None, _files("EMA or raw weights.", "EMA if present")] = None,
    key: Annotated[str | None, _files("Where the weights are in each file.", "found")] = None,
    num_classes: Annotated[int | None, _files("Build MODEL with so many classes.", "the files'")] = None,
    source: Annotated[str | None, _files("package.module:factory, for a run's own layers.", "none")] = None,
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
    """Combine saved checkpoints into a better model, and compare the ways to do it."""
    from branchify.data.options import LabelOptions
    from branchify.workflows.preprocessing import StatedPreprocessing
    from branchify.workflows.stack.options import StackOptions
    from branchify.workflows.stack.stack import stack_saved

    stated = flags.preprocessing(input_size, mean, std, crop_pct, crop_mode, interpolation)
    options = StackOptions(
        data=data,
        split=split,
        out=out,
        overwrite=overwrite,
        pick=pick,
        by=by,
        budget=budget,
        losses=losses,
        distil=distil,
        unlabelled=unlabelled,
        n=n,
        also=also or (),
        ema=ema,
        key=key,
        num_classes=num_classes,
        source=source,
        batch_size=batch_size,
        class_order=class_order,
        labels=LabelOptions(task, label_columns, images, masks, ignore_index),
        preprocessing=StatedPreprocessing(**stated),
    )
    with redirect_stdout(sys.stderr):
        stacked = stack_saved(model, paths or [], options)
    if as_json:
        print_json(stacked.document)
    else:
        print_text(with_flags(stacked.text))
