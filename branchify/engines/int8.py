"""8-bit weights and activations from ONNX Runtime's quantizer, and what they do to the predictions."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.engine_imports import import_onnxruntime
from branchify._utils.introspect import format_size, private_copy
from branchify.core.batches import Batches, first_and_all
from branchify.core.outputs import main_output, with_batch_axis
from branchify.core.running import answer_to
from branchify.core.task import CLASS_AXIS, Task
from branchify.core.task_finding import task_of
from branchify.engines.capture import quietly
from branchify.errors import BranchifyError, summarise
from branchify.nn.early_exit import EarlyExit
from branchify.nn.predictor import Predictor

RANGE_INPUTS = 256  # the most that set the activations' ranges
# A larger loss than either of these is worth a warning.
NOTABLE_DROP, NOTABLE_DISAGREEMENT = 0.01, 0.05
# Gemm is left out: it is the classifier, which takes little time and whose logits set the confidence.
_OPERATIONS = ["Conv", "MatMul", "Add", "Relu", "Clip", "MaxPool", "Concat"]

Labelled = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class Int8Change:
    """The 8-bit model beside the model, on inputs that did not set its ranges."""

    inputs: int
    error: float  # the largest, as a share of the largest output
    agreement: float | None  # the share of predictions that stay the same; None for regression
    accuracy: float | None  # None without labels
    float_accuracy: float | None

    def __str__(self) -> str:
        findings = [f"outputs move by at most {self.error:.1%} of the largest"]
        if self.agreement is not None:
            findings.append(f"{self.agreement:.1%} of predictions stay the same")
        if self.accuracy is not None:
            findings.append(f"accuracy goes from {self.float_accuracy:.1%} to {self.accuracy:.1%}")
        return f"With INT8, on {self.inputs:,} inputs: {'; '.join(findings)}."

    @property
    def is_notable(self) -> bool:
        if self.accuracy is not None and self.float_accuracy is not None:
            return self.float_accuracy - self.accuracy > NOTABLE_DROP
        return (self.error if self.agreement is None else 1 - self.agreement) > NOTABLE_DISAGREEMENT


class Quantizer:
    """Reads the data once: its first inputs set the ranges, and the others measure the change."""

    def __init__(self, model: nn.Module, data: Batches, size: tuple[int, ...]) -> None:
        if isinstance(model, Predictor | EarlyExit):
            raise BranchifyError(
                "The thresholds of a calibrated or early-exit model were fitted in floating point, and would "
                "not hold with INT8. Leave out int8, or give the model that it was made from."
            )
        self._model = private_copy(model, "cpu").float().eval()
        batches = (_checked(batch, size) for batch in first_and_all(data)[1])
        first: list[Labelled] = []
        while _count(first) < 2 * RANGE_INPUTS and (batch := next(batches, None)):
            first.append(batch)
        if _count(first) < 2:
            raise BranchifyError(
                "int8 needs inputs to set the ranges, and others to check. Give some hundreds."
            )
        self._for_ranges, rest = _divided(first, min(_count(first) // 2, RANGE_INPUTS))
        self._held_out = chain(rest, batches)

    def quantized(self, graph: bytes) -> bytes:
        import_onnxruntime()
        import onnx
        from onnxruntime import quantization

        model = onnx.load_from_string(graph)
        # One at a time, since the quantizer holds every activation of a batch at once.
        feeds = ({model.graph.input[0].name: row[None].numpy()} for row in self._for_ranges)
        try:
            with tempfile.TemporaryDirectory() as folder, quietly():
                quantization.quantize_static(
                    model,
                    file := Path(folder, "int8.onnx"),
                    SimpleNamespace(get_next=lambda: next(feeds, None)),
                    op_types_to_quantize=_OPERATIONS,
                    per_channel=True,
                    reduce_range=True,  # full-range weights overflow on x86 CPUs without VNNI
                    activation_type=quantization.QuantType.QUInt8,
                )
                return file.read_bytes()
        except Exception as error:
            raise BranchifyError(
                f"ONNX Runtime cannot quantize the model ({summarise(error)}). Leave out int8."
            ) from error

    @torch.no_grad()
    def change(self, quantized: Callable[[Tensor], Any]) -> Int8Change:
        """Warns if it is large."""
        tally = _Tally(task_of(self._model, self._for_ranges, assumed="multiclass"))
        for inputs, labels in self._held_out:
            found = with_batch_axis(main_output(quantized(inputs)), len(inputs))
            tally.add(found, answer_to(self._model, inputs).logits, labels)
        if (change := tally.change()).is_notable:
            warnings.warn(f"{change} Shuffle the data, give more of it, or leave out int8.", stacklevel=3)
        return change


def _checked(batch: Any, size: tuple[int, ...]) -> Labelled:
    inputs = batch.inputs.detach().cpu()
    if inputs.shape[1:] != size or not inputs.is_floating_point() or not inputs.isfinite().all():
        raise BranchifyError(
            f"int8 needs batches of finite, normalised inputs of {format_size(size)}; "
            f"got {tuple(inputs.shape)} in {inputs.dtype}."
        )
    try:
        return inputs.float(), batch.required_labels()
    except BranchifyError:
        return inputs.float(), None


def _count(batches: list[Labelled]) -> int:
    return sum(len(inputs) for inputs, _ in batches)


def _divided(batches: list[Labelled], count: int) -> tuple[Tensor, Iterator[Labelled]]:
    """The first `count` inputs, and the batches that are left."""
    taken, left = [], []
    for inputs, labels in batches:
        cut = min(count, len(inputs))
        taken.append(inputs[:cut])
        left.append((inputs[cut:], None if labels is None else labels[cut:]))
        count -= cut
    return torch.cat(taken), (batch for batch in left if len(batch[0]))


class _Tally:
    """Sums over batches, so that no outputs are kept."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._inputs, self._gap, self._largest = 0, 0.0, 1e-12
        self._predictions = self._same = self._labels = self._right = self._right_before = 0

    def add(self, found: Tensor, expected: Tensor, labels: Tensor | None) -> None:
        if not found.isfinite().all():
            raise BranchifyError("With INT8 the model gives NaN or infinity. Leave out int8.")
        self._inputs += len(found)
        self._gap = max(self._gap, float((found.double() - expected.double()).abs().max()))
        self._largest = max(self._largest, float(expected.double().abs().max()))
        if self._task.kind == "regression":
            return
        after, before = self._predicted(found), self._predicted(expected)
        self._predictions += after.numel()
        self._same += int((after == before).sum())
        if labels is None or labels.numel() != after.numel():
            return
        labels, ignored = labels.reshape(after.shape).double(), self._task.ignore_index
        counted = torch.ones_like(labels, dtype=torch.bool) if ignored is None else labels != ignored
        self._labels += int(counted.sum())
        self._right += int((after == labels)[counted].sum())
        self._right_before += int((before == labels)[counted].sum())

    def _predicted(self, outputs: Tensor) -> Tensor:
        if not outputs.is_floating_point():
            return outputs
        logits = self._task.logits(outputs)
        return logits.argmax(CLASS_AXIS) if self._task.kind == "multiclass" else logits > 0

    def change(self) -> Int8Change:
        def share(count: int, total: int) -> float | None:
            return count / total if total else None

        return Int8Change(
            self._inputs,
            self._gap / self._largest,
            share(self._same, self._predictions),
            share(self._right, self._labels),
            share(self._right_before, self._labels),
        )
