"""What a model returns: one tensor, or a tuple, list, dict or record of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from branchify.core.records import fields_of
from branchify.errors import BranchifyError

# Where Hugging Face's classifiers and torchvision's segmentation networks put their answer.
_MAIN_KEYS = ("logits", "out")


def main_output(output: Any) -> Tensor:
    """The tensor to score: the one named `logits` or `out`, else the first."""
    return output if isinstance(output, Tensor) else main_output(main_item(output))


def main_item(output: Any) -> Any:
    """The item of a tuple, dict or record that is, or holds, its main output."""
    if isinstance(output, Mapping) and output:
        return output[next((key for key in _MAIN_KEYS if key in output), next(iter(output)))]
    if hasattr(output, "logits"):
        return output.logits
    if held := fields_of(output):
        return main_item({name: item for name, item in held.items() if item is not None})
    if isinstance(output, tuple | list) and output:
        return output[0]
    raise BranchifyError(
        f"The model returns a {type(output).__name__}. Wrap it in a module that returns the logits."
    )


def with_batch_axis(output: Tensor, batch: int) -> Tensor:
    """Puts back the axes that a final `squeeze()` takes from a batch of one, or from a single logit.

    A conv on pooled features gives a map of one pixel, which becomes (B, classes) too.
    """
    if output.ndim < 2 or is_one_pixel(output.shape[2:]):
        return output.reshape(batch, -1)
    return output.unsqueeze(0) if batch == 1 and len(output) != 1 else output


def is_one_pixel(pixels: Sequence[int]) -> bool:
    return len(pixels) > 0 and all(length == 1 for length in pixels)


def as_rows(output: Tensor, classes: int) -> Tensor:
    """A classifier's output as (B, classes), whichever axes of length 1 it has."""
    if output.ndim > 2 and not is_one_pixel(output.shape[2:]):
        raise BranchifyError(
            f"On inputs of this size the model gives a map of shape {tuple(output.shape)}, and not one "
            "answer for each. Resize them to the size of the validation data."
        )
    return output.reshape(-1, classes)


def map_outputs(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    """The same structure, with `function` applied to each tensor."""
    return pytree.tree_map_only(Tensor, function, output)


def stack_members(outputs: Sequence[Any]) -> Any:
    """The structure that the members share, each tensor with a leading axis for the member."""

    def stacked(*alike: Any) -> Any:
        return torch.stack(alike) if isinstance(alike[0], Tensor) else alike[0]

    return pytree.tree_map(stacked, *outputs)
