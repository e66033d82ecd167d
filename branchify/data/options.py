"""What a user may say about how labelled data is to be read."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from branchify._utils.checks import check_choice, check_path, check_sequence
from branchify.core.task import TaskKind
from branchify.errors import BranchifyError


@dataclass(frozen=True)
class LabelOptions:
    """Each field is the keyword, and the flag, of that name in every verb that takes labelled data."""

    task: str | None = None  # what the labels of a label file or of masks mean
    label_columns: Sequence[str] | None = None  # of a label file
    images: str | os.PathLike[str] | None = None  # their folder, as a path from the data's
    masks: str | os.PathLike[str] | None = None
    ignore_index: int | None = None  # the value of unlabelled pixels in the masks

    def checked(self) -> "LabelOptions":
        if self.task is not None:
            check_choice("task", self.task, get_args(TaskKind))
        for folder in (self.images, self.masks):
            if folder is not None:
                check_path(folder)
        ignored = self.ignore_index
        if ignored is not None and (type(ignored) is not int or not 0 <= ignored <= 255):
            raise BranchifyError(f"`ignore_index` is a value of the masks, from 0 to 255; got {ignored!r}.")
        given = [self.label_columns] if isinstance(self.label_columns, str) else self.label_columns or ()
        return replace(
            self, label_columns=[str(c) for c in check_sequence("label_columns", given, '["age"]')]
        )
