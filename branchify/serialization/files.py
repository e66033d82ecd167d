"""Save a model as one safetensors file, and load it again."""

import json
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialise
from torch import Tensor, nn

from branchify._utils.atomic import write_atomically
from branchify._utils.checks import check_path
from branchify._utils.introspect import unwrap
from branchify.errors import BranchifyError, summarise
from branchify.serialization.modules import Reader, Writer
from branchify.serialization.names import NeedsSource

FORMAT_VERSION = 1
_VERSION_KEY, _MODEL_KEY = "branchify.format_version", "branchify.model"


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model's structure and weights to one safetensors file.

    The file appears whole or not at all: if saving fails, an earlier file at `path` is left as it was.
    """
    write_atomically(check_path(path), to_bytes(model))


def to_bytes(
    model: nn.Module, tensors: dict[str, Tensor] | None = None, notes: dict[str, str] | None = None
) -> bytes:
    """A file's content. It may carry further tensors and metadata, which `load` ignores."""
    writer = Writer()
    record = writer.module(unwrap(model))
    metadata = {_VERSION_KEY: str(FORMAT_VERSION), _MODEL_KEY: json.dumps(record, separators=(",", ":"))}
    return serialise((tensors or {}) | writer.tensors, (notes or {}) | metadata)


def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """Restore what `save` wrote, on the CPU and in the mode it was saved in. No code in the file runs.

    Args:
        path: A file written by `save`.
        model: The source model, needed only if the file holds layers or functions of your own. Its weights
            are not used, and it is not changed.
    """
    source, file = None if model is None else unwrap(model), check_path(path)
    description, tensors = _read(file)
    try:
        return Reader(tensors, source).module(json.loads(description))
    except NeedsSource as missing:
        advice = (
            "Pass the model it was made from" if source is None else "Pass the very model it was made from"
        )
        raise BranchifyError(
            f"{file} needs {missing}, which is not in the installed torch, timm or torchvision. "
            f"{advice}: branchify.load(path, model=source)."
        ) from None
    except Exception as error:
        raise BranchifyError(
            f"{file} has a damaged or altered description of its model ({summarise(error)}). Save it again."
        ) from error


def _read(path: Path) -> tuple[str, dict[str, Tensor]]:
    if not path.is_file():
        raise BranchifyError(f"{path} is not a file. Give the path that branchify.save wrote to.")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get(_VERSION_KEY))
            # Copied, so that the model does not change when the file does.
            return metadata.get(_MODEL_KEY, ""), {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise BranchifyError(
            f"{path} is cut short or is not a safetensors file ({summarise(error)}). "
            "Copy it again; for a checkpoint of torch.save, build the model and use its load_state_dict."
        ) from error
    except OSError as error:
        raise BranchifyError(f"Cannot read {path} ({summarise(error)}). Check its permissions.") from error


def _check_version(path: Path, version: str | None) -> None:
    if version is None:
        raise BranchifyError(
            f"{path} was not written by branchify.save: it has weights but no model. "
            "Build the model and use its load_state_dict."
        )
    if version != str(FORMAT_VERSION):
        raise BranchifyError(
            f"{path} has format version {version!r}, and this branchify reads version {FORMAT_VERSION}. "
            "Update your clone of branchify and install it again."
        )
