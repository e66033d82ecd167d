"""The arguments that name a trained model. A file of the wrong kind is sent to the command that takes it."""

from pathlib import Path

from torch import nn

from branchify.errors import BranchifyError
from branchify.workflows.train.source import holds_model
from branchify.zoo.by_name import build_for_counting, build_for_training

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")


def own_layers(spec: str | None) -> nn.Module | None:
    """What `--model` names, for `load`."""
    if not spec:
        return None
    try:
        return build_for_counting(spec, None, None)
    except BranchifyError:
        # `train` gives a factory its num_classes, so it may need one. Any will do: no weights are used.
        return build_for_training(spec, 2, None, pretrained=False)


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
