"""`branchify.export`: a model as an ONNX or torch.export file, checked before it is written."""

import io
import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from branchify._utils.atomic import write_atomically
from branchify._utils.checks import InputSize, check_input_size, check_path
from branchify._utils.introspect import private_copy, tensors_of
from branchify.errors import BranchifyError, missing_extra, summarise
from branchify.inference.capture import (
    TupleOutputs,
    capture,
    doubtful_batches,
    has_members,
    input_size_of,
    ordinary_modes,
    quietly,
)
from branchify.inference.checking import expected_outputs, require_close
from branchify.inference.optimized import unoptimized
from branchify.nn.info import ModelInfo

TOLERANCE = 1e-4
MAX_ONNX_BYTES = 2_000_000_000  # what one protobuf holds
Runner = Callable[[Tensor], Sequence[Tensor]]


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    members: bool = False,
    input_size: Sequence[int] | None = None,
) -> float:
    """Write a model in eval mode and float32, for batches of any size. A file at `path` is replaced.

    Args:
        model: An ensemble, a stack or any CNN. It is left untouched.
        path: Ends in .onnx, which needs the onnx extra, or in .pt2 for `torch.export.load`.
        members: Add each branch's or member's logits, (N, batch, classes), as a second output.
        input_size: (channels, height, width). Defaults to the size that the model was made for.

    Returns:
        The file's largest error at batches of 1 and 3, as a share of the largest output.

    Raises:
        BranchifyError: The model cannot be exported, or the file's outputs differ. Nothing is written then.
    """
    source, file = unoptimized(model), check_destination(path)
    is_onnx = file.suffix.lower() == ".onnx"
    if members and not has_members(source):
        raise BranchifyError("Only an ensemble or a stack has members. Export it without them.")
    if is_onnx and 4 * sum(tensor.numel() for _, tensor in tensors_of(source)) > MAX_ONNX_BYTES:
        raise BranchifyError("The model's weights exceed the 2 GB of one ONNX file. Export it as .pt2.")
    size = input_size_of(source) if input_size is None else check_input_size(input_size)
    notes = _notes(source, size)
    with ordinary_modes(torch.device("cpu")):
        outputs = TupleOutputs(private_copy(source, "cpu").float(), members)
        example = torch.randn(1, *size, generator=torch.Generator().manual_seed(0))
        checks, program = expected_outputs(outputs, example), capture(outputs, example)
        if doubtful := doubtful_batches(program):
            checks += expected_outputs(outputs, example, doubtful)[-1:]
        try:
            with quietly():
                content, run = (_as_onnx if is_onnx else _as_pt2)(program, notes)
        except Exception as error:
            raise BranchifyError(
                f"The model cannot be written as {file.suffix} ({summarise(error.__cause__ or error)}). "
                "Try the other format, or replace that operation."
            ) from error
        gaps = [
            require_close(
                partial(_output, run, images, index),
                expected,
                TOLERANCE,
                f"exported file, at a batch of {len(images)},",
            )
            for images, results in checks
            for index, expected in enumerate(results)
        ]
    write_atomically(file, content)
    return max(gaps)


def check_destination(path: object) -> Path:
    file = check_path(path)
    if file.suffix.lower() not in (".onnx", ".pt2") or not file.parent.is_dir():
        raise BranchifyError(f"{file} must end in .onnx or .pt2, in a folder that exists.")
    if file.suffix.lower() == ".onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise missing_extra("Exporting to ONNX", "onnx")
    return file


def _notes(model: nn.Module, size: InputSize) -> dict[str, str]:
    info = ModelInfo.of(model).to_dict()
    known = {name: info[name] for name in ("class_names", "preprocessing") if name in info}
    if "preprocessing" in known:
        known["preprocessing"] = known["preprocessing"] | {"input_size": size}
    return {name: json.dumps(value) for name, value in known.items()}


def _output(run: Runner, images: Tensor, index: int) -> Tensor:
    return run(images)[index]


def _as_onnx(program: ExportedProgram, notes: dict[str, str]) -> tuple[bytes, Runner]:
    import onnxruntime

    names = ["logits", "members"][: len(program.graph_signature.user_outputs)]
    converted = torch.onnx.export(
        program, input_names=["images"], output_names=names, dynamic_shapes=({0: "batch"},), verbose=False
    )
    assert converted is not None
    converted.model.metadata_props.update(notes)
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the user's files
    content = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda images: [
        torch.from_numpy(y) for y in session.run(None, {"images": images.numpy()})
    ]


def _as_pt2(program: ExportedProgram, notes: dict[str, str]) -> tuple[bytes, Runner]:
    buffer = io.BytesIO()
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, buffer, extra_files=notes)
    module = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda images: torch.utils._pytree.tree_leaves(module(images))
