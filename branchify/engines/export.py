"""`branchify.export`: a model as an ONNX or torch.export file, checked before it is written."""

import io
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.atomic import write_atomically
from branchify._utils.checks import InputSize, check_input_size, check_path
from branchify._utils.introspect import format_size, private_copy
from branchify.core.answer import without_thresholds
from branchify.core.batches import Batches
from branchify.core.detectors import is_detector
from branchify.core.info import ModelInfo, input_size_of
from branchify.core.task import Task
from branchify.core.task_finding import recorded_task, shown_task
from branchify.engines.capture import capture, ordinary_modes, quietly
from branchify.engines.checking import TOLERANCES, Reference, Runner
from branchify.engines.detector_onnx import detector_as_onnx
from branchify.engines.engine_model import unoptimized
from branchify.engines.int8 import MAX_DROP, Quantizer
from branchify.engines.int8_change import Int8Change
from branchify.engines.interface import output_names, tensors_in, with_plain_containers
from branchify.engines.onnx_checksum import sealed
from branchify.engines.onnx_engines import OnnxRuntime
from branchify.engines.onnx_files import metadata_of, open_onnx
from branchify.engines.onnx_graph import fits_in_onnx, require_onnx, to_onnx
from branchify.engines.served import Outputs, Served, has_members
from branchify.engines.staged import exits_early
from branchify.errors import BranchifyError, summarise

INT8_KEY, EXITS_KEY = "int8", "early_exit"


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    members: bool = False,
    input_size: Sequence[int] | None = None,
    int8: Batches | None = None,
    max_drop: float = MAX_DROP,
) -> float:
    """Write a model in eval mode and float32, for batches of any size. A file at `path` is replaced.

    Args:
        model: An ensemble, a stack, a predictor or any CNN. It is left untouched.
        path: Ends in .onnx, which needs the onnx extra, or in .pt2 for `torch.export.load`.
        members: Add each branch's or member's outputs, with a leading axis of N, after the model's own.
        input_size: One input's shape, such as (3, 224, 224). Defaults to what the model was made for.
        int8: Batches to quantize an .onnx file with, as for `optimize`. The change in the predictions is
            written to the file's metadata, under `int8`.
        max_drop: How much of the task's main score `int8` may lose.

    Returns:
        The file's largest error, as a share of the largest output: at batches of 1 and 3, or on `int8`.

    Raises:
        BranchifyError: The model cannot be exported, the file's outputs differ, or `int8` loses too much.
            Nothing is written then.
    """
    source, file = unoptimized(model), _checked_destination(path)
    is_onnx = file.suffix.lower() == ".onnx"
    if is_detector(source):
        return _export_detector(source, file, _size_for(source, input_size), members or int8 is not None)
    if members and not has_members(source):
        raise BranchifyError("Only an ensemble or a stack has members. Export it without them.")
    if exits_early(source) and not is_onnx:
        raise BranchifyError("A .pt2 file cannot skip stages. Export a model with early exit as .onnx.")
    if is_onnx and not fits_in_onnx(source):
        raise BranchifyError("The model's weights exceed the 2 GB of one ONNX file. Export it as .pt2.")
    size = _size_for(source, input_size)
    if int8 is not None and not is_onnx:
        raise BranchifyError("int8 needs a file that ends in .onnx.")
    quantizer = None if int8 is None else Quantizer(source, int8, size, max_drop)
    content, gap = exported(source, file.suffix.lower(), size, members, quantizer)
    if quantizer:
        with ordinary_modes(torch.device("cpu")):
            content, gap = _with_its_change(file, content, quantizer)
    write_atomically(file, sealed(content) if is_onnx else content)
    return gap


def exported(
    source: nn.Module, suffix: str, size: InputSize, members: bool = False, quantizer: Quantizer | None = None
) -> tuple[bytes, float]:
    """The file's content, and its largest error before INT8, whose change the caller measures."""
    gap = 0.0
    with ordinary_modes(torch.device("cpu")):
        served = Served(private_copy(source, "cpu").float(), members)
        example = torch.randn(1, *size, generator=torch.Generator().manual_seed(0))
        reference = Reference(served, (example,))
        metadata = metadata_of(
            ModelInfo.of(source).with_changes(task=_known_task(served.model, example)), size
        )
        try:
            with quietly():
                if exits_early(source):
                    content, run = _as_staged_onnx(served, example, reference, metadata, quantizer)
                else:
                    content, run = (_as_onnx if suffix == ".onnx" else _as_pt2)(
                        served, example, reference, metadata
                    )
        except BranchifyError:
            raise
        except Exception as error:
            raise BranchifyError(
                f"The model cannot be written as {suffix} ({summarise(error.__cause__ or error)}). "
                "Try the other format, or replace that operation."
            ) from error
        if not (quantizer and exits_early(source)):  # those stages were checked, and quantized, one by one
            gap = reference.check(run, TOLERANCES[torch.float32], "exported file")
            content = quantizer.quantized(content) if quantizer else content
    return content, gap


def _export_detector(detector: nn.Module, file: Path, size: InputSize, has_options: bool) -> float:
    if file.suffix.lower() != ".onnx" or has_options:
        raise BranchifyError(
            "A detector is exported as torchvision exports its own: to .onnx, without members or int8."
        )
    content, gap = detector_as_onnx(detector, size)
    write_atomically(file, sealed(content))
    return gap


def _checked_destination(path: object) -> Path:
    file = check_path(path)
    if file.suffix.lower() not in (".onnx", ".pt2") or not file.parent.is_dir():
        raise BranchifyError(f"{file} must end in .onnx or .pt2, in a folder that exists.")
    if file.suffix.lower() == ".onnx":
        require_onnx("Exporting to ONNX")
    return file


def _size_for(model: nn.Module, given: Sequence[int] | None) -> InputSize:
    if given is None:
        return input_size_of(model)
    size, info = check_input_size(given), ModelInfo.of(model)
    knows_its_size = info.preprocessing or info.input_size
    if without_thresholds(model) is not model and knows_its_size and size != input_size_of(model):
        raise BranchifyError(
            f"The model's thresholds hold for inputs of {format_size(input_size_of(model))} alone. "
            "Leave out input_size, or fit them again at that size."
        )
    return size


def _known_task(model: nn.Module, example: Tensor) -> Task | None:
    """A final softmax or sigmoid is noted now, since a file shows less of it than the model does."""
    if recorded := recorded_task(model):
        return recorded
    with suppress(BranchifyError):  # a model that autograd cannot follow can still be exported
        if (shown := shown_task(model, example)).gives_probabilities:
            return shown
    return None


def _as_onnx(
    served: Served, example: Tensor, reference: Reference, metadata: dict[str, str]
) -> tuple[bytes, Runner]:
    program = capture(served, (example,))
    reference.cover(program)
    content = to_onnx(program, ["images"], _names(reference.run((example,))), metadata).SerializeToString()
    return content, OnnxRuntime(content)


def _as_staged_onnx(
    served: Served,
    example: Tensor,
    reference: Reference,
    metadata: dict[str, str],
    quantizer: Quantizer | None,
) -> tuple[bytes, Runner]:
    from branchify.engines.staged_onnx import staged_onnx  # it imports the onnx extra

    graph, quick = staged_onnx(served.model, example, _names(reference.run((example,))), quantizer)
    if quantizer:  # further inputs have chosen the exits
        metadata = metadata_of(ModelInfo.of(quick), tuple(example.shape[1:]))
    for key, value in (metadata | {EXITS_KEY: json.dumps(quick.fitted)}).items():
        graph.metadata_props.add(key=key, value=value)
    content = graph.SerializeToString()
    return content, OnnxRuntime(content)


def _with_its_change(file: Path, quantized: bytes, quantizer: Quantizer) -> tuple[bytes, float]:
    import onnx

    change, graph = quantizer.checked_change(open_onnx(file, quantized)), onnx.load_from_string(quantized)
    graph.metadata_props.add(key=INT8_KEY, value=json.dumps(asdict(change)))
    return graph.SerializeToString(), change.error


def int8_change_of(file: Path) -> Int8Change:
    return Int8Change(**noted_in(file, INT8_KEY))


def noted_in(file: Path, key: str) -> Any:
    import onnx

    return json.loads({entry.key: entry.value for entry in onnx.load(file).metadata_props}.get(key, "null"))


def _names(outputs: Outputs) -> list[str]:
    own = output_names(outputs.output)
    members = ["members"] if isinstance(outputs.output, Tensor) else [f"members_{name}" for name in own]
    return [*output_names(outputs.decision), *own, *members * (outputs.members is not None)]


def _as_pt2_gives(outputs: Outputs) -> Any:
    if outputs.decision:
        return dict(zip(_names(outputs), tensors_in(outputs), strict=True))
    return with_plain_containers(outputs.output if outputs.members is None else outputs[1:3])


def _as_pt2(
    served: Served, example: Tensor, reference: Reference, metadata: dict[str, str]
) -> tuple[bytes, Runner]:
    program, buffer = capture(served, (example,), _as_pt2_gives), io.BytesIO()
    reference.cover(program)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, buffer, extra_files=metadata)
    module = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda images: tensors_in(module(images.clone()))
