"""ONNX Runtime and OpenVINO report their use to their makers by default. These import them with that off."""

import os
from typing import Any

from branchify.errors import missing_extra


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise missing_extra("ONNX Runtime", "onnx") from error
    onnxruntime.disable_telemetry_events()  # the variable comes too late if the program imported it first
    return onnxruntime


def import_openvino() -> Any:
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    try:
        import openvino
    except ImportError as error:
        raise missing_extra("OpenVINO", "openvino") from error
    return openvino
