"""What `branchify stack` does: from runs, saved models or checkpoints, and images, to one saved model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from branchify._utils.text import Table, counted
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.errors import BranchifyError
from branchify.files.origins import Origin, origin_of
from branchify.files.results import check_result, write_result
from branchify.files.run_files import SNAPSHOTS, RunFiles
from branchify.files.saving import to_bytes
from branchify.metrics.wording import number
from branchify.stacking.comparison import Candidate, Comparison
from branchify.stacking.listing import RESULT_NOTE, is_result, list_files, training_order
from branchify.stacking.members_task import members_task
from branchify.stacking.reading import saved_model_of
from branchify.stacking.trials import AT_CHANCE, Trials
from branchify.workflows.preprocessing import in_words
from branchify.workflows.stack.folds import OutOfFold, out_of_fold
from branchify.workflows.stack.labelled_images import Data, Roles, opened_for, roles_in
from branchify.workflows.stack.members import Members, ReadingOptions, open_members
from branchify.workflows.stack.options import StackOptions
from branchify.workflows.stack.student import distilled, images_to_distil_on

_FEWEST_TO_CHOOSE = 50  # images; with fewer, the best candidate is so by chance


@dataclass(frozen=True)
class Stacked:
    comparison: Comparison
    picked: Candidate
    preprocessing: Preprocessing | None  # that the result records
    left_out: int
    folds: OutOfFold | None
    remarks: list[str]
    out: Path | None

    @property
    def document(self) -> dict[str, Any]:
        """What `--json` prints."""
        return self.comparison.to_dict() | {
            "picked": self.picked.name,
            "weights": self.picked.weights,
            "preprocessing": self.preprocessing and self.preprocessing.timm_arguments(),
            "left_out": self.left_out,
            "out_of_fold": self.folds and self.folds.to_dict(),
            "out": self.out and str(self.out),
        }

    @property
    def text(self) -> str:
        shares = zip(self.comparison.paths, self.picked.weights, strict=True)
        weights = Table([f"In {self.picked.name}", "Weight"], [[str(f), number(w)] for f, w in shares if w])
        saved = (
            f"Saved {self.picked.name} as {self.out}" if self.out else "Nothing was saved: no out= is given."
        )
        was_tried = self.comparison.fitted_on or self.comparison.scored_on
        parts = self.comparison if was_tried else None, self.folds, weights, "\n".join([*self.remarks, saved])
        return "\n\n".join(str(part) for part in parts if part is not None)


def stack_saved(model: str, paths: Sequence[Path], options: StackOptions) -> Stacked:
    """`model` and `paths` are the command's arguments."""
    architectures, given = _arguments(model, paths)
    files, out = list_files(given), options.out
    if out is None and not paths and origin_of(model) is Origin.RUN:
        out = RunFiles(Path(model)).stack_file
    if out is not None:
        check_result(
            out, (".safetensors",), options.overwrite or is_result(out), [model, *options.also, *files]
        )
    reading = ReadingOptions(
        [*architectures, *options.also], options.ema, options.key, options.num_classes, options.source
    )
    members = open_members(files, reading, options.preprocessing)
    is_guessed = members.info.preprocessing is None
    roles, trials, folds = _trials(members, Path(model), options)
    lessons = None if options.distil is None else images_to_distil_on(members, roles, options)
    comparison = trials.comparison(options.losses, options.budget, options.by)
    remarks = _remarks(members, roles, comparison)
    pick = options.pick or "best"
    if options.pick is None and 0 < len(roles.choosing) < _FEWEST_TO_CHOOSE:
        pick = "stack-equal"
        remarks.append(
            f"The members weigh the same, since the best on {counted(len(roles.choosing), 'image')} may be "
            f"so by chance. Give at least {_FEWEST_TO_CHOOSE} to choose on, or pass pick='best'."
        )

    if lessons is None:
        picked, result = comparison[pick], comparison.build(pick)
    else:
        teacher = comparison["stack-fitted" if pick == "best" and roles.choosing else pick]
        result, picked, is_trained = distilled(members, trials, teacher, lessons, options)
        comparison = replace(comparison, candidates=(*comparison.candidates, picked))
        if options.distil and not is_trained:
            remarks.append(
                "Training made the student no better, so it is its start. Give more images or epochs."
            )
    preprocessing = members.info.preprocessing
    remarks += [f"Images: {in_words(preprocessing)}"] if preprocessing else []
    if are_at_chance := roles.choosing and trials.are_at_chance():
        remarks.append(AT_CHANCE)
    if is_guessed and (are_at_chance or not roles.choosing):
        preprocessing = None
        _forget_preprocessing(result)
        remarks.append(
            "The result records no preprocessing, since no validation images bear out a guess. "
            "State it with input_size=, mean= and std=."
        )
    if out is not None:
        write_result(out, to_bytes(result, notes={RESULT_NOTE: picked.name}))
    return Stacked(comparison, picked, preprocessing, roles.left_out, folds, remarks, out)


def _arguments(model: str, paths: Sequence[Path]) -> tuple[list[str], list[Path]]:
    """The architecture, if MODEL is one, and the paths of the members."""
    origin, first, paths = origin_of(model), Path(model), sorted(paths, key=training_order)
    if origin is Origin.NAME and not paths and not first.is_dir():
        raise BranchifyError(
            f"{model} is not a run of branchify train. Give a MODEL, and then its checkpoints."
        )
    if origin is Origin.RUN and not paths and not (first / SNAPSHOTS).is_dir():
        raise BranchifyError(f"The run in {model} has no snapshots. Train with some, or give further runs.")
    if origin is Origin.NAME and paths:
        return [model], paths
    if not paths or origin not in (Origin.RUN, Origin.SAVED_MODEL) or not first.exists():
        return [], [first, *paths]
    files = list_files(paths)
    are_whole = [saved_model_of(file) == file for file in files]
    if origin is Origin.RUN and (any(are_whole) or Origin.RUN in map(origin_of, paths)):
        return [], [first, *paths]
    if origin is Origin.SAVED_MODEL and all(are_whole) and not any(map(first.samefile, files)):
        raise BranchifyError(
            f"As the MODEL, {model} would not be among the inputs that are combined. To combine it too, "
            f"name it twice. To leave it out, put {files[0]} in its place."
        )
    return [model], paths


def _trials(members: Members, model: Path, options: StackOptions) -> tuple[Roles, Trials, OutOfFold | None]:
    """Without `data`, each member's is its run's. Only data that they share can compare the candidates."""
    stated = Data(options.data, options.labels) if options.data else None
    of_model = Data.of_run(RunFiles(model).model_file, options.labels) if model.is_dir() else None
    own = {file: stated or Data.of_run(file, options.labels) or of_model for file in members.files}
    first = own[members.files[0]]
    data = first if all(each == first for each in own.values()) else None
    roles, assumed, ignore_index = Roles([], [], [], 0), None, None
    if data:
        dataset, image_model = opened_for(members, data, options)
        roles = roles_in(dataset, data.location, members.infos, options.split)
        assumed, ignore_index = image_model.task.kind, dataset.task.ignore_index
    folds = out_of_fold(members, own, options.batch_size)
    if folds and len(roles.choosing) < _FEWEST_TO_CHOOSE:  # they are strays
        roles = replace(roles, choosing=[], left_out=roles.left_out + len(roles.choosing))
    if stated and not (roles.choosing or roles.scoring or folds or options.distil is not None):
        raise BranchifyError(
            f"{stated.location} has only images that the checkpoints were trained on. "
            "Add a val split, or leave out data."
        )
    if not roles.choosing and (options.budget, options.by) != (StackOptions.budget, StackOptions.by):
        raise BranchifyError(
            "budget= and by= need validation images. Give them as data=, or leave those out."
        )
    kind: Any = options.labels.task
    task = members_task(members.checkpoints, members.files, None, kind, assumed, ignore_index)
    held_out = roles.held_out(members.info, options.batch_size)
    train = roles.shuffled_training(members.info, options.batch_size)
    return roles, Trials(members.checkpoints, members.files, task, held_out, train), folds


def _remarks(members: Members, roles: Roles, comparison: Comparison) -> list[str]:
    remarks = [f"{file} is a copy of another checkpoint, which counts once." for file in members.copies]
    if roles.left_out:
        remarks.append(f"{counted(roles.left_out, 'image')} left out, as learned, used to choose, or a copy.")
    if not comparison.fitted_on:
        remarks.append("No labels chose anything. That needs validation images that no member learned.")
    if not comparison.scored_on:
        remarks.append("Not scored. That needs test images that no member has seen.")
    return remarks


def _forget_preprocessing(model: nn.Module) -> None:
    for module in model.modules():
        if ModelInfo.of(module).preprocessing:
            del vars(module)["preprocessing"]
