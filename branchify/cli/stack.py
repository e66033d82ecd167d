"""`branchify stack`."""

import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from branchify.cli import flags
from branchify.cli.flags import DATA_HELP, MODEL_HELP, option
from branchify.errors import BranchifyError

_choice, _student, _files, _images = (
    partial(option, panel) for panel in ("Choosing", "Distilling", "Files", "Images")
)
_OWN = "the model's"


def stack(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Or a run's folder, alone.")],
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="FILES_OR_FOLDER", help="Checkpoints.")
    ] = None,
    data: Annotated[str | None, typer.Option(metavar="DIR", help=DATA_HELP, show_default="the run's")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save here.", show_default="in the run")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another file at FILE.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    pick: Annotated[str, _choice("What to save: best, 1x or a row's name.", "best")] = "best",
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
        _student("Another architecture among the files. Repeat it for several.", "none", metavar="MODEL"),
    ] = None,
    ema: Annotated[bool | None, _files("EMA or raw weights.", "EMA if present")] = None,
    key: Annotated[str | None, _files("Where the weights are in each file.", "found")] = None,
    num_classes: Annotated[int | None, _files("Build MODEL with so many classes.", "the files'")] = None,
    source: Annotated[str | None, _files("package.module:factory, for a run's own layers.", "none")] = None,
    task: Annotated[
        str | None, _images("multiclass, multilabel or regression.", "by model or labels")
    ] = None,
    label_columns: Annotated[
        list[str] | None,
        _images("A CSV's column of labels. Repeat it for several.", "found", "--label-column"),
    ] = None,
    input_size: Annotated[str | None, _images("Images are scaled to it.", _OWN, metavar="C,H,W")] = None,
    mean: Annotated[str | None, _images("Of pixels from 0 to 1.", _OWN, metavar="R,G,B")] = None,
    std: Annotated[str | None, _images("Of pixels from 0 to 1.", _OWN, metavar="R,G,B")] = None,
    crop_pct: Annotated[float | None, _images("The share of each side that is kept.", _OWN)] = None,
    class_order: Annotated[str | None, _images("torchvision's or timm's numbering.", "torchvision")] = None,
    batch_size: Annotated[int, _images("Images at a time.", "64")] = 64,
) -> None:
    """Combine saved checkpoints into a better model, and compare the ways to do it."""
    from branchify.files.origins import Origin, origin_of
    from branchify.workflows.stack.stack_files import StackOptions, stack_files

    same_names = {
        name: value for name, value in locals().items() if name in StackOptions.__dataclass_fields__
    }
    if origin_of(model) is Origin.CHECKPOINT:
        raise BranchifyError(f"{model} has weights alone. Give their MODEL first. {MODEL_HELP}")
    preprocessing = flags.preprocessing(input_size, mean, std, crop_pct, None, None)
    with redirect_stdout(sys.stderr):
        stacked = stack_files(model, paths or [], StackOptions(**same_names, preprocessing=preprocessing))
    print(json.dumps(stacked.document, indent=2) if as_json else stacked.text)
