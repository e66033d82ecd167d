"""Files that look like a model and that a command cannot take, with the command that can."""

from pathlib import Path

from branchify.errors import BranchifyError
from branchify.training.source import holds_model

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")


def is_checkpoint(path: Path) -> bool:
    return path.suffix.lower() in _CHECKPOINT_SUFFIXES and path.is_file() and not holds_model(path)


def refuse_checkpoints(*paths: Path | None) -> None:
    for path in filter(None, paths):
        if is_checkpoint(path):
            raise BranchifyError(
                f"{path} is a checkpoint, without the network, its classes or its preprocessing. Convert it: "
                f"branchify train MODEL --checkpoint {path} --data DIR --out RUN --epochs 0 --n 1"
            )


def refuse_onnx(path: Path | None) -> None:
    if path is not None and path.suffix.lower() == ".onnx":
        raise BranchifyError(
            f"{path} is an ONNX file, which only predict and evaluate take. "
            "Give the run or the saved model that it was exported from."
        )
