"""Which images a model has seen, as a set of short hashes from which no image can be recovered."""

import base64
import hashlib
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from branchify.core.batches import Batch
from branchify.errors import BranchifyError

# A million images take 5 MB, and a new image is mistaken for one of them once in a million times.
_BYTES = 5
_KEPT = (1 << 8 * _BYTES) - 1


@dataclass(frozen=True, repr=False)
class SeenImages:
    """Digests are the 64-bit ones of `data.digests`."""

    text: str = ""  # the sorted hashes in base64, which is what a file holds

    @classmethod
    def of(cls, digests: Iterable[int]) -> "SeenImages":
        rows = np.unique(_shortened(digests)).view(np.uint8).reshape(-1, 8)
        return cls(base64.b64encode(rows[:, :_BYTES].tobytes()).decode())

    def holds(self, digests: Iterable[int]) -> list[bool]:
        found: list[bool] = np.isin(_shortened(digests), self._hashes).tolist()
        return found

    def __len__(self) -> int:
        return len(self._hashes)

    def __repr__(self) -> str:
        return f"SeenImages({len(self):,})"

    @cached_property
    def _hashes(self) -> NDArray[np.uint64]:
        rows = np.frombuffer(base64.b64decode(self.text), np.uint8).reshape(-1, _BYTES)
        return np.pad(rows, ((0, 0), (0, 8 - _BYTES))).view("<u8")[:, 0]


def all_of(records: Iterable[SeenImages | None]) -> SeenImages | None:
    """What any of several models has seen. None if none of them keeps a record."""
    known = {record for record in records if record is not None}
    if len(known) <= 1:  # the snapshots of a run share one record, which may be of a million images
        return next(iter(known), None)
    return SeenImages.of(hashed for record in known for hashed in record._hashes.tolist())


def _shortened(digests: Iterable[int]) -> NDArray[np.uint64]:
    return np.fromiter((digest & _KEPT for digest in digests), "<u8")


def digests_of_inputs(inputs: Tensor) -> list[int]:
    """For a user's own batches, whose images are known only as the tensors that they became."""
    rows = inputs.detach().to("cpu", torch.float32).contiguous().numpy()
    return [int.from_bytes(hashlib.sha256(row).digest()[:8]) for row in rows]


def without_seen(batches: Iterable[Batch], chosen_by: SeenImages | None) -> Iterator[Batch]:
    """Leaves out the inputs that chose a model's weights or exits, and says how many. Copies count once."""
    kept, left_out = set[int](), 0
    for batch in batches:
        digests, rows = digests_of_inputs(batch.inputs), []
        is_seen = chosen_by.holds(digests) if chosen_by else [False] * len(digests)
        left_out += sum(is_seen)
        for row, digest in enumerate(digests):
            if not is_seen[row] and digest not in kept:
                kept.add(digest)
                rows.append(row)
        if len(rows) < len(digests):
            batch = Batch(batch.inputs[rows], None if batch.labels is None else batch.labels[rows])
        yield batch
    if left_out and not kept:
        raise BranchifyError(
            "These inputs chose the model's weights or exits, so what is fitted on them would be too "
            "hopeful. Divide the validation data, and give each step a part of its own."
        )
    if left_out:
        warnings.warn(
            f"{left_out:,} inputs chose the model's weights or exits, and are left out.", stacklevel=2
        )
