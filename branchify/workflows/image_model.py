"""A trained model, with all that it takes to apply it to images."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from branchify._utils.checks import MAX_BATCH, check_count, check_path
from branchify._utils.introspect import best_device, first_weight, format_size, unwrap
from branchify.core.answer import Answer
from branchify.core.batches import Batch
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.core.running import fastest_layout, in_eval_mode, run_batch
from branchify.core.task import Task, TaskKind
from branchify.core.task_finding import require_predictions, task_of
from branchify.data.images import Images
from branchify.data.labelled import LabelledData
from branchify.data.samples import Sample
from branchify.engines.onnx_files import open_onnx
from branchify.errors import BranchifyError
from branchify.files.origins import Origin, origin_of
from branchify.files.saving import load
from branchify.workflows.class_order import classes_as_numbered
from branchify.workflows.preprocessing import StatedPreprocessing, known_preprocessing

RunOrModel = str | os.PathLike[str] | nn.Module

_MOST_OUTPUTS_IN_A_BATCH = 2**25  # a batch of masks has millions for each image


def open_model(given: RunOrModel, source: nn.Module | None = None) -> nn.Module:
    """In eval mode. A saved model is put in float32 on the best device, and `source` is as for `load`."""
    if isinstance(given, nn.Module):
        return in_eval_mode(unwrap(given))
    path = check_path(given)
    if path.exists() and origin_of(path) is Origin.ONNX:
        return open_onnx(path)
    return load(path, source).eval().float().to(best_device())


def title_of(given: RunOrModel) -> str:
    return type(given).__name__ if isinstance(given, nn.Module) else os.fspath(given)


@dataclass(frozen=True)
class ImageModel:
    title: str
    network: nn.Module
    preprocessing: Preprocessing
    task: Task
    stated_task: TaskKind | None

    @classmethod
    def of(
        cls,
        network: nn.Module,
        title: str,
        preprocessing: StatedPreprocessing,
        stated_task: TaskKind | None = None,
        assumed_task: TaskKind | None = None,
    ) -> "ImageModel":
        """It runs the network, so that what is wrong with it shows before any image is read."""
        require_predictions(network)
        prepared = required_preprocessing(network, title, preprocessing)
        noise = _noise(prepared)
        try:
            run_batch(network, noise)
        except BranchifyError as error:
            if error.__cause__ is None:
                raise
            raise BranchifyError(f"{error} Correct the input_size in its preprocessing.") from error.__cause__
        return cls(
            title, network, prepared, task_of(network, noise, stated_task, assumed=assumed_task), stated_task
        )

    def for_labels_of(self, dataset: LabelledData) -> "ImageModel":
        """The labels settle the task of a model that records none. Labels of another kind are refused."""
        task = task_of(self.network, _noise(self.preprocessing), self.stated_task, assumed=dataset.task.kind)
        given = _described(task, self.example.has_pixels)
        if given != (wanted := _described(dataset.task, dataset.has_masks)):
            raise BranchifyError(
                f"{self.title} gives {given}, and the data has {wanted}. "
                "Give data of the kind that the model was trained on."
            )
        return replace(self, task=replace(task, ignore_index=dataset.task.ignore_index))

    @cached_property
    def info(self) -> ModelInfo:
        return ModelInfo.of(self.network).with_changes(preprocessing=self.preprocessing)

    @cached_property
    def example(self) -> Answer:
        """For noise, to show the shapes and fields of its answers."""
        return run_batch(self.network, _noise(self.preprocessing), self.task)

    @property
    def outputs(self) -> int:
        return self.example.logits.shape[1]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """One for each output. A single logit may have two, of which it stands for the second."""
        may_be_two = self.outputs == 1 and self.task.kind != "regression"
        names = self.info.class_names or range(2 if may_be_two else self.outputs)
        if not self._has_outputs_for(len(names)):
            raise BranchifyError(
                f"The model has {self.outputs} outputs and {len(names)} class names. Correct its class_names."
            )
        return tuple(map(str, names))

    def classes_in(self, dataset: LabelledData, order: str | None) -> tuple[str, ...]:
        """Its own names, else the data's."""
        if self.info.class_names:
            return self.names
        if not self._has_outputs_for(len(dataset.classes)):
            raise BranchifyError(
                f"The model has {self.outputs} outputs and no class names, and the data "
                f"{len(dataset.classes)} classes. Give data with every class."
            )
        return classes_as_numbered(dataset, order)

    def inputs(self, pixels: Tensor) -> Tensor:
        """From a batch of bytes at the input size."""
        normalised = self.preprocessing.normalise(pixels.to(first_weight(self.network).device))
        return normalised.contiguous(memory_format=self._layout)

    def batches(self, samples: Sequence[Sample], classes: Sequence[str], size: int = 64) -> Iterator[Batch]:
        affordable = max(_MOST_OUTPUTS_IN_A_BATCH // self.example.member_logits[:, 0].numel(), 1)
        indices = torch.arange(len(samples)).split(
            min(check_count("batch_size", size, MAX_BATCH), affordable)
        )
        images = Images(samples, classes, self.preprocessing, reused=False)
        return (
            Batch(self.inputs(pixels), labels, [samples[index].name for index in chosen])
            for chosen, (pixels, labels) in zip(indices, images.batches(indices), strict=True)
        )

    @cached_property
    def _layout(self) -> torch.memory_format:
        return fastest_layout(self.network, _noise(self.preprocessing))

    def _has_outputs_for(self, classes: int) -> bool:
        return classes == self.outputs or (
            (self.outputs, classes) == (1, 2) and self.task.kind != "regression"
        )


def required_preprocessing(network: nn.Module, title: str, stated: StatedPreprocessing) -> Preprocessing:
    if (preprocessing := known_preprocessing(network, stated)) is None:
        raise BranchifyError(
            f"{title} does not record how its images are prepared. Give its input_size=, mean= and std=, or "
            "set model.preprocessing to the arguments of timm.data.create_transform before you save it."
        )
    if len(preprocessing.input_size) != 3 or preprocessing.input_size[0] not in (1, 3):
        raise BranchifyError(
            f"{title} takes inputs of {format_size(preprocessing.input_size)}, which image files do not "
            "hold. Load it with branchify.load, and call it on your own tensors."
        )
    return preprocessing


def _noise(preprocessing: Preprocessing) -> Tensor:
    pixels = torch.randint(256, (2, *preprocessing.input_size), generator=torch.Generator())
    return preprocessing.normalise(pixels)


def _described(task: Task, has_pixels: bool) -> str:
    return ("numbers" if task.kind == "regression" else "classes") + " for each pixel" * has_pixels
