"""Users' names stay text, and the one table that is printed."""

from collections.abc import Sequence
from dataclasses import dataclass
from unicodedata import category

from rich.cells import cell_len

_UNSEEN = ("Cc", "Cs", "Zl", "Zp")
_DIRECTIONS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"  # they would reorder a line


def visible(name: str) -> str:
    """A user's name with its control characters, and any bytes that are not text, spelled out."""
    return "".join(
        ascii(letter)[1:-1] if category(letter) in _UNSEEN or letter in _DIRECTIONS else letter
        for letter in name
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    text_columns: int = 1  # those after them hold numbers

    def __str__(self) -> str:
        rows = [list(map(visible, row)) for row in (self.header, *self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

        def aligned(column: int, cell: str) -> str:
            padding = " " * (widths[column] - cell_len(cell))
            return cell + padding if column < self.text_columns else padding + cell

        lines = ("  ".join(aligned(*each) for each in enumerate(row)).rstrip() for row in rows)
        return "\n".join([*lines, self.note]).rstrip()
