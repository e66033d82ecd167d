"""The models that `deploy` is given, and those that can be made from them without training."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import nn

from branchify._utils.introspect import private_copy
from branchify.core.answer import without_thresholds
from branchify.core.info import ModelInfo
from branchify.core.task import TaskKind
from branchify.core.task_finding import recorded_task
from branchify.engines.engine_model import unoptimized
from branchify.errors import BranchifyError
from branchify.files.origins import Origin, origin_of
from branchify.files.run_files import RunFiles
from branchify.files.saving import load, save
from branchify.nn.stack import Stack
from branchify.stacking.agreement import filled
from branchify.stacking.listing import list_files
from branchify.workflows.image_model import RunOrModel
from branchify.workflows.preprocessing import StatedPreprocessing
from branchify.workflows.stack.members import Members, ReadingOptions, open_members

AVERAGE, STACK = "averaged weights", "stack"


@dataclass(frozen=True)
class Source:
    """A network that candidates are made from."""

    name: str
    architecture: object  # networks with the same one take the same time
    build: Callable[[], nn.Module | None]  # None if it does not apply


@dataclass(frozen=True)
class GivenModels:
    members: Members
    names: dict[Path, str]
    stack_weights: dict[Path, float]  # if all that was given is one stack

    def sources(self, task: TaskKind) -> list[Source]:
        """The user's own model comes first."""
        members, reader_of = self.members, self.members.checkpoints.reader_of
        alone = [Source(self.names[f], reader_of(f), partial(members.load, f)) for f in members.files]
        if len(alone) == 1:
            return alone
        weights = [self.stack_weights.get(file, 1.0) for file in members.files]
        average = Source(AVERAGE, alone[0].architecture, partial(members.average, weights))
        stack = Source(STACK, STACK, partial(members.stack, weights, task))
        return [stack, *alone, average] if self.stack_weights else [*alone, average, stack]


def open_given(
    given: Sequence[RunOrModel], reading: ReadingOptions, stated: StatedPreprocessing, scratch: Path
) -> GivenModels:
    """Names of architectures go with the files that hold weights alone. A stack stands for its members."""
    architectures = [each for each in given if isinstance(each, str) and _is_architecture(each)]
    models = [each for each in given if each not in architectures]
    if not models:
        found = f"{architectures[0]} is no file or folder" if architectures else "No model is given"
        raise BranchifyError(f"{found}. Give runs, saved models, or an architecture and its checkpoints.")
    names: dict[Path, str] = {}
    weights: dict[Path, float] = {}

    def saved(network: nn.Module, name: str) -> Path:
        nonlocal reading
        if reading.source is None:  # a module is the source of its own layers
            reading = replace(reading, source=network)
        save(network, file := scratch / f"given{len(names)}.safetensors")
        names[file] = name
        return file

    for name, model in [pair for index, each in enumerate(models, 1) for pair in _named(each, index)]:
        network = _network_in(model, reading)
        if isinstance(network, Stack):
            for index, member in enumerate(_members_of(network)):
                weights[saved(member, f"member {index + 1} of {name}")] = network.weights[index].item()
        elif isinstance(model, Path):
            names.setdefault(model, name)
        elif network is not None:
            saved(network, name)
    members = open_members(list(names), replace(reading, architectures=architectures), stated)
    return GivenModels(members, names, weights if len(models) == 1 and len(weights) == len(names) else {})


def _is_architecture(given: str) -> bool:
    return origin_of(given) is Origin.NAME and not Path(given).exists()


def _named(given: RunOrModel, index: int) -> list[tuple[str, Path | nn.Module]]:
    if isinstance(given, nn.Module):
        return [(f"model {index}", given)]
    if origin_of(given) is Origin.RUN:
        return [(os.fspath(given), RunFiles(Path(given).expanduser()).network_file())]
    return [(str(file), file) for file in list_files(given)]


def _network_in(model: Path | nn.Module, reading: ReadingOptions) -> nn.Module | None:
    """None for weights alone."""
    if isinstance(model, nn.Module):
        return private_copy(without_thresholds(unoptimized(model)))
    is_whole = origin_of(model) is Origin.SAVED_MODEL and reading.key is None
    source = reading.source if isinstance(reading.source, nn.Module) else None
    return without_thresholds(load(model, source)) if is_whole else None


def _members_of(stack: Stack) -> list[nn.Module]:
    """Each with what the stack records, and all the images that it has seen."""
    info, task = ModelInfo.of(stack), recorded_task(stack)
    task = task and replace(task, gives_probabilities=stack.members_give_probabilities)
    shared = info.with_changes(task=task, calibration=None)
    return [filled(ModelInfo.of(each), shared).having_seen(info).attach_to(each) for each in stack.members]
