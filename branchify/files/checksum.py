"""A checksum of a file's tensors. safetensors has none, and reads a flipped bit as another weight."""

import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_KEY = "branchify.checksum"


def checksum_entry(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """To add to the metadata of a file that holds these tensors."""
    return {_KEY: _checksum(tensors, tensors.__getitem__)}


def warn_if_changed(path: Path, opened: Any) -> None:
    """Not an error, since a program may edit a file's tensors and keep its metadata."""
    recorded = (opened.metadata() or {}).get(_KEY)
    if recorded is not None and recorded != _checksum(opened.keys(), opened.get_tensor):
        warnings.warn(
            f"The weights in {path} do not match their checksum. Unless you edited them, the file is "
            "damaged: copy it again.",
            stacklevel=3,
        )


def _checksum(keys: Iterable[str], tensor_at: Callable[[str], Tensor]) -> str:
    crc = 0
    for tensor in map(tensor_at, sorted(keys)):
        if tensor.numel():
            # Unlike flatten(), this gives a single value the stride of 1 that a view of bytes needs.
            flat = tensor.detach().cpu().as_strided((tensor.numel(),), (1,))
            crc = zlib.crc32(flat.view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
