"""What the members say about masks and numbers.

`member_probs` is (N, B, classes, *pixels), after softmax over the classes. With `multilabel`, or with a
single channel, it is after a sigmoid. Masks are large, so the arithmetic is in float32.
"""

from itertools import combinations
from math import log

import torch
from torch import Tensor

from branchify.core.answer import Answer
from branchify.errors import BranchifyError
from branchify.metrics._inputs import Values, are_probabilities, as_finite, require_several


def uncertainty_map(member_probs: Values, *, multilabel: bool = False) -> Tensor:
    """Each pixel's entropy of the members' mean probabilities in nats, (B, *pixels). Tags' entropies add."""
    members, are_tags = _mask_probabilities(member_probs, multilabel)
    mean = members.mean(0).clamp(0, 1)
    terms: Tensor = torch.special.entr(mean) + (torch.special.entr(1 - mean) if are_tags else 0)
    return terms.sum(1)


def pairwise_dice(member_probs: Values, *, multilabel: bool = False) -> Tensor:
    """Each image's Dice between two members' masks, as a mean over pairs, (B,). It is low for a failed mask.

    A pair's Dice is the mean over the classes that either member draws, and 1 if neither draws any.
    """
    members, are_tags = _mask_probabilities(member_probs, multilabel)
    flat = require_several(members).flatten(3)
    classes = torch.arange(flat.shape[2])[:, None]
    masks = flat > 0.5 if are_tags else flat.max(2, keepdim=True).indices == classes
    pairs = [mean_dice((a & b).sum(-1), a.sum(-1), b.sum(-1)) for a, b in combinations(masks, 2)]
    return torch.stack(pairs).mean(0)


def mean_dice(overlap: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """From (B, classes) counts of pixels, over the classes that either mask has. Two empty masks agree."""
    return (2 * overlap.double() / (first + second)).nanmean(-1).nan_to_num(1.0)


def spread(member_values: Values) -> Tensor:
    """The standard deviation of the members' numbers, with N - 1 as the divisor: (N, B, ...) to (B, ...)."""
    members = as_finite(member_values).double()
    if members.ndim < 2:
        raise BranchifyError(f"Expected values of shape (N, B, ...); got {tuple(members.shape)}.")
    return require_several(members).std(0)


def probabilities_and_uncertainty(answer: Answer, index: int) -> tuple[Tensor, Tensor]:
    """Of one image: (classes, H, W), and each pixel's entropy as a share of the largest possible."""
    probs = pixel_probabilities(answer.logits[index], 0)
    entropy = uncertainty_map(pixel_probabilities(answer.member_logits[:, index], 1)[:, None])[0]
    return probs, entropy.to(probs.device) / log(len(probs))


def pixel_probabilities(logits: Tensor, axis: int) -> Tensor:
    """A single logit becomes the background and the object."""
    both = torch.cat([torch.zeros_like(logits), logits], axis) if logits.shape[axis] == 1 else logits
    return both.float().softmax(axis)


def _mask_probabilities(values: Values, multilabel: bool) -> tuple[Tensor, bool]:
    members = as_finite(values).float()
    if members.ndim < 4:
        raise BranchifyError(
            f"Expected values of shape (N, B, classes, *pixels); got {tuple(members.shape)}."
        )
    are_tags = multilabel or members.shape[2] == 1
    if are_tags and not 0 <= members.min() <= members.max() <= 1:
        raise BranchifyError("Expected probabilities from 0 to 1. Pass logits.sigmoid().")
    if not are_tags and not are_probabilities(members.movedim(2, -1)):
        raise BranchifyError(
            "Expected probabilities that sum to 1 over the classes. Pass logits.softmax(2), "
            "or logits.sigmoid() with multilabel=True."
        )
    return members, are_tags
