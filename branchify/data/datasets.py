"""A `--data` argument as labelled splits: a folder, or one of torchvision's data sets."""

import hashlib
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torchvision
from numpy.typing import NDArray

from branchify._utils.checks import check_path
from branchify.data.folders import UNSPLIT, Classes, name_key, scan
from branchify.errors import BranchifyError, summarise

BUILT_IN = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion-mnist": "FashionMNIST"}
HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Sample:
    name: str  # a path inside the data folder, or a position in a built-in set
    class_name: str
    image: Path | NDArray[Any]

    def identity(self) -> str:
        is_file = isinstance(self.image, Path) and self.image.exists()
        return f"{name_key(self.name)}:{self.image.stat().st_size if is_file else 0}"  # type: ignore[union-attr]


@dataclass(frozen=True)
class LabelledData:
    classes: tuple[str, ...]
    splits: dict[str, list[Sample]]
    was_divided: bool = False

    @property
    def held_out(self) -> str:
        return "val" if "val" in self.splits else "test"

    @cached_property
    def fingerprint(self) -> str:
        """Of the images' names and sizes, so that it survives moving the folder."""
        names = sorted(sample.identity() for samples in self.splits.values() for sample in samples)
        return hashlib.sha256("\0".join(names).encode(errors="replace")).hexdigest()[:16]

    def for_training(self) -> "LabelledData":
        """With a "train" split and another. If there is no other, a tenth of each class is held out."""
        if len(self.classes) < 2:
            raise BranchifyError(
                f"The data has one class, {self.classes[0]!r}. Give the folder that holds the class folders."
            )
        samples = self.splits.get("train") or self.splits.get(UNSPLIT)
        if samples is None:
            raise BranchifyError(
                f"The data has {' and '.join(self.splits)}, but no train folder with classes."
            )
        if untaught := sorted(set(self.classes) - {sample.class_name for sample in samples}):
            warnings.warn(
                f"No training images for {', '.join(untaught)}: they cannot be learned.", stacklevel=3
            )
        if len(self.splits) > 1:
            return self
        held_out = _hold_out(samples)
        if not held_out:
            raise BranchifyError("Each class has one image, which leaves none to validate on. Add more.")
        train, val = ([s for s in samples if (s.name in held_out) == side] for side in (False, True))
        return replace(self, splits={"train": train, "val": val}, was_divided=True)


def locate(data: str | os.PathLike[str]) -> str:
    """A built-in set's name, or an absolute path."""
    root = check_path(data)
    return str(data).lower() if str(data).lower() in BUILT_IN and not root.is_dir() else str(root.absolute())


def open_dataset(data: str | os.PathLike[str]) -> LabelledData:
    if (name := locate(data)) in BUILT_IN:
        return _built_in(name)
    root = check_path(data)
    splits = scan(root)
    # The training split's spelling of a class wins.
    ordered = sorted(splits, key=lambda split: split == "train")
    spelling = {name_key(name): name for split in ordered for name in splits[split]}
    return LabelledData(
        tuple(sorted(spelling.values())),
        {split: _samples(root, classes, spelling) for split, classes in splits.items()},
    )


def _samples(root: Path, classes: Classes, spelling: dict[str, str]) -> list[Sample]:
    return [
        Sample(path.relative_to(root).as_posix(), spelling[name_key(name)], path)
        for name, paths in classes.items()
        for path in paths
    ]


def _hold_out(samples: Sequence[Sample]) -> set[str]:
    """By a hash of the name, so that every process and every later evaluation finds the same images."""
    names: dict[str, list[str]] = {}
    for sample in samples:
        names.setdefault(sample.class_name, []).append(sample.name)
    held_out = set()
    for members in names.values():
        members.sort(key=lambda name: hashlib.sha256(name_key(name).encode(errors="replace")).digest())
        held_out.update(members[: max(round(HELD_OUT_SHARE * len(members)), len(members) > 1)])
    return held_out


def _built_in(name: str) -> LabelledData:
    cache = Path(torch.hub.get_dir(), "datasets")
    try:
        with redirect_stdout(sys.stderr):
            parts = {
                split: getattr(torchvision.datasets, BUILT_IN[name])(cache, split == "train", download=True)
                for split in ("train", "test")
            }
    except (OSError, RuntimeError) as error:
        raise BranchifyError(
            f"Cannot get {name} ({summarise(error)}). "
            f"Check the network, or put torchvision's files in {cache}."
        ) from error
    classes = tuple(parts["train"].classes)
    splits = {
        split: [
            Sample(f"{name}/{split}/{index}", classes[label], pixels)
            for index, (pixels, label) in enumerate(
                zip(torch.as_tensor(part.data).numpy(), part.targets, strict=True)
            )
        ]
        for split, part in parts.items()
    }
    return LabelledData(classes, splits)
