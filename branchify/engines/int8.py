"""8-bit weights and activations from ONNX Runtime's quantizer."""

import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.checks import check_number
from branchify._utils.engine_imports import import_onnxruntime
from branchify._utils.introspect import format_size, private_copy
from branchify.core.batches import Batch, Batches, first_and_all
from branchify.core.running import run_batch
from branchify.core.task import TaskKind
from branchify.core.task_finding import task_of
from branchify.engines.capture import quietly
from branchify.engines.int8_change import Int8Change, measure_change
from branchify.engines.interface import Tensors
from branchify.errors import BranchifyError, summarise
from branchify.nn.predictor import Predictor

MAX_DROP = 0.01
RANGE_INPUTS = 256  # the most that set the activations' ranges
_KEPT_FOR_THE_CHANGE = 1000  # inputs, where the others are read for early exit's thresholds first
# Gemm is left out: it is the classifier, which takes little time and whose logits set the confidence.
_OPERATIONS = ["Conv", "MatMul", "Add", "Relu", "Clip", "MaxPool", "Concat"]


class Quantizer:
    """Reads the data once: its first inputs set the ranges, and the others measure the change."""

    def __init__(
        self,
        model: nn.Module,
        data: Batches,
        size: tuple[int, ...],
        max_drop: float = MAX_DROP,
        range_inputs: int = RANGE_INPUTS,
    ) -> None:
        if isinstance(model, Predictor):
            raise BranchifyError(
                "The thresholds of a calibrated model were fitted in floating point, and would "
                "not hold with INT8. Leave out int8, or give the model that it was made from."
            )
        self._model = private_copy(model, "cpu").float().eval()
        self._max_drop = check_number("max_drop", max_drop)
        batches = (_checked(batch, size) for batch in first_and_all(data)[1])
        first: list[Batch] = []
        while _count(first) < 2 * range_inputs and (batch := next(batches, None)):
            first.append(batch)
        if _count(first) < 2:
            raise BranchifyError(
                "int8 needs inputs to set the ranges, and others to check. Give some hundreds."
            )
        self.for_ranges, rest = _divided(first, min(_count(first) // 2, range_inputs))
        self._held_out: Batches = chain(rest, batches)

    def held_out(self) -> Iterator[Batch]:
        """The inputs that set no ranges. The first of them are kept to measure the change afterwards."""
        kept: list[Batch] = []
        batches, self._held_out = self._held_out, kept
        for batch in batches:
            if _count(kept) < _KEPT_FOR_THE_CHANGE:
                kept.append(batch)
            yield batch

    def quantized(self, graph: bytes, inputs: Tensors | None = None) -> bytes:
        """`inputs` stand for the images that set the ranges, in a graph that takes something else."""
        import_onnxruntime()
        import onnx
        from onnxruntime import quantization

        model = onnx.load_from_string(graph)
        # One at a time, since the quantizer holds every activation of a batch at once.
        names, rows = (
            [given.name for given in model.graph.input],
            zip(*(inputs or [self.for_ranges]), strict=True),
        )
        feeds = ({name: x[None].numpy() for name, x in zip(names, row, strict=True)} for row in rows)
        try:
            with tempfile.TemporaryDirectory() as folder, quietly():
                quantization.quantize_static(
                    model,
                    file := Path(folder, "int8.onnx"),
                    SimpleNamespace(get_next=lambda: next(feeds, None)),
                    op_types_to_quantize=_OPERATIONS,
                    nodes_to_exclude=_after_the_layers(model.graph),
                    per_channel=True,
                    reduce_range=True,  # full-range weights overflow on x86 CPUs without VNNI
                    activation_type=quantization.QuantType.QUInt8,
                )
                return file.read_bytes()
        except Exception as error:
            raise BranchifyError(
                f"ONNX Runtime cannot quantize the model ({summarise(error)}). Leave out int8."
            ) from error

    def checked_change(self, quantized: nn.Module) -> Int8Change:
        """More than the allowed drop is a BranchifyError."""
        first, batches = first_and_all(self._held_out)
        implied = _implied_kind(first.labels, run_batch(self._model, first.inputs).logits)
        task = task_of(self._model, self.for_ranges, assumed=implied)
        change = measure_change(self._model, quantized, batches, task)
        change.require_within(self._max_drop)
        return change


def _after_the_layers(graph: Any) -> list[str]:
    """The nodes that lead to no conv or linear layer. They mix the members' logits, and take no time."""
    read: set[str] = set()
    after = []
    for node in reversed(graph.node):
        if node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm") or read.intersection(node.output):
            read.update(node.input)
        else:
            after.append(node.name)
    return after


def _implied_kind(labels: Tensor | None, outputs: Tensor) -> TaskKind:
    """For a model that records no task. A single output without labels is held to its values."""
    if labels is None:
        return "regression" if outputs.shape[1] == 1 else "multiclass"
    if labels.numel() != outputs.numel():
        return "multiclass"
    return "multilabel" if ((labels == 0) | (labels == 1)).all() else "regression"


def _checked(batch: Batch, size: tuple[int, ...]) -> Batch:
    if batch.inputs.shape[1:] != size or not batch.inputs.is_floating_point():
        raise BranchifyError(
            f"int8 needs batches of normalised inputs of {format_size(size)}; "
            f"got {tuple(batch.inputs.shape)} in {batch.inputs.dtype}."
        )
    return Batch(batch.inputs.cpu().float(), batch.labels)


def _count(batches: list[Batch]) -> int:
    return sum(len(batch.inputs) for batch in batches)


def _divided(batches: list[Batch], count: int) -> tuple[Tensor, list[Batch]]:
    """The first `count` inputs, and the batches that are left."""
    taken, left = [], []
    for inputs, labels, _ in batches:
        cut = min(count, len(inputs))
        taken.append(inputs[:cut])
        left.append(Batch(inputs[cut:], None if labels is None else labels[cut:]))
        count -= cut
    return torch.cat(taken), left
