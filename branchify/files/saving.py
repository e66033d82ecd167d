"""Save a model as one safetensors file, and load it again."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn

from branchify._utils.atomic import write_atomically
from branchify._utils.checks import check_path
from branchify._utils.introspect import unwrap
from branchify.core.info import note_libraries, note_weights
from branchify.errors import BranchifyError, summarise
from branchify.files.header import OtherFormat, library_changes, read_header, write_header
from branchify.files.hooks import require_only_watching
from branchify.files.limits import TooLarge
from branchify.files.modules import Reader, Writer
from branchify.files.names import NeedsSource
from branchify.files.origins import saved_model_file
from branchify.files.programs import NotAllowed
from branchify.files.tensor_files import open_verified, require_utf8, with_checksum


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model's structure and weights to one safetensors file.

    The file appears whole or not at all: if saving fails, an earlier file at `path` is left as it was.
    """
    require_utf8(file := check_path(path))
    write_atomically(file, to_bytes(model))


def to_bytes(
    model: nn.Module, tensors: dict[str, Tensor] | None = None, notes: dict[str, str] | None = None
) -> bytes:
    """A file's content. It may carry further tensors and metadata, which `load` ignores."""
    writer = Writer()
    try:
        metadata = write_header(writer.module(unwrap(model)))
    except TooLarge as error:
        raise BranchifyError(f"The model {error}. Save its state_dict, or its members one by one.") from None
    require_only_watching(unwrap(model))
    return with_checksum((tensors or {}) | writer.tensors, (notes or {}) | metadata)


def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """Restore what `save` wrote, on the CPU and in the mode it was saved in. No code in the file runs.

    Args:
        path: A file written by `save`, or a run's folder, which gives its predictor if it has one.
        model: The source model, needed only if the file holds layers or functions of your own. Its weights
            are not used, and it is not changed.
    """
    source, file = None if model is None else unwrap(model), saved_model_file(path)
    with open_verified(file) as opened:
        metadata = opened.metadata() or {}
        with _explained(file, metadata, source):
            header = read_header(file, metadata)
            # Copied, so that the model does not change when the file does.
            reader = Reader(lambda key: opened.get_tensor(key).clone(), source)
            loaded = note_libraries(reader.module(header.model), header.libraries)
    return note_weights(loaded)


@contextmanager
def _explained(file: Path, metadata: dict[str, str], source: nn.Module | None) -> Iterator[None]:
    """Whatever goes wrong with a file's description reaches the user as a BranchifyError that names it."""
    try:
        yield
    except OtherFormat:
        raise
    except NeedsSource as missing:
        which = "the model" if source is None else "the very model"
        raise BranchifyError(
            f"{file} needs {missing}, which is neither data nor a layer of torch, timm or torchvision that "
            f"branchify knows. Pass {which} it was made from as model=."
            f"{library_changes(metadata)}"
        ) from None
    except TooLarge as error:
        raise BranchifyError(f"{file} {error}. It was altered: save it again.") from None
    except NotAllowed as error:
        raise BranchifyError(
            f"{file} is refused, and nothing in it was run: {error}. Get it from a source that you trust."
            f"{library_changes(metadata)}"
        ) from None
    except BranchifyError as error:
        raise BranchifyError(f"{file} cannot be loaded. {error}") from error
    except Exception as error:
        raise BranchifyError(
            f"{file} has a damaged or altered description of its model ({summarise(error)}). Save it again."
            f"{library_changes(metadata)}"
        ) from error
