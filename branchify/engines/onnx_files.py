"""An ONNX file as a model that ONNX Runtime runs, with the record in its metadata."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from branchify._utils.checks import InputSize
from branchify.core.answer import Answer, Decision
from branchify.core.info import ModelInfo
from branchify.core.task import Task
from branchify.engines.engine_model import EngineModel
from branchify.engines.onnx_checksum import require_intact
from branchify.engines.onnx_engines import OnnxRuntime
from branchify.engines.onnx_task import task_in_graph
from branchify.engines.served import Outputs
from branchify.errors import BranchifyError, summarise

INFO_KEY = "branchify.info"
FEATURES = "branchify.features"  # the output that a graph has while it is calibrated
_FIRST_DECISIONS = set(Decision._fields) - {"known"}
_CLIENT_KEYS = ("class_names", "preprocessing", "pixel_range", "task")
_FIRST_RELEASE_KEYS = ("class_names", "preprocessing")


def open_onnx(path: Path, content: bytes | None = None) -> EngineModel:
    """On the CPU. `content` stands for a file that is not written yet."""
    graph = _FileGraph(path, content)
    example = torch.empty(0, *(length if isinstance(length, int) else 0 for length in graph.input_shape[1:]))
    model = EngineModel(graph, example, partial(_shown_task, graph))
    model.has_only_scaled_logits = graph.has_only_decisions
    return graph.info.attach_to(model)


class _FileGraph:
    """Finds the parts of `Outputs` by the names that `export` gives them."""

    engine = "onnxruntime"

    def __init__(self, path: Path, content: bytes | None) -> None:
        self.path = path
        self.milliseconds: dict[str, float] = {}
        self.refusals: dict[str, str] = {}
        try:
            if content is None:
                require_intact(path)
            self._run = OnnxRuntime(content or path)
        except BranchifyError:
            raise
        except Exception as error:
            raise BranchifyError(
                f"{path} is cut short or is not an ONNX model ({summarise(error)}). Copy or export it again."
            ) from error
        session = self._run.session()[0]
        self.input_shape = session.get_inputs()[0].shape
        self._names = [output.name for output in session.get_outputs()]
        self.info = _read_info(path, session.get_modelmeta().custom_metadata_map)
        # A calibrated file of format 2 has no logits, so those of its probabilities stand in.
        self.has_only_decisions = set(self._names) == _FIRST_DECISIONS
        if self.has_only_decisions:
            task = self.info.task or Task.of_classifier(len(self.info.class_names or ()), False)
            self.info = self.info.with_changes(task=replace(task, gives_probabilities=False))

    def __call__(self, x: Tensor) -> Outputs:
        try:
            named = dict(zip(self._names, self._run(x.float()), strict=True))
        except Exception as error:
            raise BranchifyError(
                f"{self.path} does not run on a batch of shape {tuple(x.shape)} ({summarise(error)}). "
                "Export it again with branchify export."
            ) from error
        decision, features = None, named.pop(FEATURES, None)
        if named.keys() >= _FIRST_DECISIONS:
            named.setdefault("known", torch.ones_like(named["accept"]))
            decision = Decision(*map(named.pop, Decision._fields))
        if decision and self.has_only_decisions:
            logits = Task(gives_probabilities=True).logits(decision.probs)
            is_one_tag = self.info.task is not None and self.info.task.kind == "multilabel"
            return Outputs(decision, logits.diff(dim=1) if is_one_tag else logits)
        if "members" in named or len(named) == 1:
            return Outputs(decision, next(iter(named.values())), named.get("members"), features)
        members = {name: named.pop(f"members_{name}") for name in list(named) if f"members_{name}" in named}
        return Outputs(decision, named, members or None, features)


def _shown_task(graph: _FileGraph, inputs: Tensor) -> Task:
    return task_in_graph(graph.path, Answer.of(graph(inputs.cpu()).output, Task(), len(inputs)).logits)


def metadata_of(info: ModelInfo, size: InputSize) -> dict[str, str]:
    """The model's record at the exported size, as JSON. What a client needs most has keys of its own."""
    preprocessing = info.preprocessing and replace(info.preprocessing, input_size=size)
    record = info.with_changes(input_size=size, preprocessing=preprocessing).to_dict()
    entries = {name: record[name] for name in _CLIENT_KEYS if name in record}
    return {name: json.dumps(value, default=str) for name, value in (entries | {INFO_KEY: record}).items()}


def _read_info(path: Path, metadata: dict[str, str]) -> ModelInfo:
    try:
        record = {key: json.loads(metadata[key]) for key in _FIRST_RELEASE_KEYS if key in metadata}
        return ModelInfo.from_dict(record | json.loads(metadata.get(INFO_KEY, "{}")))
    except (ValueError, TypeError, RecursionError) as error:
        raise BranchifyError(f"{path} has damaged metadata ({summarise(error)}). Export it again.") from error
