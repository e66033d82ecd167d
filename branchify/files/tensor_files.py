"""safetensors files with a checksum. The format has none, and reads a flipped bit as another value."""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialise
from torch import Tensor

from branchify.errors import BranchifyError, summarise

CHECKSUM_KEY = "branchify.checksum"
OF_EVERYTHING = "all:"  # without it, a checksum is of format 2 and covers the tensors' bytes alone


def with_checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    """The content of a file."""
    return serialise(tensors, metadata | {CHECKSUM_KEY: _checksum(tensors, tensors.__getitem__, metadata)})


def open_verified(path: Path) -> Any:
    """As `safe_open`, after reading every byte of a file that has a checksum."""
    require_utf8(path)
    try:
        opened = safe_open(path, framework="pt")
    except SafetensorError as error:
        raise BranchifyError(
            f"{path} is cut short or is not a safetensors file ({summarise(error)}). Copy it again."
        ) from error
    except OSError as error:
        raise BranchifyError(f"Cannot read {path} ({summarise(error)}). Check its permissions.") from error
    metadata = opened.metadata() or {}
    if (recorded := metadata.pop(CHECKSUM_KEY, None)) is not None:
        covered = metadata if recorded.startswith(OF_EVERYTHING) else None
        if recorded != _checksum(opened.keys(), opened.get_tensor, covered):
            raise BranchifyError(
                f"{path} does not match its checksum: it is damaged, or was altered. Copy it again. "
                "To change a model, load it, change it and save it."
            )
    return opened


def metadata_of(path: Path) -> dict[str, str]:
    """Unverified, and empty for any other kind of file. Opening the file reports what is wrong with it."""
    try:
        with safe_open(path, framework="pt") as opened:
            return opened.metadata() or {}
    except (SafetensorError, OSError, UnicodeError):
        return {}


def require_utf8(path: Path) -> None:
    try:
        str(path).encode()
    except UnicodeError:
        raise BranchifyError(
            f"{path} is not valid UTF-8, and safetensors opens no such path. Rename that file or folder."
        ) from None


def _checksum(
    keys: Iterable[str], tensor_at: Callable[[str], Tensor], metadata: Mapping[str, str] | None
) -> str:
    crc, layout = 0, []
    for key in sorted(keys):
        tensor = tensor_at(key)
        layout.append((key, str(tensor.dtype), tuple(tensor.shape)))
        if tensor.numel():
            # Unlike flatten(), this gives a single value the stride of 1 that a view of bytes needs.
            flat = tensor.detach().cpu().as_strided((tensor.numel(),), (1,))
            crc = zlib.crc32(flat.view(torch.uint8).numpy().data, crc)
    if metadata is None:
        return f"{crc:08x}"
    header = json.dumps([layout, sorted(metadata.items())]).encode()
    return f"{OF_EVERYTHING}{zlib.crc32(header, crc):08x}"
