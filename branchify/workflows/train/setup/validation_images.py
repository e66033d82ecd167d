"""The images that a run is scored on: those that neither it, its start nor its teacher has seen."""

from collections.abc import Sequence
from dataclasses import dataclass

from branchify.core.info import ModelInfo
from branchify.data.digests import digests_of
from branchify.data.labelled import LabelledData
from branchify.data.samples import Sample
from branchify.errors import BranchifyError
from branchify.workflows.held_out import unseen_by


@dataclass(frozen=True)
class ValidationImages:
    split: str
    samples: list[Sample]
    left_out: int  # copies of training images, and images that the start or the teacher has seen
    may_be_learned: bool  # by weights that keep no record

    @property
    def may_choose(self) -> bool:
        """Whether they may choose an epoch or a snapshot. Test images never do."""
        return self.split == "val"

    @property
    def title(self) -> str:
        return "perhaps learned before" if self.may_be_learned else self.split


def validation_images(
    dataset: LabelledData, trained: Sequence[ModelInfo], said_unseen: bool, must_choose: bool
) -> ValidationImages:
    """`trained` describes each trained model that the run owes something to."""
    has_no_record = not all(_knows_what_it_saw_of(dataset, info) for info in trained)
    for split in ("val",) if must_choose else ("val", "test"):
        if split in dataset.splits and (samples := unseen_by(trained, dataset, split)):
            left_out = len(dataset.splits[split]) - len(samples) + dataset.left_out.get(split, 0)
            was_held_out_now = dataset.was_divided and split == "val"
            is_in_doubt = was_held_out_now and has_no_record and not said_unseen
            return ValidationImages(split, samples, left_out, is_in_doubt)
    raise BranchifyError(
        "No image is left to validate on: the start or the teacher was trained on them, or their labels "
        "chose its epoch or weights. Give data with a val split of images that it has not seen."
    )


def _knows_what_it_saw_of(dataset: LabelledData, info: ModelInfo) -> bool:
    """A run on this very data has settled that, even if it began from weights without a record."""
    if info.records_all_it_learned or info.held_out_from == dataset.fingerprint:
        return True
    return info.learned_from is not None and any(info.learned_from.holds(digests_of(dataset.splits["train"])))
