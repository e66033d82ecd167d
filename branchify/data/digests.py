"""A number for each image's content, by which copies are known whatever their names and formats."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from branchify.data.pixels.decoding import decode, opened, reading
from branchify.data.pixels.deep_pixels import deep_pixels
from branchify.data.samples import Sample
from branchify.data.threads import map_ahead, usual_threads
from branchify.errors import BranchifyError

_CHUNK = 32
_KEPT_AS = "_digest"  # on the sample, as a cached property would be; before Python 3.12 those take a lock


def digests_of(samples: Sequence[Sample]) -> list[int]:
    """Each sample is decoded for this only once."""
    new = [sample for sample in samples if _KEPT_AS not in vars(sample)]
    chunks = (new[start : start + _CHUNK] for start in range(0, len(new), _CHUNK))
    for _ in map_ahead(_keep_digests, chunks, usual_threads() if len(new) > _CHUNK else 0):
        pass
    return [vars(sample)[_KEPT_AS] for sample in samples]


def _keep_digests(samples: Sequence[Sample]) -> None:
    for sample in samples:
        vars(sample)[_KEPT_AS] = digest_of(sample.image)


def digest_of(image: Path | Image.Image | NDArray[Any]) -> int:
    """The first 64 bits, unsigned, of the SHA-256 of the upright pixels.

    Models store these numbers, so the way they are computed must never change.
    """
    if not isinstance(image, Path):
        with reading("in memory"):
            return _of_pixels(image if isinstance(image, Image.Image) else Image.fromarray(image))
    try:
        with opened(image) as file:
            return _of_pixels(file)
    except BranchifyError:
        # It is a copy of nothing. Whoever decodes it for a model gives the message.
        return _hashed(b"unreadable", os.fsencode(image.absolute()))


def _of_pixels(image: Image.Image) -> int:
    if (values := deep_pixels(image)) is not None:
        return _hashed(f"deep {values.shape}".encode(), values.astype("<f8").tobytes())
    plain = decode(image, channels=3)
    return _hashed(f"rgb {plain.size}".encode(), plain.tobytes())


def _hashed(kind: bytes, content: bytes) -> int:
    hasher = hashlib.sha256(kind)
    hasher.update(content)
    return int.from_bytes(hasher.digest()[:8], "big")
