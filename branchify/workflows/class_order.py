"""Which class each output stands for, in a model that does not name them."""

from pathlib import Path

from timm.utils import natural_key

from branchify.data.labelled import LabelledData
from branchify.errors import BranchifyError

CLASS_ORDERS = ("torchvision", "timm")


def classes_as_numbered(dataset: LabelledData, order: str | None) -> tuple[str, ...]:
    """timm ignores letter case and puts 10 after 9. torchvision sorts as Python does."""
    first = next(iter(dataset.splits.values()))[0]
    are_sorted_by_name = isinstance(first.image, Path) and bool(first.class_name)
    timms = tuple(sorted(dataset.classes, key=natural_key)) if are_sorted_by_name else dataset.classes
    if order is None and timms != dataset.classes:
        ours, theirs = next(pair for pair in zip(dataset.classes, timms, strict=True) if pair[0] != pair[1])
        raise BranchifyError(
            f"The model does not name its classes, and their order is in doubt: torchvision puts {ours!r} "
            f"before {theirs!r}, and timm after. Pass class_order='torchvision' or class_order='timm'."
        )
    return timms if order == "timm" else dataset.classes
