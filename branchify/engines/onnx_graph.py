"""A captured program as an ONNX graph with a free batch size."""

from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.export import ExportedProgram

from branchify._utils.introspect import tensors_of
from branchify.engines.capture import quietly
from branchify.errors import BranchifyError, missing_extra, summarise

if TYPE_CHECKING:
    import onnx

MAX_ONNX_BYTES = 2_000_000_000  # what one protobuf holds
PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def require_onnx(what: str) -> None:
    if not all(map(find_spec, PACKAGES)):
        raise missing_extra(what, "onnx")


def fits_in_onnx(module: nn.Module) -> bool:
    return 4 * sum(tensor.numel() for _, tensor in tensors_of(module)) <= MAX_ONNX_BYTES


def to_onnx(
    program: ExportedProgram,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> "onnx.ModelProto":
    """`program` comes from `capture`. The first axis of each input is called `batch`."""
    counts = Counter([*(input_names or ()), *(output_names or ())])
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise BranchifyError(
            f"Two of the file's tensors would be called {repeated[0]!r}. Rename that output."
        )
    shapes = (tuple({0: "batch"} for _ in program.graph_signature.user_inputs),)
    try:
        with quietly():
            converted = torch.onnx.export(
                program,
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=shapes,
                verbose=False,
            )
    except Exception as error:
        raise BranchifyError(
            f"The model cannot be converted to ONNX ({summarise(error.__cause__ or error)}). "
            'Replace that operation, or use torch: engine="torch", or a .pt2 file.'
        ) from error
    assert converted is not None
    if output_names:
        # torch 2.10 mixes up the names of two outputs that are one tensor.
        for value, name in zip(converted.model.graph.outputs, output_names, strict=True):
            value.name = name
    converted.model.metadata_props.update(metadata or {})
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the user's files
    return converted.model_proto
