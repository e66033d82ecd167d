"""Which held-out samples fit and choose, and which score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress

import torch
from torch import Tensor

from branchify.core.batches import Batch, Batches, first_and_all
from branchify.core.seen import SeenImages, digests_of_inputs


@dataclass(frozen=True)
class HeldOutBatches:
    """`chooses` marks those of the first samples that fit and choose. All others score."""

    parts: Sequence[Batches]
    chooses: Tensor
    chosen_by: SeenImages | None

    def __iter__(self) -> Iterator[Batch]:
        return chain.from_iterable(first_and_all(part)[1] for part in self.parts)


def every_second(keys: Sequence[object], classes: Sequence[object]) -> list[bool]:
    """Marks half of each class. Samples with one key, such as copies or a patient's, stay together."""
    first_class = dict(zip(keys[::-1], map(str, classes[::-1]), strict=True))
    marked = set(sorted(dict.fromkeys(keys), key=first_class.__getitem__)[::2])
    return [key in marked for key in keys]


def divided(val: Batches, test: Batches | None, chose_members: SeenImages) -> HeldOutBatches:
    """Without `test`, half of `val` scores, less any inputs that chose a member."""
    digests: list[int] = []
    classes: list[object] = []
    for batch in first_and_all(val)[1]:
        labels, count = batch.required_labels(), len(batch.inputs)
        digests += digests_of_inputs(batch.inputs)
        classes += labels.flatten().tolist() if labels.numel() == count else [None] * count
    chooses = torch.ones(len(digests), dtype=torch.bool)
    if test is None:
        chooses = torch.tensor(every_second(digests, classes)) | torch.tensor(chose_members.holds(digests))
    chosen_by = SeenImages.of(compress(digests, chooses.tolist()))
    return HeldOutBatches([val] if test is None else [val, test], chooses, chosen_by)
