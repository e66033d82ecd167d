"""A trained model, with all that it takes to apply it to images."""

import os
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import get_args

import torch
from timm.data import resolve_data_config
from torch import Tensor, nn

from branchify._utils.checks import check_choice, check_path
from branchify._utils.introspect import first_weight, format_size, private_copy, unwrap
from branchify.core.info import ModelInfo, task_of
from branchify.core.preprocessing import Preprocessing
from branchify.core.task import Task, TaskKind
from branchify.engines.onnx_files import OnnxModel
from branchify.engines.onnx_task import task_of_onnx
from branchify.errors import BranchifyError, summarise
from branchify.metrics.observation import Answer, ask
from branchify.nn.predictor import Predictor
from branchify.workflows.opening import open_model

RunOrModel = str | os.PathLike[str] | nn.Module


class Trained:
    """Making one runs the model once, so that what is wrong with it shows before any image is read."""

    def __init__(self, run: RunOrModel, source: nn.Module | None, task: TaskKind | None = None) -> None:
        self.title = type(run).__name__ if isinstance(run, nn.Module) else os.fspath(check_path(run))
        self.network = _ready(run, source)
        self.info = ModelInfo.of(self.network)
        self.wants_one_class = task == "multiclass"  # sigmoid outputs can serve for that too
        self.preprocessing = preprocessing_of(self.network, run)
        self._like = first_weight(self.network)
        self._layout = torch.contiguous_format
        noise = torch.randint(256, (2, *self.preprocessing.input_size), generator=torch.Generator())
        try:
            self.task = _task(self.network, self._inputs(noise))
            self.knows_its_task = self.info.task is not None or self.info.calibration is not None
            if task is not None:
                self._take_the_users_word(task)
            self.example = self._try_out(noise)
        except (RuntimeError, ValueError, AssertionError) as error:
            raise BranchifyError(
                f"The model does not run on images of {format_size(self.preprocessing.input_size)} "
                f"({summarise(error)}). Correct the input_size in its preprocessing."
            ) from error
        self.outputs = self.example.logits.shape[1]

    def answer(self, pixels: Tensor) -> Answer:
        """For a batch of bytes at the input size."""
        return ask(self.network, self._inputs(pixels), self.task)

    def is_sound(self, answer: Answer) -> Tensor:
        """For each of the members' outputs. Minus infinity is how a classifier rules a class out."""
        return answer.members.isfinite() if self.task.kind == "regression" else answer.members < torch.inf

    def _take_the_users_word(self, kind: TaskKind) -> None:
        check_choice("task", kind, get_args(TaskKind))
        if not self.knows_its_task:
            self.assume(kind)
        elif kind != self.task.kind and (kind, self.task.kind) != ("multiclass", "multilabel"):
            raise BranchifyError(f"{self.title} records that it is {self.task.kind}. Leave the task out.")

    def _inputs(self, pixels: Tensor) -> Tensor:
        inputs = self.preprocessing.normalise(pixels.to(self._like.device))
        return inputs.to(self._like.dtype).contiguous(memory_format=self._layout)

    def _try_out(self, pixels: Tensor) -> Answer:
        """Settles on channels_last, which is faster, unless a `view` in the model forbids it."""
        self._layout = torch.channels_last
        with suppress(RuntimeError):
            return self.answer(pixels)
        self._layout = torch.contiguous_format
        return self.answer(pixels)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """One for each output. A single logit may have two, of which it stands for the second."""
        may_be_two = self.outputs == 1 and self.task.kind != "regression"
        names = self.info.class_names or range(2 if may_be_two else self.outputs)
        if not self.has_an_output_for(len(names)):
            raise BranchifyError(
                f"The model has {self.outputs} outputs and {len(names)} class names. Correct its class_names."
            )
        return tuple(map(str, names))

    def has_an_output_for(self, classes: int) -> bool:
        return classes == self.outputs or (
            (self.outputs, classes) == (1, 2) and self.task.kind != "regression"
        )

    def assume(self, kind: TaskKind) -> None:
        """For a model that records no task, where the user or the labels tell it."""
        if kind == "regression":
            self.task = Task(kind)
        elif kind == "multilabel" and not self.task.gives_probabilities:
            self.task = replace(self.task, kind=kind)
        self.knows_its_task = True


def _ready(run: RunOrModel, source: nn.Module | None) -> nn.Module:
    if not isinstance(run, nn.Module):
        return open_model(run, source).to("cuda" if torch.cuda.is_available() else "cpu").float()
    module = unwrap(run)
    return private_copy(module).eval() if any(inner.training for inner in module.modules()) else module


def _task(network: nn.Module, inputs: Tensor) -> Task:
    if isinstance(network, OnnxModel):
        return task_of_onnx(network, inputs)
    return task_of(network.model if isinstance(network, Predictor) else network, inputs)


def preprocessing_of(network: nn.Module, run: RunOrModel) -> Preprocessing:
    info, name = ModelInfo.of(network), "The model" if isinstance(run, nn.Module) else os.fspath(run)
    advice = (
        "Set model.preprocessing to the arguments of timm.data.create_transform, with input_size, mean and "
        "std, before you save or export it."
    )
    preprocessing = info.preprocessing
    if preprocessing is None and info.pretrained_cfg:
        config = resolve_data_config({"input_size": info.input_size}, info.pretrained_cfg)
        preprocessing = ModelInfo.from_dict({"preprocessing": config}).preprocessing
        warnings.warn(
            f"{name} does not record its preprocessing, so that of timm's pretrained weights is used. "
            f"If you trained it with another, the answers are wrong. {advice}",
            stacklevel=4,
        )
    if preprocessing is None:
        raise BranchifyError(f"{name} does not record how its images are prepared. {advice}")
    if len(preprocessing.input_size) != 3 or preprocessing.input_size[0] not in (1, 3):
        raise BranchifyError(
            f"{name} takes inputs of {format_size(preprocessing.input_size)}, which image files do not hold. "
            "Load it with branchify.load, and call it on your own tensors."
        )
    return preprocessing
