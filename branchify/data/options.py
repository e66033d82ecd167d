"""What a user may say about how labelled data is to be read."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LabelOptions:
    """Each field is the keyword, and the flag, of that name in every verb that takes labelled data."""

    task: str | None = None  # what the labels of a label file or of masks mean
    label_columns: Sequence[str] | None = None  # of a label file
    images: str | None = None  # the folder of images that have masks
    masks: str | None = None
    ignore_index: int | None = None  # the value of unlabelled pixels in the masks
