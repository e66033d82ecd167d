"""What several commands' flags have in common."""

import re
from typing import Any

import typer

from branchify.errors import BranchifyError

MODEL_HELP = "A timm name, torchvision:NAME, paper:NAME, package.module:factory or a saved file."
DATA_HELP = "Class folders, images/ and masks/, a CSV file of labels, or cifar10, cifar100 or fashion-mnist."
LABEL_COLUMN_HELP = "A CSV file's column of labels. Repeat it for several."
RUN_HELP = "A run's folder, a saved model or an ONNX file."
TASK_HELP = "multiclass, multilabel or regression, for a model that does not record it."


def option(panel: str, help: str, default: str, *names: str, metavar: str | None = None) -> Any:
    """A flag whose default is chosen later, and is described here."""
    return typer.Option(*names, help=help, show_default=default, metavar=metavar, rich_help_panel=panel)


def numbers(flag: str, text: str | None, example: str) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(int(part) for part in re.split("[,x]", text.strip("()[], ")))
    except ValueError:
        raise BranchifyError(f"{flag} takes whole numbers such as {example}; got {text!r}.") from None


def fractions(flag: str, text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(float(part) for part in text.strip("()[], ").split(","))
    except ValueError:
        raise BranchifyError(f"{flag} takes numbers such as 0.5,0.5,0.5; got {text!r}.") from None
