"""Open whatever a user names as a trained model: a run's folder, a saved model or an ONNX file."""

import os

from torch import nn

from branchify._utils.checks import check_path
from branchify.engines.onnx_files import OnnxModel
from branchify.errors import BranchifyError
from branchify.files.run_files import RunFiles, model_file_of
from branchify.files.saving import load


def open_model(path: str | os.PathLike[str], source: nn.Module | None = None) -> nn.Module:
    """In eval mode, on the CPU, with its `ModelInfo`. `source` is as for `load`.

    A run's folder gives its calibrated predictor, if it has one.
    """
    file = model_file_of(path)
    if check_path(path).is_dir() and (calibrated := RunFiles(file.parent).predictor_file).exists():
        file = calibrated
    if file.suffix.lower() == ".onnx":
        return OnnxModel(file).eval()
    if file.suffix.lower() == ".pt2":
        raise BranchifyError(
            f"Opening {file} could run code in it. Give the run, the saved model or an ONNX file instead."
        )
    return load(file, source).eval()
