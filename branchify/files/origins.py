"""The one place that says what a path or a name is, so that it means the same to every verb."""

import os
import re
from enum import Enum, auto
from pathlib import Path

from branchify._utils.checks import check_path
from branchify.errors import BranchifyError
from branchify.files.header import MODEL_KEY
from branchify.files.run_files import RunFiles
from branchify.files.tensor_files import metadata_of

CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
HUB_PREFIXES = ("hf-hub:", "hf_hub:")


class Origin(Enum):
    NAME = auto()  # of a library's model, or package.module:factory
    RUN = auto()
    SAVED_MODEL = auto()
    ONNX = auto()
    PROGRAM = auto()  # of torch.export
    CHECKPOINT = auto()  # weights without their network
    FOLDER = auto()  # any other


def origin_of(given: str | os.PathLike[str]) -> Origin:
    """Only a string can be a name. A file that is missing or damaged goes by its suffix."""
    path = check_path(given)
    suffix = path.suffix.lower()
    if RunFiles(path).settings_file.exists():
        return Origin.RUN
    if isinstance(given, str) and not path.is_file():
        looks_like_a_path = (
            "/" in given or os.sep in given or suffix in (*CHECKPOINT_SUFFIXES, ".onnx", ".pt2")
        )
        if given.startswith(HUB_PREFIXES) or is_on_the_hub(given) or not looks_like_a_path:
            return Origin.NAME
    if path.is_dir():
        return Origin.FOLDER
    metadata = metadata_of(path)
    if MODEL_KEY in metadata:
        return Origin.SAVED_MODEL
    if suffix in (".onnx", ".pt2"):
        return Origin.ONNX if suffix == ".onnx" else Origin.PROGRAM
    return Origin.CHECKPOINT if suffix in CHECKPOINT_SUFFIXES[1:] or metadata else Origin.SAVED_MODEL


def is_on_the_hub(name: str) -> bool:
    """`owner/model`, where no such folder as `owner` is here."""
    is_a_file = name.lower().endswith((*CHECKPOINT_SUFFIXES, ".onnx", ".pt2"))
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not is_a_file and not Path(name).parent.exists()


def saved_model_file(given: str | os.PathLike[str]) -> Path:
    """The file that `load` reads for a path. Any other kind is sent to the verb that takes it."""
    path = check_path(given)
    if not path.exists():
        raise BranchifyError(f"{path} does not exist. Give a saved model, or the folder that train wrote to.")
    origin = origin_of(path)
    if origin is Origin.RUN:
        return RunFiles(path).stands_for()
    if origin is not Origin.SAVED_MODEL:
        raise BranchifyError(f"{path} {_NOT_A_SAVED_MODEL[origin]}")
    return path


_NOT_A_SAVED_MODEL = {
    Origin.ONNX: "is an ONNX file, which only predict, evaluate and calibrate take. "
    "Give the run or the saved model that it was exported from.",
    Origin.PROGRAM: "is a .pt2 file, and opening it could run code in it. "
    "Give the run, the saved model or an ONNX file instead.",
    Origin.CHECKPOINT: "is a checkpoint: it has weights but no model, classes or preprocessing. Build the "
    "model and use its load_state_dict, or make it a run: train takes it as its checkpoint, and with "
    "0 epochs and 1 branch leaves it as it is.",
    Origin.FOLDER: "is a folder, and not a run of branchify train: it has no run.json. Give a run, or a "
    "saved model. Several checkpoints become one with branchify stack.",
}
