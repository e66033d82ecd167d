"""Read a file of `torch.save` with torch's restricted unpickler, whatever else a trainer put in it.

Trainers store their options and callbacks beside the weights. Each class that the file names is swapped for
an empty stand-in, so nothing is imported and none of its code runs.
"""

import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from branchify.errors import BranchifyError

# A loss may be a NumPy scalar, so these are real.
_NUMPY: list[Any] = [
    np.dtype,
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["Float"] + "?SU"},
    *((np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
_NUMPY_NAMES = ("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
# Classes with lower-case names, which a pickle calls as it would a function.
_VALUES = (
    "collections.",
    "datetime.",
    "builtins.frozenset",
    "builtins.range",
    "builtins.slice",
    "builtins.bytes",
)


class _Record:
    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()  # the unpickler lets a file set both items and attributes of this


class _Opaque:
    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def unpickle(path: Path) -> Any:
    """On the CPU. The tensors may be mapped from the file: copy what you keep."""
    is_zip = zipfile.is_zipfile(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else ["argparse.Namespace"]
    stand_ins = [(_stand_in(name, path), name) for name in names if name not in _NUMPY_NAMES]
    allowed = torch.serialization.get_safe_globals()
    # Leaving the context removes its entries, even those that the user had added before.
    with (
        torch.serialization.safe_globals([item for item in _NUMPY + stand_ins if item not in allowed]),
        torch.sparse.check_sparse_tensor_invariants(),
    ):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)


def _stand_in(name: str, path: Path) -> Callable[..., Any]:
    def refuse(*_: Any) -> None:
        raise BranchifyError(
            f"{path} asks to call {name}, and loading never runs code. "
            "If you trust the file, load it yourself and save its state_dict alone."
        )

    if name.startswith(("numpy.", "functools.")):
        return _Opaque
    is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper() or name.startswith(_VALUES)
    return _Record if is_class else refuse
