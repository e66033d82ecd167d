"""The work of a detector for one image, which must not depend on what it finds there."""

from typing import Any

from torch import Tensor, nn

from branchify.core.detectors import is_detector, is_two_stage
from branchify.nn.detector import Detector


def run_all_layers(model: nn.Module, image: Tensor) -> None:
    if is_detector(model):
        _at_full_load(model, image)
    else:
        model(image)


def _at_full_load(detector: Any, image: Tensor) -> None:
    """All its layers, on as many proposals and detections as its settings allow."""
    features = detector.backbone(detector.transform(list(image))[0].tensors)
    if isinstance(detector, Detector):
        return  # its head is in the branches
    maps = [features] if isinstance(features, Tensor) else list(features.values())
    if not is_two_stage(detector):
        detector.head(maps)
        return
    detector.rpn.head(maps)
    heads = detector.roi_heads
    for name in ("box", "mask", "keypoint"):
        if (pool := getattr(heads, f"{name}_roi_pool")) is not None:
            count = detector.rpn.post_nms_top_n() if name == "box" else heads.detections_per_img
            regions = maps[0].new_zeros(count, maps[0].shape[1], *pool.output_size)
            getattr(heads, f"{name}_predictor")(getattr(heads, f"{name}_head")(regions))
