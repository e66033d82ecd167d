"""Which class each output stands for, in a checkpoint that does not name them."""

import warnings
from pathlib import Path

from timm.utils import natural_key

from branchify.data.labelled import LabelledData

CLASS_ORDERS = ("torchvision", "timm")


def classes_as_numbered(dataset: LabelledData, order: str | None) -> tuple[str, ...]:
    """timm ignores letter case and puts 10 after 9. torchvision sorts as Python does."""
    first = next(iter(dataset.splits.values()))[0]
    are_sorted_by_name = isinstance(first.image, Path) and bool(first.class_name)
    timms = tuple(sorted(dataset.classes, key=natural_key)) if are_sorted_by_name else dataset.classes
    if order is None and timms != dataset.classes:
        warnings.warn(
            "The checkpoint does not name its classes, and timm and torchvision number these differently. "
            "Using torchvision's order; if timm trained the model, pass --class-order timm.",
            stacklevel=2,
        )
    return timms if order == "timm" else dataset.classes
