"""The user's batches: checked, read once, and divided into inputs to fit on and inputs to test on."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import chain, islice

import torch
from torch import Tensor, nn

from branchify._utils.checks import InputSize
from branchify._utils.dry_run import RunFailed, dry_run
from branchify._utils.introspect import first_weight, spatial_rank
from branchify.core.batches import Batches, read_batches
from branchify.core.seen import digests_of_inputs
from branchify.errors import BranchifyError
from branchify.loop import progress_bar
from branchify.rewrite.trace.supported import require_cnn

LEAST_INPUTS = 8
MOST_INPUTS = 50_000  # so that a loader without an end is no trap
MOST_KEPT = 3000
_KEPT_BYTES = 640 * 2**20  # 1,100 images of 224 px


@dataclass(frozen=True)
class Sample:
    """Single inputs, in a random order."""

    fitted: list[Tensor]
    held_out: list[Tensor]
    is_generated: bool = False

    @classmethod
    def of(cls, inputs: list[Tensor], is_generated: bool = False) -> "Sample":
        held_out = max(len(inputs) // 10, min(len(inputs) // 4, 16))
        return cls(inputs[held_out:], inputs[:held_out], is_generated)


class Inputs:
    """Single inputs on the CPU, in the model's dtype."""

    def __init__(self, data: Batches, source: nn.Module, input_size: InputSize | None) -> None:
        require_cnn(source)
        self.dtype = first_weight(source).dtype
        self.least_axes = len(input_size) + 1 if input_size else spatial_rank(source) + 2
        checked = (self._checked(batch.inputs, number) for number, batch in enumerate(read_batches(data)))
        self._stream = _without_copies(islice((one for batch in checked for one in batch), MOST_INPUTS))
        self._first = list(islice(self._stream, LEAST_INPUTS))
        if len(self._first) < LEAST_INPUTS:
            used_up = " A generator is empty once it has been read." if isinstance(data, Iterator) else ""
            raise BranchifyError(
                f"A fit needs at least {LEAST_INPUTS} different inputs, and data gave {len(self._first)}."
                f"{used_up} Give it about 1,000, or leave data out."
            )
        self.example, dataset = self._first[0], getattr(data, "dataset", None)
        self._expected = min(len(dataset), MOST_INPUTS) if isinstance(dataset, Sized) else MOST_INPUTS
        try:
            dry_run(source, tuple(self.example.shape), lambda model, one: model(one))
        except RunFailed as failure:
            raise wrong_shape(self.example.shape, str(failure)) from failure.__cause__

    def sample(self) -> Sample:
        """Reads the rest. Of more than fit in memory it keeps an even sample, however they are sorted."""
        kept: list[Tensor] = []
        generator, size = random.Random(0), 0
        with progress_bar("Reading the inputs", self._expected) as count_one:
            for seen, one in enumerate(chain(self._first, self._stream), 1):
                if len(kept) < LEAST_INPUTS or (len(kept) < MOST_KEPT and size < _KEPT_BYTES):
                    kept.append(one)
                    size += one.nbytes
                elif (slot := generator.randrange(seen)) < len(kept):
                    size += one.nbytes - kept[slot].nbytes
                    kept[slot] = one
                count_one()
        generator.shuffle(kept)
        return Sample.of(kept)

    def _checked(self, inputs: Tensor, number: int) -> Tensor:
        if inputs.ndim < self.least_axes:
            raise BranchifyError(
                f"Batch {number} of data has shape {tuple(inputs.shape)}, and the model takes "
                f"{self.least_axes} axes with the batch first. Put single inputs in a DataLoader. If the "
                "shape is right, give it as input_size, without the batch."
            )
        if not inputs.is_floating_point():
            raise BranchifyError(
                f"Batch {number} of data holds {inputs.dtype} values. Give the floats that the model takes, "
                "scaled and normalised as in its training."
            )
        inputs = inputs.to("cpu", self.dtype)
        if not inputs.isfinite().all():
            raise BranchifyError(
                f"Batch {number} of data holds NaN or infinity as {self.dtype}. Remove those inputs."
            )
        return inputs


def _without_copies(inputs: Iterable[Tensor]) -> Iterator[Tensor]:
    """A held-out copy of a fitted input would make an early split look safe."""
    seen: set[int] = set()
    for one in inputs:
        if (digest := digests_of_inputs(one[None])[0]) not in seen:
            seen.add(digest)
            yield one.clone()


def wrong_shape(shape: torch.Size, failure: str) -> BranchifyError:
    return BranchifyError(
        f"The model does not run on inputs of shape {tuple(shape)} from data ({failure}). "
        "Give the inputs that it was trained on, channels first."
    )


def in_batches(inputs: Iterable[Tensor], values_a_batch: int, largest: int) -> Iterator[Tensor]:
    """Inputs of one shape go together."""
    by_shape = defaultdict(list)
    for one in inputs:
        by_shape[one.shape].append(one)
    for shape, alike in by_shape.items():
        size = min(max(1, values_a_batch // shape.numel()), largest)
        for start in range(0, len(alike), size):
            yield torch.stack(alike[start : start + size])
