"""A detector as an ONNX graph. torchvision writes its detectors for torch's older, tracing exporter alone."""

import io
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.checks import InputSize
from branchify._utils.introspect import private_copy
from branchify.engines.capture import ordinary_modes, quietly
from branchify.engines.onnx_engines import OnnxRuntime
from branchify.errors import BranchifyError, summarise

_OPSET = 17
_NEAR = 0.01  # of an output's largest value
_MOST_UNMATCHED = 0.1  # rounding may swap boxes of nearly equal scores at a threshold, or in NMS


class _OneImage(nn.Module):
    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        found: dict[str, Tensor] = self.detector([image])[0]
        return found


def detector_as_onnx(detector: nn.Module, size: InputSize) -> tuple[bytes, float]:
    """The graph takes one `image` of this size. The number is its largest error, as `export` gives it."""
    model = _OneImage(private_copy(detector, "cpu").float()).eval()
    traced, tested = torch.rand(2, *size, generator=torch.Generator().manual_seed(0))
    with ordinary_modes(torch.device("cpu")), quietly():
        try:
            content = _graph(model, traced)
            found = OnnxRuntime(content)(tested)
            if not len(found[0]):  # a trained detector finds nothing in noise, which would prove nothing
                for module in (module for module in model.modules() if "score_thresh" in vars(module)):
                    vars(module)["score_thresh"] = 0.0
                found = OnnxRuntime(_graph(model, traced))(tested)
        except Exception as error:
            raise BranchifyError(
                f"torch's exporter cannot write this detector ({summarise(error)}). Export its backbone, or "
                "serve it in PyTorch with save and load."
            ) from error
        return content, _error(model(tested), found)


def _graph(model: nn.Module, image: Tensor) -> bytes:
    names, file = list(model(image)), io.BytesIO()
    options: dict[str, Any] = {"input_names": ["image"], "output_names": names, "opset_version": _OPSET}
    options["dynamic_axes"] = {name: {0: "detections"} for name in names}
    torch.onnx.export(model, (image,), file, dynamo=False, **options)  # type: ignore[arg-type]
    return file.getvalue()


def _error(expected: dict[str, Tensor], found: tuple[Tensor, ...]) -> float:
    """Each detection is compared with the file's nearest, since their order may differ."""
    pairs = list(zip(expected.values(), found, strict=True))
    counts = [len(side) for side in pairs[0]]
    if not any(counts):
        return 0.0
    gaps = torch.stack([_gaps(*pair) for pair in pairs]).amax(0).amin(1) if all(counts) else torch.ones(0)
    matched = gaps[gaps <= _NEAR]
    if len(matched) < (1 - _MOST_UNMATCHED) * max(counts):
        raise BranchifyError(
            f"The exported file gives {counts[1]} detections, and {len(matched)} of them are among the "
            f"model's {counts[0]}. Export its backbone, or serve it in PyTorch with save and load."
        )
    return matched.max().item()


def _gaps(ours: Tensor, theirs: Tensor) -> Tensor:
    """Between each of our rows and each of theirs. A mask is judged by its mean."""
    ours, theirs = (one.flatten(1).mean(1) if one.ndim > 3 else one for one in (ours, theirs))
    ours, theirs = (one.reshape(len(one), -1).double() for one in (ours, theirs))
    return torch.cdist(ours, theirs, p=torch.inf) / ours.abs().max().clamp_min(1e-3)
