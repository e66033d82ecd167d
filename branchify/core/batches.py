"""The one reader of users' batches, in the forms that data loaders give."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from branchify.errors import BranchifyError

Batches = Iterable[Any]

_INPUT_KEYS = ("image", "images", "img", "input", "inputs", "pixel_values", "x", "data")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")
_ROWS_OF_A_TENSOR = 256  # that go in one batch, where the data is a single tensor


class Batch(NamedTuple):
    inputs: Tensor
    labels: Tensor | None = None  # on the CPU
    names: Sequence[str] | None = None  # of the images, for messages

    def required_labels(self) -> Tensor:
        if self.labels is None:
            raise BranchifyError(
                "A batch must be (inputs, labels) as tensors, or a dict with one of the keys "
                f"{', '.join(_LABEL_KEYS)}."
            )
        return self.labels


def read_batches(data: Batches) -> Iterator[Batch]:
    """From tensors, (inputs, labels) pairs or dicts. Batches that a filter emptied are left out."""
    batches = (_as_batch(item, number) for number, item in enumerate(_items_in(data)))
    return (batch for batch in batches if batch.inputs.numel())


def read_inputs(data: Batches) -> Iterator[Tensor | list[Tensor]]:
    """As `read_batches`, or lists of images of any size, with or without targets, as detectors take them."""
    for number, item in enumerate(_items_in(data)):
        is_pair = isinstance(item, list | tuple) and item and isinstance(item[0], list | tuple)
        images = item[0] if is_pair else item
        is_list = isinstance(images, list | tuple) and all(getattr(one, "ndim", 0) == 3 for one in images)
        batch = list(images) if is_list else _as_batch(item, number).inputs
        if len(batch):
            yield batch


def first_and_all(data: Batches) -> tuple[Batch, Iterator[Batch]]:
    """A look at the first batch that does not use it up."""
    batches = read_batches(data)
    if (first := next(batches, None)) is None:
        used_up = " A generator is empty once it has been read." * isinstance(data, Iterator)
        raise BranchifyError(
            f"The data gave no batches.{used_up} Pass a DataLoader or a list that is not empty."
        )
    return first, chain([first], batches)


def repeatable(data: Batches) -> Batches:
    """A generator is kept in memory, since it would be empty on the second pass."""
    items = _items_in(data)
    return list(items) if hasattr(items, "__next__") else items


def class_indices(labels: Tensor, count: int, classes: int) -> Tensor:
    """As (count,) integers. A column, and whole numbers held as floats, are how one logit is labelled."""
    flat = labels.reshape(-1)
    are_whole = len(labels) == len(flat) == count and bool((flat == flat.long()).all())
    if not are_whole or ((flat.long() < 0) | (flat.long() >= classes)).any():
        raise BranchifyError(f"The labels must be class indices from 0 to {classes - 1}, one for each input.")
    return flat.long()


def _items_in(data: object) -> Batches:
    if isinstance(data, Tensor):
        return data.split(_ROWS_OF_A_TENSOR) if data.ndim else [data]
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise BranchifyError("Expected batches; got a Dataset. Put it in a DataLoader.")
    if not isinstance(data, Iterable) or isinstance(data, str | bytes | Mapping):
        raise BranchifyError(f"Expected batches, such as a DataLoader; got {type(data).__name__}.")
    return data


def _as_batch(item: Any, number: int) -> Batch:
    if isinstance(item, Batch):
        return item
    inputs = _part([item] if isinstance(item, Tensor) else item, 0, _INPUT_KEYS)
    if inputs is None:
        raise BranchifyError(
            f"Batch {number} is a {type(item).__name__} that holds no tensor of inputs. A batch must be a "
            f"tensor, (inputs, labels), or a dict with one of the keys {', '.join(_INPUT_KEYS)}."
        )
    if not inputs.isfinite().all():
        raise BranchifyError(f"Batch {number} holds NaN or infinity. Check the inputs' preprocessing.")
    labels = _part(item, 1, _LABEL_KEYS)
    # squeeze() leaves no axis to the labels of a batch of one.
    return Batch(inputs, None if labels is None else labels.cpu().reshape(labels.shape or (1,)))


def _part(item: Any, position: int, keys: tuple[str, ...]) -> Tensor | None:
    part = None
    if isinstance(item, Mapping):
        part = next((item[key] for key in keys if key in item), None)
    elif isinstance(item, list | tuple) and len(item) > position:
        part = item[position]
    # A subclass, such as MONAI's, would carry its own indexing into all that is computed from it.
    return part.as_subclass(Tensor).detach() if isinstance(part, Tensor) else None
