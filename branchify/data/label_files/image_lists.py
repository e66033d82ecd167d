"""A CSV file that only has to name images. Labels in it are ignored."""

from pathlib import Path

from branchify.data.label_files.column_roles import image_column
from branchify.data.label_files.listed_files import check_unique, find_files
from branchify.data.label_files.spreadsheet import read_columns


def listed_images(path: Path) -> list[tuple[str, Path]]:
    """Each row's name as it is written, and its file."""
    column = image_column(read_columns(path, needs_labels=False))
    files = find_files(column, "images")
    check_unique(column, files)
    return list(zip(column.cells, files, strict=True))
