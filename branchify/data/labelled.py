"""A data set: its splits, its classes, and what the labels mean."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import PurePosixPath

from branchify.core.task import Task
from branchify.data.digests import digests_of
from branchify.data.division import has_copies, hold_out
from branchify.data.folders import FIRST_SUFFIXES, HEIC_SUFFIXES, UNSPLIT
from branchify.data.samples import Sample
from branchify.errors import BranchifyError, did_you_mean

_JOINED_MARK = "+copies"


@dataclass(frozen=True)
class LabelledData:
    classes: tuple[str, ...]  # a name for each output: classes, tags, or columns of numbers
    splits: dict[str, list[Sample]]
    was_divided: bool = False
    task: Task = field(default_factory=Task)
    labels_are_in_names: bool = True
    label_columns: tuple[str, ...] | None = None  # of a label file
    mask_values: tuple[int, ...] | None = None  # the pixel value of each class
    ignored_value: int | None = None  # the pixel value that the user called unlabelled
    # The copies of training images that were taken out of each split.
    copies: dict[str, list[Sample]] = field(default_factory=dict)
    # Whether copies are held out together. None until the data is divided, or matched with a run.
    joins_copies: bool | None = None
    split_is_untitled: bool = False  # it comes from a column such as is_valid, which earlier releases ignored

    @property
    def held_out(self) -> str:
        return "val" if "val" in self.splits else "test"

    @property
    def has_masks(self) -> bool:
        return any(samples[0].mask is not None for samples in self.splits.values() if samples)

    @property
    def left_out(self) -> dict[str, int]:
        return {split: len(samples) for split, samples in self.copies.items()}

    @cached_property
    def fingerprint(self) -> str:
        """Of the images' names, sizes and labels, so that it survives moving the folder.

        Marks at its end tell where earlier releases would have split the same images otherwise.
        """
        identity = Sample.identity if self.labels_are_in_names else Sample.identity_with_labels
        names = sorted(map(identity, chain(*self.splits.values(), *self.copies.values())))
        digest = hashlib.sha256("\0".join(names).encode(errors="replace")).hexdigest()[:16]
        return digest + "+flags" * self.split_is_untitled + _JOINED_MARK * bool(self.joins_copies)

    def matching(self, fingerprint: str | None) -> "LabelledData":
        """The data as the run with this fingerprint found it. If that run had other data, it is unchanged."""
        if not fingerprint or self.was_divided:
            return self
        now = replace(self, joins_copies=fingerprint.endswith(_JOINED_MARK))
        if now.fingerprint == fingerprint:
            return now
        return next((then for then in now._earlier_readings() if then.fingerprint == fingerprint), self)

    def for_training(self, fingerprint: str | None = None, needs_val: bool = False) -> "LabelledData":
        """With a "train" split, and another that has no copy of its images.

        About a tenth is held out if there is no other, or with `needs_val` if there is only "test".
        A run that is resumed gives its `fingerprint`, and gets the images that it began with.
        """
        data = self.matching(fingerprint)
        data._require_something_to_learn()
        if data.joins_copies is None:  # a run that has begun keeps its classes
            data._require_every_class_in_training()
        if len(data.splits) == 1 or (needs_val and "val" not in data.splits):
            data = data._without_copies()._divided()
        return data._without_copies()

    def _without_copies(self) -> "LabelledData":
        """Takes the copies of training images out of the other splits."""
        if "train" not in self.splits or len(self.splits) == 1:
            return self
        originals = dict(zip(digests_of(self.splits["train"]), self.splits["train"], strict=True))
        splits, copies = dict(self.splits), dict(self.copies)
        for split in [split for split in splits if split != "train"]:
            pairs = list(zip(splits[split], digests_of(splits[split]), strict=True))
            splits[split] = [sample for sample, digest in pairs if digest not in originals]
            if found := [sample for sample, digest in pairs if digest in originals]:
                copies[split] = copies.get(split, []) + found
            if not splits[split]:
                sample, digest = pairs[0]
                raise BranchifyError(
                    f"Every {split} image is a copy of a training image, as {sample.name} is of "
                    f"{originals[digest].name}. Give other images, or remove the {split} split."
                )
        return replace(self, splits=splits, copies=copies)

    def _divided(self) -> "LabelledData":
        samples = self.splits.get("train") or self.splits[UNSPLIT]
        joins_copies = has_copies(samples) if self.joins_copies is None else self.joins_copies
        held_out = hold_out(samples, joins_copies)
        train, val = ([s for s in samples if (s.name in held_out) == side] for side in (False, True))
        test = {"test": self.splits["test"]} if "test" in self.splits else {}
        splits = {"train": train, "val": val} | test
        return replace(self, splits=splits, was_divided=True, joins_copies=joins_copies)

    def _earlier_readings(self) -> Iterator["LabelledData"]:
        """Earlier releases knew fewer split columns, and fewer suffixes in class folders."""
        if self.split_is_untitled:
            together = sorted(chain(*self.splits.values()), key=lambda sample: sample.name)
            yield replace(self, splits={UNSPLIT: together}, split_is_untitled=False)
        for suffixes in (FIRST_SUFFIXES | HEIC_SUFFIXES, FIRST_SUFFIXES) if self.labels_are_in_names else ():
            splits = {
                split: kept
                for split, samples in self.splits.items()
                if (kept := [s for s in samples if PurePosixPath(s.name).suffix.lower() in suffixes])
            }
            found = {sample.class_name for sample in chain(*splits.values())}
            yield replace(self, splits=splits, classes=tuple(name for name in self.classes if name in found))

    def _require_something_to_learn(self) -> None:
        if self.task.kind == "multiclass" and len(self.classes) < 2:
            advice = (
                "Give the folder that holds the class folders, or a CSV file of labels."
                if self.labels_are_in_names
                else "Add images of another."
            )
            raise BranchifyError(f"The data has one class, {self.classes[0]!r}. {advice}")
        if "train" not in self.splits and UNSPLIT not in self.splits:
            missing = "train folder with classes" if self.labels_are_in_names else "train split"
            raise BranchifyError(f"The data has {' and '.join(self.splits)}, but no {missing}.")

    def _require_every_class_in_training(self) -> None:
        if "train" not in self.splits:
            return
        taught = {name for sample in self.splits["train"] for name in sample.classes_shown()}
        for sample in chain(*self.splits.values()):
            if untaught := sorted(set(sample.classes_shown()) - taught):
                raise BranchifyError(
                    f"No training image has the class {untaught[0]!r} of {sample.name}, so it cannot be "
                    f"learned.{did_you_mean(untaught[0], taught)} Rename it, add training images of it, or "
                    "remove its images."
                )
