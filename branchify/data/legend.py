"""Which class each pixel value of the masks stands for."""

import re
from collections.abc import Sequence
from pathlib import Path

from branchify.core.info import ModelInfo
from branchify.data.folders import name_key
from branchify.data.label_files.spreadsheet import read_text
from branchify.errors import BranchifyError

Legend = dict[int, str]

_MOST_CLASSES = 255
_NUMBERED = re.compile(r"(\d{1,3})\s*[\s:,;=]\s*(\D.*)")


def read_legend(values: Sequence[int], names_file: Path, ignored: int | None) -> Legend:
    """`values` are those that the masks hold, in order, without the unlabelled ones."""
    if not names_file.is_file():
        return {value: str(value) for value in values}
    names, legend = _lines(names_file), {}
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) == len(names):
        legend = dict(sorted((int(match[1]), match[2]) for match in numbered))
    elif values[-1] < len(names):
        legend = dict(enumerate(names))
    elif len(values) == len(names):
        legend = dict(zip(values, names, strict=True))
    if len(legend) < len(names) or not legend.keys() >= set(values):
        raise BranchifyError(
            f"{names_file} names {len(names)} classes, and the masks have the values {list(values)}. Give a "
            "line to each value, starting from 0, or give the value of unlabelled pixels as `ignore_index`."
        )
    # A line may name the unlabelled pixels. 255 marks them unless the masks show it to be a class.
    return {v: name for v, name in legend.items() if v != ignored and (v < _MOST_CLASSES or v in values)}


def learned_legend(values: Sequence[int], names_file: Path, ignored: int | None, model: ModelInfo) -> Legend:
    """Each value keeps the class that it had in training, whichever values these masks lack."""
    learned = dict(zip(model.mask_values or (), model.class_names or (), strict=False))
    if len(learned) == 1:
        learned = {0: "0"} | learned  # a model with one output has no name for the background
    if unknown := [value for value in values if value not in learned]:
        raise BranchifyError(
            f"The masks in {names_file.parent} have the value {unknown[0]}, and the model learned from masks "
            f"of {list(learned)}. Number them alike, or give it as `ignore_index` if it marks "
            "unlabelled pixels."
        )
    names = [name_key(name) for name in learned.values()]
    if names_file.is_file() and [name_key(line) for line in _lines(names_file)] != names:
        for value, name in read_legend(values, names_file, ignored).items():
            if value in values and name_key(name) in names and name_key(name) != name_key(learned[value]):
                raise BranchifyError(
                    f"{names_file} calls the value {value} {name!r}, and in the model's masks it was "
                    f"{learned[value]!r}. Number the masks as in training, or remove that file if they are."
                )
    return learned


def _lines(names_file: Path) -> list[str]:
    names = [line.strip() for line in read_text(names_file).strip().splitlines()]
    if "" in names or len(set(map(name_key, names))) < len(names) or not 0 < len(names) <= _MOST_CLASSES:
        raise BranchifyError(f"{names_file} must have a different name on each line, and at most 255 lines.")
    return names
