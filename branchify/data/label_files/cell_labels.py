"""What the label columns of a CSV file hold: a class, tags, or numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from branchify.core.task import TaskKind
from branchify.data.folders import name_key
from branchify.data.label_files.cell_numbers import is_number, plain_if_whole, read_numbers
from branchify.data.label_files.spreadsheet import Column
from branchify.errors import BranchifyError

CLASS_TITLES = {"label", "labelid", "labelname", "class", "classid", "classname", "category", "categoryid"}
TAG_TITLES = {"tag", "tags"}

_YES = {"1", "true", "yes", "y", "x"}
_NO = {"0", "false", "no", "n"}
_NO_VALUE = re.compile(r"|na|n/a|nan|null|-|\?|#(n/a|[a-z/0]+[!?])")
_WITH_UNIT = re.compile(r"[-+(]?[$€£¥]? ?-?\d[\d., ]*\D{0,4}")
_NUMBERED_TAGS = re.compile(r"\d+(\s*[\s,;|]\s*\d+)+")


@dataclass(frozen=True)
class Labels:
    kind: TaskKind
    classes: tuple[str, ...]
    fields: list[dict[str, Any]]  # for each row, the fields of its `Sample`


def read_labels(columns: Sequence[Column], task: str | None) -> Labels:
    kind = task or (_kind_of_one(columns[0]) if len(columns) == 1 else _kind_of_several(columns))
    if kind == "regression":
        titles = tuple(column.title for column in columns)
        rows = zip(*map(read_numbers, columns), strict=True)
        return Labels(
            "regression", titles, [{"numbers": dict(zip(titles, row, strict=True))} for row in rows]
        )
    if len(columns) > 1 or (kind == "multilabel" and holds_ticks(columns[0])):
        classes, names = tuple(column.title for column in columns), _ticked(columns)
    else:
        classes, names = _spelled_alike(_tags(columns[0]) if kind == "multilabel" else _classes(columns[0]))
    if kind == "multilabel":
        return Labels("multilabel", classes, [{"tags": row} for row in names])
    for index, row in enumerate(names):
        if len(row) != 1:
            raise columns[0].fault(
                index, f"this row marks {len(row)} classes. Mark one, or give task='multilabel'."
            )
    return Labels("multiclass", classes, [{"class_name": row[0]} for row in names])


def holds_ticks(column: Column) -> bool:
    return any(column.cells) and set(map(typed_key, set(column.cells))) <= _YES | _NO | {""}


def holds_numbers(column: Column) -> bool:
    """Mostly, so that one mistyped cell does not turn a column of numbers into classes."""
    cells = set(column.cells) - {""}
    return 2 * sum(map(is_number, cells)) > len(cells)


def names_in(column: Column) -> set[str]:
    """The keys of the classes or tags that the column would give."""
    cells = set(column.cells) - {""}
    parts = (part.strip() for cell in cells for part in [cell, *re.split(r"[|;,]", cell), *cell.split()])
    return {name_key(plain_if_whole(part)) for part in parts}


def _kind_of_one(column: Column) -> TaskKind:
    if column.key in TAG_TITLES:
        return "multilabel"
    if holds_ticks(column):
        return "multiclass"
    _ask_about_numbered_tags(column)
    cells = set(column.cells) - {""}
    lists_numbers = any(_NUMBERED_TAGS.fullmatch(cell) and not is_number(cell) for cell in cells)
    if holds_numbers(column) and not lists_numbers:
        if any(re.search(r"[.,]\d*[1-9]", cell) for cell in cells):
            return "regression"
        if column.key not in CLASS_TITLES:
            raise BranchifyError(
                f"{column.file}: the whole numbers in the column {column.title!r} may be classes or amounts. "
                "Give task='multiclass' or task='regression'."
            )
        _refuse_words_among_numbers(column)
    elif column.key not in CLASS_TITLES and all(map(_WITH_UNIT.fullmatch, cells)):
        raise BranchifyError(
            f"{column.file}: the column {column.title!r} has values such as {min(cells)!r}. Remove the units "
            "if they are amounts. If they are classes, give task='multiclass'."
        )
    return "multilabel" if _lists_tags(column) else "multiclass"


def _ask_about_numbered_tags(column: Column) -> None:
    """12 3 may be a mistyped number. Under a title such as label, 3,7 is as likely two tags as a decimal."""
    is_of_classes = column.key in CLASS_TITLES | {"labels"} and column.separator != ";"
    for index, cell in enumerate(column.cells):
        is_a_list = re.search(r"[\s,]", cell) and _NUMBERED_TAGS.fullmatch(cell)
        if is_a_list and (is_of_classes or not is_number(cell)):
            raise column.fault(
                index,
                f"{cell!r} may be several numbered tags. If so, give task='multilabel'. "
                "Else correct it, or give the `task` that it is.",
            )


def _refuse_words_among_numbers(column: Column) -> None:
    require_values(column, "Give the image's class, or remove the row.")
    counts = Counter(column.cells)
    for index, cell in enumerate(column.cells):
        if counts[cell] == 1 and not is_number(cell):
            advice = "Correct it, or give task='multiclass' if it is a class."
            raise column.fault(index, f"the other classes are numbers, and this is {cell!r}. {advice}")


def _lists_tags(column: Column) -> bool:
    """Class names have commas and spaces too. The parts of a list turn up in other cells, or alone."""
    cells = {name_key(cell) for cell in column.cells}
    lists = [parts for cell in cells if len(parts := _parts(cell, "|;")) > 1]
    # One stray semicolon among classes is a slip, unless another cell holds a name that it joins.
    if (
        len(lists) > 1
        or not all(map(cells.isdisjoint, lists))
        or any(re.fullmatch(r"\[.*\]", c) for c in cells)
    ):
        return True
    for index, cell in enumerate(map(name_key, column.cells)):
        by_comma, by_space = _parts(cell, ","), cell.split()
        if len(by_comma) > 1 and cells.issuperset(by_comma):
            return True
        has_a_known_part = len(by_comma) > 1 and not cells.isdisjoint(by_comma)
        if (
            has_a_known_part
            or len(_parts(cell, "|;")) > 1
            or (len(by_space) > 1 and cells.issuperset(by_space))
        ):
            if column.key == "labels":
                return True
            raise column.fault(
                index,
                f"{cell!r} may be one class or several tags. Give task='multiclass' or task='multilabel'.",
            )
    return False


def _kind_of_several(columns: Sequence[Column]) -> TaskKind:
    if all(holds_ticks(column) or not any(column.cells) for column in columns):
        return "multiclass" if all(len(row) == 1 for row in _ticked(columns)) else "multilabel"
    numbers = [number for column in columns for number in read_numbers(column)]
    if all(number.is_integer() for number in numbers):
        raise BranchifyError(
            f"{columns[0].file}: the columns {', '.join(c.title for c in columns)} hold whole numbers. "
            "Give task='regression' if all are amounts to predict, or choose with `label_columns`."
        )
    return "regression"


def _ticked(columns: Sequence[Column]) -> list[tuple[str, ...]]:
    ticks = [read_ticks(column) for column in columns]
    return [
        tuple(column.title for column, is_ticked in zip(columns, row, strict=True) if is_ticked)
        for row in zip(*ticks, strict=True)
    ]


def read_ticks(column: Column) -> list[bool]:
    cells = [typed_key(cell) for cell in column.cells]
    # Where others say no, an empty cell may mean that nobody looked.
    allowed = _YES | _NO if _NO.intersection(cells) else _YES | {""}
    for index, cell in enumerate(cells):
        if cell not in allowed:
            raise column.fault(index, f"expected 0 or 1, and found {column.cells[index]!r}.")
    return [cell in _YES for cell in cells]


def require_values(column: Column, advice: str) -> None:
    for index, cell in enumerate(column.cells):
        if _NO_VALUE.fullmatch(name_key(cell)):
            found = f"{cell!r} stands for a missing value" if cell else "the cell is empty"
            raise column.fault(index, f"{found}. {advice}")


def _classes(column: Column) -> list[tuple[str, ...]]:
    require_values(column, "Give the image's class, or remove the row.")
    return [(plain_if_whole(cell),) for cell in column.cells]


def _tags(column: Column) -> list[tuple[str, ...]]:
    # pandas writes a list as ['cat', 'dog'].
    are_lists = all(cell.startswith("[") and cell.endswith("]") for cell in column.cells if cell)
    cells = [cell[1:-1] if are_lists else cell for cell in column.cells]
    separators = "".join(mark for mark in "|;" if any(mark in cell for cell in cells))
    separators = separators or ("," if are_lists or any("," in cell for cell in cells) else r"\s")
    tags = [
        tuple(tag.strip("'\"") if are_lists else tag for tag in _parts(cell, separators)) for cell in cells
    ]
    for index, row in enumerate(tags):
        if missing := next((tag for tag in row if _NO_VALUE.fullmatch(name_key(tag))), None):
            raise column.fault(index, f"{missing!r} stands for a missing value. For no tags, leave it empty.")
    if not any(tags):
        raise BranchifyError(f"{column.file}: the column {column.title!r} has no tags. Fill it in.")
    return tags


def _parts(cell: str, separators: str) -> list[str]:
    return [part.strip() for part in re.split(f"[{separators}]", cell) if part.strip()]


def _spelled_alike(rows: list[tuple[str, ...]]) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """The sorted names, and the rows with each name in its most common spelling."""
    counts = Counter(name for row in rows for name in row)
    rarest_first = sorted(counts, key=lambda name: (counts[name], name))
    spelling = {typed_key(name): name for name in rarest_first}
    respelled = [tuple(dict.fromkeys(spelling[typed_key(name)] for name in row)) for row in rows]
    return _in_order(spelling.values()), respelled


@lru_cache(maxsize=4096)
def typed_key(name: str) -> str:
    """The same for spellings that a person would take for one name."""
    words = name_key(unicodedata.normalize("NFKC", plain_if_whole(name))).split()
    return " ".join(words).removesuffix(".") or name


def _in_order(names: Iterable[str]) -> tuple[str, ...]:
    ordered = sorted(names)
    are_indices = all(re.fullmatch(r"-?\d{1,18}", name) for name in ordered)
    return tuple(sorted(ordered, key=int) if are_indices else ordered)
