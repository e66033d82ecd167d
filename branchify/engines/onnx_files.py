"""An ONNX file that `export` wrote, as a module that ONNX Runtime runs."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from branchify._utils.engine_imports import import_onnxruntime
from branchify.core.answer import Answer, Answering, Decision
from branchify.core.info import ModelInfo
from branchify.core.task import Task
from branchify.engines.onnx_task import task_in_graph
from branchify.errors import BranchifyError, summarise

INFO_KEY = "branchify.info"
_FIRST_RELEASE_KEYS = ("class_names", "preprocessing")


class OnnxModel(Answering):
    """Returns the logits, or for a calibrated file the decisions, on the CPU."""

    noun = "an ONNX file"

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.session = _open_session(path)
        self.output_names = [output.name for output in self.session.get_outputs()]
        self.is_calibrated = set(Decision._fields) <= set(self.output_names)
        _read_info(path, self.session.get_modelmeta().custom_metadata_map).attach_to(self)

    def forward(self, x: Tensor) -> Any:
        outputs = self.all_outputs(x)
        if self.is_calibrated:
            return Decision(*(outputs[name] for name in Decision._fields))
        outputs.pop("members", None)
        return outputs if len(outputs) > 1 else outputs.popitem()[1]

    def answer(self, x: Tensor, task: Task) -> Answer:
        outputs = self.all_outputs(x)
        if not self.is_calibrated:
            return Answer.of(outputs, task, len(x), outputs.get("members"))
        decision = Decision(*(outputs[name] for name in Decision._fields))
        logits = Task(gives_probabilities=True).logits(decision.probs)
        return Answer(logits.diff(dim=1) if task.kind == "multilabel" else logits, None, decision)

    @property
    def has_only_scaled_logits(self) -> bool:
        return self.is_calibrated

    def built_for(self) -> Task | None:
        is_one_tag = len(ModelInfo.of(self).class_names or ()) == 1
        return Task("multilabel" if is_one_tag else "multiclass") if self.is_calibrated else None

    def shown_task(self, inputs: Tensor) -> Task:
        return task_in_graph(self.path, Answer.of(self(inputs), Task(), len(inputs)).logits)

    def all_outputs(self, x: Tensor) -> dict[str, Tensor]:
        feed = {self.session.get_inputs()[0].name: x.detach().float().cpu().contiguous().numpy()}
        try:
            arrays = self.session.run(None, feed)
        except Exception as error:
            raise BranchifyError(
                f"{self.path} does not run on a batch of shape {tuple(x.shape)} ({summarise(error)}). "
                "Export it again with branchify export."
            ) from error
        return {name: torch.from_numpy(array) for name, array in zip(self.output_names, arrays, strict=True)}


def _open_session(path: Path) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # its errors reach the user as ours
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise BranchifyError(
            f"{path} is cut short or is not an ONNX model ({summarise(error)}). Copy or export it again."
        ) from error


def _read_info(path: Path, metadata: dict[str, str]) -> ModelInfo:
    try:
        record = {key: json.loads(metadata[key]) for key in _FIRST_RELEASE_KEYS if key in metadata}
        return ModelInfo.from_dict(record | json.loads(metadata.get(INFO_KEY, "{}")))
    except (ValueError, TypeError, RecursionError) as error:
        raise BranchifyError(f"{path} has damaged metadata ({summarise(error)}). Export it again.") from error
