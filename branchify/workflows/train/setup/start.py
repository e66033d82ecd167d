"""The network that a run starts from: MODEL, with the weights of a checkpoint if there is one."""

import os
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from branchify._utils.checks import check_path
from branchify._utils.introspect import private_copy, unwrap
from branchify.core.answer import Answering, without_thresholds, wrong_kind
from branchify.core.info import ModelInfo
from branchify.core.seen import SeenImages
from branchify.core.task_finding import require_predictions
from branchify.errors import BranchifyError
from branchify.files.header import MODEL_KEY
from branchify.files.origins import Origin, origin_of, saved_model_file
from branchify.files.run_files import SNAPSHOTS, RunFiles
from branchify.files.saving import load
from branchify.files.tensor_files import metadata_of
from branchify.nn.ensemble import Ensemble
from branchify.rewrite.analyse.learning import looks_trained
from branchify.stacking.agreement import filled
from branchify.stacking.checkpoints import Checkpoints
from branchify.workflows.checkpoint_models import model_for_checkpoint
from branchify.workflows.train.options import StartOptions
from branchify.zoo.by_name import build_for_training, is_library_name


@dataclass(frozen=True)
class Start:
    model: nn.Module  # the run's own copy, plain or an ensemble already
    is_trained: bool
    seen: ModelInfo  # what its weights record, before any change of classes
    own_layers: nn.Module  # what `load` needs for a file of this model
    file: Path | None = None  # that the weights came from
    has_new_outputs: bool = False  # the rest is trained, and the last layer is not


def open_start(options: StartOptions, classes: int, channels: int | None) -> Start:
    """A name is built with these `classes` and `channels`, unless a checkpoint has others."""
    given = options.model
    if options.checkpoint is not None:
        return _from_checkpoint(options, _file_of(options.checkpoint), classes)
    if isinstance(given, str) and is_library_name(given):
        model = build_for_training(given, classes, channels, options.pretrained)
        is_new = (ModelInfo.of(model).pretrained_cfg or {}).get("num_classes") != classes
        # A library's weights for another task than this one did not learn these images.
        seen = ModelInfo(learned_from=SeenImages() if is_new else None)
        return Start(model, options.pretrained, seen, model, has_new_outputs=options.pretrained and is_new)
    file = _saved_file(given)
    model = load(file) if file else _built(given, classes)
    return _start_with(model, options.pretrained, model, file)


def _from_checkpoint(options: StartOptions, file: Path, classes: int) -> Start:
    given, run = options.model, RunFiles(file.parent.parent)
    saved = None if given is None else _saved_file(given)
    if _holds_model(file) or (file.parent.name == SNAPSHOTS and run.settings_file.exists()):
        # The network is saved too, so MODEL only supplies any layers of the user's own.
        named = None if given is None or saved else _built(given, classes)
        of_run = run.model_file if run.model_file.exists() else run.checkpoint_file
        model = load(file if _holds_model(file) else of_run, named)
        _require_one_architecture(file, model, named)
        own_layers = named or model
    elif given is None:
        raise BranchifyError(f"{file} has weights alone. Give their model too, such as resnet18.")
    else:
        spec = given if isinstance(given, str) and not saved else _trainable(load(saved) if saved else given)
        own_layers = model = model_for_checkpoint(spec, file, options.ema, options.key, classes)
    if not _holds_model(file):
        model = Checkpoints(model, options.ema, options.key).load(file)
    return _start_with(model, True, own_layers, file)


def _start_with(given: nn.Module, is_said_trained: bool, own_layers: nn.Module, file: Path | None) -> Start:
    model = private_copy(_trainable(given), "cpu").float()
    # What is wrapped round a network may know its classes and images, but its thresholds are left behind.
    inner = ModelInfo.of(model)
    info = filled(inner, ModelInfo.of(given)).with_changes(
        calibration=None, chosen_by=inner.chosen_by, task=None
    )
    is_of_a_run = info.learned_from is not None or (isinstance(model, Ensemble) and bool(info.preprocessing))
    is_trained = is_said_trained or is_of_a_run or looks_trained(model)
    return Start(info.attach_to(model), is_trained, info, own_layers, file)


def _trainable(given: object) -> nn.Module:
    require_predictions(model := without_thresholds(unwrap(given)))
    if isinstance(model, Answering) and not isinstance(model, Ensemble):
        raise wrong_kind(model, "train", "Start from a network that it was made of, or distil it into one.")
    return model


def _built(given: object, classes: int) -> nn.Module:
    return build_for_training(given, classes, None, False) if isinstance(given, str) else unwrap(given)


def _saved_file(given: object) -> Path | None:
    """None for a name or a module."""
    if not isinstance(given, str | os.PathLike) or (origin := origin_of(given)) is Origin.NAME:
        return None
    path = check_path(given)
    if path.exists() and origin is Origin.CHECKPOINT:
        raise BranchifyError(f"{path} has weights alone. Give it as checkpoint=, and their model as MODEL.")
    return RunFiles(path).network_file() if origin is Origin.RUN else saved_model_file(path)


def _file_of(checkpoint: Path) -> Path:
    origin = origin_of(checkpoint)
    if origin is Origin.FOLDER:
        raise BranchifyError(
            f"{checkpoint} is a folder, and not a run of branchify train. Give one checkpoint in it, or "
            "make them one with branchify stack."
        )
    if origin in (Origin.ONNX, Origin.PROGRAM) or not checkpoint.exists():
        return saved_model_file(checkpoint)  # refuses it
    return RunFiles(checkpoint).network_file() if origin is Origin.RUN else checkpoint


def _holds_model(file: Path) -> bool:
    return MODEL_KEY in metadata_of(file)


def _require_one_architecture(file: Path, saved: nn.Module, named: nn.Module | None) -> None:
    configs = (ModelInfo.of(model).pretrained_cfg or {} for model in (saved, named or saved))
    saved_as, named_as = (config.get("architecture") for config in configs)
    if saved_as and named_as and saved_as != named_as:
        raise BranchifyError(f"{file} holds a {saved_as}, and MODEL is {named_as}. Leave MODEL out.")
