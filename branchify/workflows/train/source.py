"""The network that a run starts from: MODEL, with the weights of a checkpoint if there is one."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from branchify._utils.checks import check_path
from branchify._utils.introspect import convs_of, private_copy, unwrap
from branchify.core.info import ModelInfo
from branchify.data.datasets import LabelledData
from branchify.errors import BranchifyError
from branchify.files.origins import saved_model_file
from branchify.files.run_files import SNAPSHOTS, RunFiles
from branchify.files.saving import load
from branchify.nn.ensemble import Ensemble
from branchify.nn.predictor import Predictor
from branchify.nn.stack import Stack
from branchify.stacking.checkpoints import Checkpoints, put
from branchify.stacking.matching import Matcher
from branchify.stacking.reading import read
from branchify.workflows.class_order import classes_as_numbered
from branchify.workflows.train.last_layers import Weighted, resize_outputs, rows_of
from branchify.workflows.train.options import TrainingOptions
from branchify.zoo.by_name import build_for_training, is_file, is_library_name


@dataclass(frozen=True)
class Source:
    """`model` is plain or an ensemble already. It may be the caller's own module, so it is never changed."""

    model: nn.Module
    is_trained: bool
    has_new_outputs: bool = False  # the rest is trained, and the last layer is not
    file: Path | None = None  # that the weights came from
    own_layers: nn.Module | None = None  # what `load` needs for a file of this model


def open_source(options: TrainingOptions, dataset: LabelledData) -> Source:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(options.seed)
        if options.checkpoint is None:
            return _as_named(options, dataset)
        file = checkpoint_file(options.checkpoint)
        if holds_model(file):
            return _from_saved_model(file, options, dataset)
        run = RunFiles(file.parent.parent)
        if file.parent.name == SNAPSHOTS and run.checkpoint_file.exists():
            return _with_weights(_from_saved_model(run.checkpoint_file, options, dataset), file, options)
        source = _with_weights(_built_for(file, options, dataset), file, options)
    info = ModelInfo.of(source.model)
    if not source.has_new_outputs and info.class_names is None:
        names = classes_as_numbered(dataset, options.class_order)
        if names != dataset.classes:  # the outputs are then put in the data's order, by these names
            info.with_changes(class_names=names).attach_to(source.model)
    return source


def _as_named(options: TrainingOptions, dataset: LabelledData, channels: int | None = None) -> Source:
    spec, classes = options.model, len(dataset.classes)
    if is_saved(spec):
        file = saved_model_file(check_path(spec))
        model = _trainable(load(file), file)
        return Source(model, options.pretrained or _was_trained_here(model), file=file, own_layers=model)
    if not isinstance(spec, str):
        model = _trainable(unwrap(spec), "The model")
        return Source(model, options.pretrained or _was_trained_here(model), own_layers=model)
    channels = options.input_size[0] if options.input_size else channels
    downloads = options.pretrained and options.checkpoint is None
    model = build_for_training(spec, classes, channels, downloads)
    original_classes = (ModelInfo.of(model).pretrained_cfg or {}).get("num_classes")
    has_new_outputs = downloads and is_library_name(spec) and original_classes != classes
    return Source(model, options.pretrained, has_new_outputs, own_layers=model)


def checkpoint_file(path: Path) -> Path:
    if path.is_dir() and not RunFiles(path).settings_file.exists():
        raise BranchifyError(
            f"{path} is a folder, and not a run of branchify train. Give one checkpoint in it, or make them "
            "one with branchify stack --distil."
        )
    return RunFiles(path).network_file() if path.is_dir() else path


def is_saved(spec: object) -> bool:
    if isinstance(spec, str):
        return is_file(spec) or RunFiles(check_path(spec)).settings_file.exists()
    return isinstance(spec, Path)


def holds_model(file: Path) -> bool:
    """Whether `save` wrote it, so that it has the network as well as the weights."""
    try:
        with safe_open(file, framework="pt") as opened:
            return "branchify.model" in (opened.metadata() or {})
    except (SafetensorError, OSError):
        return False  # another format, or a damaged file, which reading it will report


def _was_trained_here(model: nn.Module) -> bool:
    return isinstance(model, Ensemble) and ModelInfo.of(model).preprocessing is not None


def _trainable(model: nn.Module, origin: object) -> nn.Module:
    model = model.model if isinstance(model, Predictor) else model
    if isinstance(model, Stack):
        raise BranchifyError(
            f"{origin} is a stack of several models. Start from one of its checkpoints, or make them one "
            "with branchify stack --distil."
        )
    return model


def _from_saved_model(file: Path, options: TrainingOptions, dataset: LabelledData) -> Source:
    """The file has the network too, so MODEL only supplies any layers of the user's own."""
    named = None if is_saved(options.model) else _as_named(options, dataset).model
    model = _trainable(load(file, named), file)
    saved_as, named_as = (_architecture(one) for one in (model, named))
    if saved_as and named_as and saved_as != named_as:
        raise BranchifyError(f"{file} holds a {saved_as}, and MODEL is {named_as}. Leave MODEL out.")
    return Source(model, is_trained=True, file=file, own_layers=named or model)


def _architecture(model: nn.Module | None) -> str | None:
    config = None if model is None else ModelInfo.of(model).pretrained_cfg
    return (config or {}).get("architecture")


def _built_for(file: Path, options: TrainingOptions, dataset: LabelledData) -> Source:
    """A library's model takes its input channels from the checkpoint."""
    source = _as_named(options, dataset)
    if not isinstance(options.model, str) or not is_library_name(options.model):
        return source
    first_conv = next(iter(convs_of(source.model)), None)
    path = next((path for path, layer in source.model.named_modules() if layer is first_conv), None)
    saved = _saved_tensors(source.model, file, options).get(f"{path}.weight")
    if first_conv is None or saved is None or saved.ndim < 2 or saved.shape[1] == first_conv.in_channels:
        return source
    return _as_named(options, dataset, channels=saved.shape[1])


def _saved_tensors(model: nn.Module, file: Path, options: TrainingOptions) -> dict[str, torch.Tensor]:
    with warnings.catch_warnings(action="ignore"):  # the reading that counts says it once
        return Matcher(model, options.ema, options.key).by_name(file, read(file).tensors)


def _with_weights(source: Source, file: Path, options: TrainingOptions) -> Source:
    """A last layer stays new if the file's has another number of outputs."""
    model = private_copy(source.model)
    saved = _saved_tensors(model, file, options)
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, Weighted)}
    counts = {path: len(rows_of(layer)[0]) for path, layer in layers.items()}
    classes = next(reversed(counts.values()), None)
    saved_counts = {path: _outputs_of(saved.get(f"{path}.weight"), layers[path]) for path in layers}
    resized = [
        path for path in layers if counts[path] == classes and saved_counts[path] not in (None, classes)
    ]

    for path in resized:
        resize_outputs(layers[path], saved_counts[path] or 0)
    put(model, Checkpoints(model, options.ema, options.key).read(file).state)
    for path in resized:
        model.set_submodule(path, private_copy(source.model.get_submodule(path)))
    return Source(model, True, bool(resized), file, source.own_layers)


def _outputs_of(weight: torch.Tensor | None, layer: Weighted) -> int | None:
    if weight is None or weight.ndim != layer.weight.ndim:
        return None
    return weight.shape[1 if getattr(layer, "transposed", False) else 0]
