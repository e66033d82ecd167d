"""Open runs, saved models and checkpoints as members that agree on their classes and preprocessing."""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from branchify._utils.introspect import best_device
from branchify.core.answer import without_thresholds
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.core.task import TaskKind
from branchify.errors import BranchifyError
from branchify.files.modules import Writer
from branchify.files.origins import Origin, origin_of
from branchify.files.run_files import RunFiles
from branchify.files.saving import load
from branchify.nn.stack import Stack
from branchify.stacking.agreement import filled, without_history
from branchify.stacking.checkpoints import Checkpoints, architecture_of
from branchify.stacking.combine import build_stack, close_average, shares_of
from branchify.stacking.listing import Paths, list_files
from branchify.stacking.matching import OtherArchitecture
from branchify.stacking.members_task import members_task
from branchify.stacking.reading import saved_model_of
from branchify.stacking.weighting import Numbers
from branchify.workflows.checkpoint_models import model_for_checkpoint
from branchify.workflows.preprocessing import StatedPreprocessing, known_preprocessing
from branchify.zoo.by_name import is_file, is_library_name, own_layers


@dataclass(frozen=True)
class ReadingOptions:
    architectures: Sequence[str] = ()  # MODEL arguments, for the files that hold weights alone
    ema: bool | None = None
    key: str | None = None
    num_classes: int | None = None
    source: str | nn.Module | None = None  # or its factory, for saved models with layers of the user's own


@dataclass(frozen=True)
class Members:
    """Their weights stay in the files until they are asked for."""

    checkpoints: Checkpoints
    files: list[Path]
    copies: list[Path]  # of other files, and so left out

    @property
    def info(self) -> ModelInfo:
        """What they agree on, and all that they have seen."""
        return self.checkpoints.agreed(self.files)

    @property
    def infos(self) -> list[ModelInfo]:
        return list(map(self.checkpoints.info_of, self.files))

    def record(self, **facts: Any) -> None:
        """Fields of `ModelInfo` that have become known, for each member and all that is made from them."""
        for file, info in zip(self.files, self.infos, strict=True):
            self.checkpoints.infos[file] = info.with_changes(**facts)

    def load(self, file: Path) -> nn.Module:
        """With all that the members agree on, and only the images that it has seen itself."""
        info = filled(self.checkpoints.info_of(file), without_history(self.info))
        return info.attach_to(self.checkpoints.load(file))

    def stack(self, weights: Numbers | None = None, task: TaskKind | None = None) -> Stack:
        shares = shares_of(self.checkpoints, self.files, weights)
        return build_stack(self.checkpoints, shares, members_task(self.checkpoints, shares, None, task))

    def average(self, weights: Numbers | None = None) -> nn.Module | None:
        return close_average(self.checkpoints, shares_of(self.checkpoints, self.files, weights))


def open_members(
    given: Paths,
    reading: ReadingOptions = ReadingOptions(),
    stated: StatedPreprocessing = StatedPreprocessing(),  # noqa: B008
) -> Members:
    """On the best device, without any thresholds. Their preprocessing is None where it would be a guess."""
    files, specs = list_files(given), dict.fromkeys(reading.architectures)
    factories = (spec for spec in specs if not is_file(spec) and not is_library_name(spec))
    saved = {file: model for file in files if reading.key is None and (model := saved_model_of(file))}
    named = next(factories, None) if saved and reading.source is None else reading.source
    source = named if isinstance(named, nn.Module) else own_layers(named)
    bare = [file for file in files if file not in saved]
    if bare and not specs:
        raise BranchifyError(f"{bare[0]} has weights alone. Give their MODEL first, such as resnet18.")
    architectures = [_architecture_called(spec, bare, reading, source) for spec in specs if bare]
    readers = {file: architecture_of(file, architectures) for file in bare}
    by_model: dict[Path, Checkpoints] = {}
    by_structure = {_structure(reader.model): reader for reader in architectures if saved}
    for file, model in saved.items():
        if model not in by_model:
            reader = _reader(_network_in(model, source), reading)
            by_model[model] = by_structure.setdefault(_structure(reader.model), reader)
        readers[file] = by_model[model]
    checkpoints = architectures[0] if bare else readers[files[0]]
    checkpoints.others = {file: reader for file, reader in readers.items() if reader is not checkpoints}
    _record_preprocessing(checkpoints, sorted(readers, key=checkpoints.others.__contains__), stated)
    distinct = checkpoints.distinct_files(files)
    checkpoints.agreed(distinct)
    return Members(checkpoints, distinct, [file for file in files if file not in distinct])


def fed_like(first: Preprocessing, own: Preprocessing) -> Preprocessing:
    """For a library's settings. Another crop costs little, but another scale of pixels spoils the answers."""
    return replace(first, mean=own.mean, std=own.std)


def _record_preprocessing(checkpoints: Checkpoints, files: list[Path], stated: StatedPreprocessing) -> None:
    first = None
    for file in files:
        info = checkpoints.info_of(file)
        known = known_preprocessing(info.attach_to(copy.copy(checkpoints.reader_of(file).model)), stated)
        if known and info.preprocessing is None:
            known = fed_like(first := first or known, known)
        size = stated.size or info.input_size
        checkpoints.infos[file] = info.with_changes(preprocessing=known, input_size=size)


def _reader(model: nn.Module, reading: ReadingOptions) -> Checkpoints:
    return Checkpoints(model.to(best_device()), reading.ema, reading.key)


def _network_in(path: Path, source: nn.Module | None) -> nn.Module:
    run = RunFiles(path)
    is_unfinished = origin_of(path) is Origin.RUN and not run.model_file.exists()
    model = without_thresholds(load(run.checkpoint_file if is_unfinished else path, source))
    if isinstance(model, Stack):
        raise BranchifyError(f"{path} is a stack, and not one model. Give its members' files.")
    return model


def _structure(model: nn.Module) -> str:
    """Weights of the same shapes may still belong to another network, as with another stride."""
    incidental = {
        "frozen",
        "training",
        "plan",
        "_branchify_info",
        *(field.name for field in fields(ModelInfo)),
    }
    text = json.dumps(Writer().module(model))
    return repr(
        json.loads(text, object_hook=lambda part: {k: part[k] for k in sorted(part.keys() - incidental)})
    )


def _architecture_called(
    spec: str, files: list[Path], reading: ReadingOptions, source: nn.Module | None
) -> Checkpoints:
    """With the classes of the first file that it fits."""
    whole = _network_in(Path(spec), source) if is_file(spec) else None
    for file in files:
        try:
            model = whole or model_for_checkpoint(spec, file, reading.ema, reading.key, reading.num_classes)
            (reader := _reader(model, reading)).read(file)
            return reader
        except OtherArchitecture:
            if len(reading.architectures) == 1:
                raise
    raise BranchifyError(f"No checkpoint fits {spec}. Leave that MODEL out.")
