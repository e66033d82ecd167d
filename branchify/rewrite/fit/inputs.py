"""The user's batches: checked, read once, and divided into inputs to fit on and inputs to test on."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from branchify._utils.checks import InputSize
from branchify._utils.dry_run import RunFailed, dry_run
from branchify._utils.introspect import first_weight, spatial_rank
from branchify.core.batches import Batch, read_batches
from branchify.errors import BranchifyError
from branchify.rewrite.trace.supported import require_cnn

LEAST_INPUTS = 8
MOST_INPUTS = 50_000  # so that a loader without an end is no trap
_MOST_HELD_OUT = 512
_HELD_OUT_BYTES = 2**26


class Inputs:
    """Single inputs on the CPU, in the model's dtype."""

    def __init__(self, data: object, source: nn.Module, input_size: InputSize | None) -> None:
        require_cnn(source)
        self.dtype = first_weight(source).dtype
        self.least_axes = len(input_size) + 1 if input_size else spatial_rank(source) + 2
        self.held_out: list[Tensor] = []
        self.seen = 0
        batches = _batches_in(data)
        checked = (self._checked(batch, number) for number, batch in enumerate(batches))
        self._stream = islice((one.clone() for batch in checked for one in batch), MOST_INPUTS)
        self._first = list(islice(self._stream, LEAST_INPUTS))
        if len(self._first) < LEAST_INPUTS:
            used_up = " A generator is empty once it has been read." if isinstance(data, Iterator) else ""
            raise BranchifyError(
                f'init="fit" needs at least {LEAST_INPUTS} inputs, and data gave {len(self._first)}.'
                f'{used_up} Give it about 1,000, or use init="inherit".'
            )
        self.example = self._first[0]
        try:
            dry_run(source, tuple(self.example.shape), lambda model, one: model(one))
        except RunFailed as failure:
            raise wrong_shape(self.example.shape, str(failure)) from failure.__cause__
        self.expected = _expected_count(batches)

    def to_fit(self) -> Iterator[Tensor]:
        """Those that are not held out. The others are an even sample, however the data is sorted."""
        room = min(_MOST_HELD_OUT, max(2, _HELD_OUT_BYTES // self.example.nbytes))
        generator = random.Random(0)
        for one in chain(self._first, self._stream):
            self.seen += 1
            if len(self.held_out) < min(room, max(self.seen // 10, min(self.seen // 4, 16))):
                self.held_out.append(one)
                continue
            if len(self.held_out) == room and (slot := generator.randrange(self.seen)) < room:
                one, self.held_out[slot] = self.held_out[slot], one
            yield one

    def _checked(self, batch: Any, number: int) -> Tensor:
        try:
            inputs = next(read_batches([batch]), Batch(torch.empty(0, *[1] * self.least_axes))).inputs
        except BranchifyError as error:
            raise BranchifyError(
                f"Batch {number} of data is a {type(batch).__name__} that holds no tensor of inputs. "
                "Give tensors, (inputs, labels) pairs, or dicts with a key such as 'image'."
            ) from error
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


def wrong_shape(shape: torch.Size, failure: str) -> BranchifyError:
    return BranchifyError(
        f"The model does not run on inputs of shape {tuple(shape)} from data ({failure}). "
        "Give the inputs that it was trained on, channels first."
    )


def _batches_in(data: object) -> Iterable[Any]:
    if isinstance(data, Tensor):
        return data.split(256) if data.ndim else [data]
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise BranchifyError("data is a Dataset, and must give batches. Put it in a DataLoader.")
    if not isinstance(data, Iterable) or isinstance(data, str | bytes | Mapping):
        raise BranchifyError(f"data must give batches, as a DataLoader does; got {type(data).__name__}.")
    return data


def _expected_count(batches: Iterable[Any]) -> int | None:
    """For the progress bar alone."""
    if isinstance(batches, list | tuple):
        count = sum(len(batch) for batch in batches if isinstance(batch, Tensor))
    else:
        dataset = getattr(batches, "dataset", None)
        count = len(dataset) if isinstance(dataset, Sized) else 0
    return min(count, MOST_INPUTS) or None


def in_rounds(inputs: Iterator[Tensor], values_a_round: int) -> Iterator[tuple[list[Tensor], bool]]:
    """Lists of about that many values, each with whether it is the last."""
    gathered: list[Tensor] = []
    values = 0
    for one in inputs:
        if gathered and values + one.numel() > values_a_round:
            yield gathered, False
            gathered, values = [], 0
        gathered.append(one)
        values += one.numel()
    yield gathered, True


def in_batches(inputs: Iterable[Tensor], values_a_batch: int) -> Iterator[Tensor]:
    """Inputs of one shape go together."""
    by_shape = defaultdict(list)
    for one in inputs:
        by_shape[one.shape].append(one)
    for shape, alike in by_shape.items():
        size = max(1, values_a_batch // shape.numel())
        for start in range(0, len(alike), size):
            yield torch.stack(alike[start : start + size])
