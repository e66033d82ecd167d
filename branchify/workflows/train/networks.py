"""From the source to the networks that a run trains."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from branchify._utils.checks import InputSize
from branchify._utils.introspect import private_copy
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.core.task import Task
from branchify.data.datasets import LabelledData
from branchify.data.folders import name_key
from branchify.errors import BranchifyError
from branchify.files.saving import to_bytes
from branchify.nn.ensemble import Ensemble
from branchify.rewrite.transform import transform
from branchify.workflows.train.course import Course, answers_yes_or_no, output_shape
from branchify.workflows.train.last_layers import (
    fit_to_labels,
    keep_known_classes,
    last_layers,
    resize_outputs,
    rows_of,
)
from branchify.workflows.train.objective import as_target
from branchify.workflows.train.source import Source

_FITTED_IMAGES = 1024
_PROBED_IMAGES, _PROBED_FOR_A_CLASS = 2048, 10


@dataclass(frozen=True)
class Branching:
    """The arguments of `transform` that a run records. `init` is None for a source that is an ensemble."""

    groups: tuple[int, ...]
    split: str | None
    init: str | None
    head: str


def last_stage(model: nn.Module, groups: tuple[int, ...], size: InputSize) -> str | None:
    """Where trained branches start, so that most trained layers stay whole. None if they do not fit."""
    planned = partial(transform, private_copy(model, "meta"), input_size=size, seed=0)
    try:
        stages = [stage.name for stage in planned(n=1).plan.stages if stage.name != "classifier"]
        return planned(groups=groups, split=stages[-1]).plan.split
    except BranchifyError:
        return None


def with_classes_of(dataset: LabelledData, source: Source, size: InputSize, seed: int) -> Source:
    """A trained model of other classes gets a new last layer, in which the classes that it knew stay."""
    info, names = ModelInfo.of(source.model), dataset.classes
    if not source.is_trained or (source.file is None and info.class_names is None):
        return source  # built for this data
    outputs, *_ = output_shape(source.model, size)
    if info.class_names is None and (outputs == len(names) or answers_yes_or_no(outputs, dataset)):
        return source
    old_names = info.class_names or ()
    if list(map(name_key, old_names)) == list(map(name_key, names)):
        return source
    model, known = private_copy(source.model), old_names if len(old_names) == outputs else ()
    old_rows = [rows_of(layer) for layer in last_layers(model, size)]
    if answers_yes_or_no(outputs, dataset) and set(map(name_key, old_names)) == set(map(name_key, names)):
        for tensor in chain.from_iterable(old_rows):
            tensor.neg_()  # the two classes have changed places, so the one logit stands for the other
        return replace(source, model=model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if isinstance(model, Ensemble):
            model.reset_classifier(len(names))
        else:
            resize_outputs(last_layers(model, size)[0], len(names))
    for rows, layer in zip(old_rows, last_layers(model, size), strict=True):
        keep_known_classes(rows, known, layer, names)
    has_new_classes = not set(map(name_key, names)) <= set(map(name_key, known))
    return replace(source, model=model, has_new_outputs=has_new_classes)


def with_fitted_outputs(source: Source, course: Course, device: torch.device) -> nn.Module:
    """A copy of the source on the device. A new last layer is first fitted to the trained features."""
    model, units, classes = (
        private_copy(source.model, device).float(),
        course.units,
        len(course.dataset.classes),
    )
    if not source.has_new_outputs:
        return model
    layers = last_layers(model, course.preprocessing.input_size)
    if all(isinstance(layer, nn.Linear) for layer in layers) and not course.dataset.has_masks:
        outputs = len(layers[0].weight)
        batches = course.unaugmented(max(_PROBED_IMAGES, _PROBED_FOR_A_CLASS * classes))
        labelled = ((x, units.standardise(y) if units else as_target(y, course, outputs)) for x, y in batches)
        fit_to_labels(model, layers, labelled, Task(course.task.kind))
    if units:
        units.fold_into(layers)
    return model


def make_network(
    model: nn.Module, is_trained: bool, branching: Branching, course: Course, seed: int
) -> Ensemble:
    """In float32 on the CPU, with what `evaluate`, and the user, need to apply it."""
    size = course.preprocessing.input_size
    if not isinstance(model, Ensemble):
        arguments: dict[str, Any] = vars(branching) | {"input_size": size, "seed": seed}
        if branching.init == "fit":
            arguments["data"] = course.unaugmented(_FITTED_IMAGES)
        model = transform(model, **arguments)
    network = private_copy(model, "cpu").float()
    if course.units and (not is_trained or branching.init == "fresh"):
        course.units.fold_into(last_layers(network, size))
    info, dataset = ModelInfo.of(network), course.dataset
    info.with_changes(
        class_names=dataset.classes,
        preprocessing=course.preprocessing,
        task=course.task,
        label_columns=dataset.label_columns,
        mask_values=dataset.mask_values,
        calibration=None,
        held_out_from=dataset.fingerprint if dataset.was_divided else None,
        pretrained_cfg=_timm_config(info.pretrained_cfg, course.preprocessing, network.num_classes),
        default_cfg=_timm_config(info.default_cfg, course.preprocessing, network.num_classes),
    ).attach_to(network)
    to_bytes(network)  # a model that cannot be saved is refused now, not after an epoch
    return network


def _timm_config(
    config: dict[str, Any] | None, preprocessing: Preprocessing, classes: int
) -> dict[str, Any] | None:
    """timm's own tools read this, so it must describe the model as it is now."""
    if config is None:
        return None
    kept = {key: value for key, value in config.items() if not key.startswith("test_")}
    return (
        kept | preprocessing.timm_arguments() | {"crop_mode": preprocessing.crop_mode, "num_classes": classes}
    )
