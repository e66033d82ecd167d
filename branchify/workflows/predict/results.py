"""What `predict` gives."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from branchify._utils.pickling import stored

Estimate = float | dict[str, float]  # by name, if the model has several outputs


@stored
@dataclass(frozen=True)
class Prediction:
    """One image's result. A field is None if it does not apply to the model, or if there is an `error`."""

    image: str
    # A class, tags, numbers, or a mask of the image's size.
    prediction: str | tuple[str, ...] | Estimate | NDArray[np.uint8] | None = None
    confidence: float | None = None
    top: dict[str, float] | None = None  # the likeliest classes or tags, with their probabilities
    # From a calibrated model.
    accept: bool | None = None
    label_set: tuple[str, ...] | None = None
    novelty: float | None = None
    # Of numbers: the members' standard deviation.
    spread: Estimate | None = None
    # Of masks: how far the members disagree, and each pixel's entropy. Both run from 0 to 1.
    failure: float | None = None
    uncertainty: NDArray[np.float32] | None = None
    error: str | None = None
    known: bool | None = None  # from a calibrated model: False for an image unlike the validation data


@dataclass
class Summary:
    """What was written."""

    file: Path | None = None
    images: int = 0
    errors: int = 0  # images without a prediction
    # If the model is calibrated.
    accepted: int | None = None
    unknown: int | None = None

    def count(self, prediction: Prediction) -> None:
        self.images += 1
        self.errors += prediction.error is not None
        if prediction.accept is not None:
            self.accepted = (self.accepted or 0) + prediction.accept
        if prediction.known is not None:
            self.unknown = (self.unknown or 0) + (not prediction.known)
