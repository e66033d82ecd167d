"""Turn a segmentation model's outputs into masks that lie over the original images."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from branchify.core.answer import Answer
from branchify.data.masks import UNLABELLED, values_of
from branchify.data.pixels.resizing import margins_cut
from branchify.errors import BranchifyError
from branchify.metrics.members import pairwise_dice, pixel_probabilities, probabilities_and_uncertainty
from branchify.workflows.image_model import ImageModel


class Masks:
    def __init__(self, model: ImageModel) -> None:
        _require_one_class_a_pixel(model)
        self.preprocessing, self.names = model.preprocessing, model.names
        self.values = list(model.info.mask_values or values_of(self.names))
        if len(self.names) == 1:
            self.names, self.values = ("background", *self.names), [0, *self.values]

    def __call__(self, answer: Answer, sizes: Sequence[tuple[int, int]]) -> Iterator[dict[str, Any]]:
        """One image at a time, since a photo's mask may have millions of pixels."""
        for index, size in enumerate(sizes):
            probs, entropy = probabilities_and_uncertainty(answer, index)
            mask, uncertainty = self._over_the_image(probs, entropy, size)
            fields = {"prediction": mask.cpu().numpy(), "confidence": probs.amax(0).mean().item()}
            if answer.members is not None and len(answer.members) > 1:
                members = pixel_probabilities(answer.members[:, index], 1)[:, None]
                # One logit draws an object alone, so its background is no class to agree on.
                drawn = members[:, :, 1:] if answer.members.shape[2] == 1 else members
                fields["failure"] = 1 - pairwise_dice(drawn).item()
            yield fields | {"uncertainty": uncertainty.cpu().numpy()}

    def _over_the_image(self, probs: Tensor, entropy: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """What a crop hid from the model is unlabelled, and wholly uncertain."""
        margins, shape = margins_cut(self.preprocessing, size), size[::-1]

        def enlarged(plane: Tensor, edge: str = "replicate") -> Tensor:
            seen = F.interpolate(plane[None, None], self.preprocessing.input_size[1:], mode="bilinear")
            return F.interpolate(F.pad(seen, margins, edge), shape, mode="bilinear")[0, 0]

        mask, best = probs.new_zeros(shape, dtype=torch.uint8), probs.new_zeros(shape)
        # Class by class, to hold two planes and not all. One that is never above chance cannot win.
        for index in (probs.amax((1, 2)) >= 0.99 / len(probs)).nonzero()[:, 0].tolist():
            plane = enlarged(probs[index])
            mask.masked_fill_(plane > best, self.values[index])
            torch.maximum(best, plane, out=best)
        uncertainty = enlarged(entropy).clamp_(0, 1)
        if max(margins) > 0:
            hidden = enlarged(torch.ones_like(entropy), "constant") < 0.5
            mask[hidden], uncertainty[hidden] = 0 if UNLABELLED in self.values else UNLABELLED, 1
        return mask, uncertainty


def _require_one_class_a_pixel(model: ImageModel) -> None:
    _, outputs, *sides = model.example.logits.shape
    if model.task.kind == "regression":
        found = "a number for each pixel"
    elif model.task.kind == "multilabel" and outputs > 1:
        found = "masks that may overlap"
    elif len(sides) != 2 or outputs > UNLABELLED:
        found = f"outputs of shape {(outputs, *sides)}"
    else:
        return
    raise BranchifyError(
        f"predict writes masks with one of up to {UNLABELLED} classes for each pixel, and this model gives "
        f"{found}. Call it yourself, on inputs from branchify.preprocess."
    )
