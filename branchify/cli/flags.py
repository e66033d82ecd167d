"""The flags that several commands share. A parameter has the name of its keyword in Python."""

import re
from functools import partial
from typing import Annotated, Any

import typer

from branchify.errors import BranchifyError

MODEL_HELP = (
    "A timm or hf-hub: name, torchvision:NAME, a Hugging Face OWNER/NAME, paper:NAME, "
    "package.module:factory, a saved model or a run."
)
DATA_HELP = "Class folders, images/ and masks/, a CSV file of labels, or cifar10, cifar100 or fashion-mnist."
RUN_HELP = "A run's folder, a saved model or an ONNX file."


def option(panel: str, help: str, default: str, *names: str, metavar: str | None = None) -> Any:
    """A flag whose default is chosen later, and is described here."""
    return typer.Option(*names, help=help, show_default=default, metavar=metavar, rich_help_panel=panel)


def switch(help: str, *names: str, panel: str | None = None) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel)


Data = Annotated[str, typer.Option(metavar="DIR", help=DATA_HELP)]
Json = Annotated[bool, switch("Print one JSON document.", "--json")]
Overwrite = Annotated[bool, switch("Replace a file that branchify did not write.", "--overwrite")]
OwnLayers = Annotated[str | None, typer.Option(help="package.module:factory, for layers of your own.")]
BatchSize = Annotated[int, typer.Option(help="Images at a time.")]

_labels, _images = partial(option, "Labels"), partial(option, "Preprocessing")
Task = Annotated[str | None, _labels("multiclass, multilabel or regression.", "by model or labels")]
ClassOrder = Annotated[
    str | None, _labels("torchvision or timm: who numbered the classes.", "asked if in doubt")
]
LabelColumns = Annotated[
    list[str] | None, _labels("A CSV's column of labels. Repeat it for several.", "found", "--label-column")
]
Images = Annotated[str | None, _labels("The training images' folder, in DIR.", "images", metavar="NAME")]
Masks = Annotated[str | None, _labels("The folder of their masks.", "masks", metavar="NAME")]
IgnoreIndex = Annotated[int | None, _labels("The masks' value for unlabelled pixels.", "255")]

_OWN = "the model's"
InputSize = Annotated[str | None, _images("Images are scaled to it.", _OWN, metavar="C,H,W")]
Mean = Annotated[str | None, _images("Of pixels from 0 to 1.", _OWN, metavar="R,G,B")]
Std = Mean
CropPct = Annotated[float | None, _images("The share of each side that is kept.", _OWN)]
CropMode = Annotated[str | None, _images("center, border, or squash as in Resize((H, W)).", _OWN)]
Interpolation = Annotated[str | None, _images("bilinear, bicubic, nearest and so on.", _OWN)]


def preprocessing(
    input_size: str | None,
    mean: str | None,
    std: str | None,
    crop_pct: float | None,
    crop_mode: str | None,
    interpolation: str | None,
) -> dict[str, Any]:
    """As keywords."""
    return {
        "input_size": numbers("--input-size", input_size, "3,224,224"),
        "mean": _fractions("--mean", mean),
        "std": _fractions("--std", std),
        "crop_pct": crop_pct,
        "crop_mode": crop_mode,
        "interpolation": interpolation,
    }


def numbers(flag: str, text: str | None, example: str) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(int(part) for part in re.split("[,x]", text.strip("()[], ")))
    except ValueError:
        raise BranchifyError(f"{flag} takes whole numbers such as {example}; got {text!r}.") from None


def _fractions(flag: str, text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(float(part) for part in text.strip("()[], ").split(","))
    except ValueError:
        raise BranchifyError(f"{flag} takes numbers such as 0.5,0.5,0.5; got {text!r}.") from None
