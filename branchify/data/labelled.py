"""A data set: its splits, its classes, and what the labels mean."""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from branchify.core.task import Task
from branchify.data.division import copies_between, hold_out
from branchify.data.folders import UNSPLIT
from branchify.data.samples import Sample
from branchify.errors import BranchifyError


@dataclass(frozen=True)
class LabelledData:
    classes: tuple[str, ...]  # a name for each output: classes, tags, or columns of numbers
    splits: dict[str, list[Sample]]
    was_divided: bool = False
    task: Task = field(default_factory=Task)
    labels_are_in_names: bool = True
    label_columns: tuple[str, ...] | None = None  # of a label file
    mask_values: tuple[int, ...] | None = None  # the pixel value of each class
    # Reads the same folder by the rules of version 0.1.0.
    first_reading: Callable[[], "LabelledData | None"] | None = field(default=None, compare=False, repr=False)

    @property
    def held_out(self) -> str:
        return "val" if "val" in self.splits else "test"

    @property
    def has_masks(self) -> bool:
        return any(samples[0].mask is not None for samples in self.splits.values() if samples)

    @cached_property
    def fingerprint(self) -> str:
        """Of the images' names, sizes and labels, so that it survives moving the folder."""
        identity = Sample.identity if self.labels_are_in_names else Sample.identity_with_labels
        names = sorted(identity(sample) for samples in self.splits.values() for sample in samples)
        return hashlib.sha256("\0".join(names).encode(errors="replace")).hexdigest()[:16]

    def matching(self, fingerprint: str | None) -> "LabelledData":
        """The data as the run with this fingerprint saw it, if version 0.1.0 found other files here."""
        if not fingerprint or fingerprint == self.fingerprint or self.first_reading is None:
            return self
        earlier = self.first_reading()
        if earlier is None or earlier.fingerprint != fingerprint:
            return self
        return earlier.for_training() if self.was_divided else earlier

    def for_training(self) -> "LabelledData":
        """With a "train" split and another. If there is no other, about a tenth is held out."""
        samples = self._training_samples()
        divided = self
        if len(self.splits) == 1:
            held_out = hold_out(samples)
            train, val = ([s for s in samples if (s.name in held_out) == side] for side in (False, True))
            divided = replace(self, splits={"train": train, "val": val}, was_divided=True)
        if self.task.kind != "regression" and not self.has_masks:
            taught = {name for sample in divided.splits["train"] for name in sample.taught()}
            if untaught := sorted(set(self.classes) - taught):
                warnings.warn(
                    f"No training images for {', '.join(untaught)}: they cannot be learned.", stacklevel=3
                )
        for split in divided.splits:
            divided.warn_of_copies(split)
        return divided

    def warn_of_copies(self, split: str) -> None:
        """Says so if some of this split's files are training images under other names."""
        if split == "train" or "train" not in self.splits:
            return
        if copies := copies_between(self.splits[split], self.splits["train"]):
            copy, original = copies[0]
            warnings.warn(
                f"{len(copies)} of the {len(self.splits[split])} {split} images are identical to training "
                f"images ({copy.name} is a copy of {original.name}), so the scores on them are too high. "
                "Remove the copies.",
                stacklevel=3,
            )

    def _training_samples(self) -> list[Sample]:
        if self.task.kind == "multiclass" and len(self.classes) < 2:
            advice = (
                "Give the folder that holds the class folders."
                if self.labels_are_in_names
                else "Add images of another."
            )
            raise BranchifyError(f"The data has one class, {self.classes[0]!r}. {advice}")
        samples = self.splits.get("train") or self.splits.get(UNSPLIT)
        if samples is None:
            missing = "train folder with classes" if self.labels_are_in_names else "train split"
            raise BranchifyError(f"The data has {' and '.join(self.splits)}, but no {missing}.")
        return samples
