"""Which labelled images may score a trained model, or set its thresholds: those that it has not seen."""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

from branchify.core.info import ModelInfo
from branchify.core.seen import SeenImages, all_of
from branchify.core.task_finding import recorded_task
from branchify.data.datasets import open_dataset
from branchify.data.digests import digests_of
from branchify.data.folders import UNSPLIT, split_named
from branchify.data.labelled import LabelledData
from branchify.data.options import LabelOptions
from branchify.data.samples import Sample
from branchify.errors import BranchifyError
from branchify.nn.predictor import Predictor
from branchify.workflows.image_model import ImageModel


@dataclass(frozen=True)
class HeldOut:
    split: str
    samples: list[Sample]
    left_out: int  # because the model has seen them


def open_labelled(data: str | os.PathLike[str], options: LabelOptions, model: ImageModel) -> LabelledData:
    """The labels are read as the model has learned them."""
    return open_dataset(data, replace(options, task=_kind_of_labels(model)), model.info)


def images_to_score(
    dataset: LabelledData, data: str | os.PathLike[str], models: Sequence[ImageModel], split: str | None
) -> HeldOut:
    """By default the test split, else val, else all. A named split may be one that the model knows."""
    infos = [model.info for model in models]
    divided = as_it_was_divided(dataset, infos, split)
    name = _split_called(split, divided, ("test", "val", "train", UNSPLIT))
    may_have_learned_them = any(info.learned_more or info.held_out_from for info in infos)
    if divided is dataset and _is_undivided(dataset) and may_have_learned_them:
        require_word_that_it_is_new(data, split)
    if split is not None and name == "train":
        return HeldOut(name, divided.splits[name], 0)
    held_out = _whole(divided, name)
    for model in models:
        held_out = _not_learned(held_out, divided, model.info, model.title)
    if split is not None:
        return held_out
    advice = f"Give other images, or pass split={name!r} for a score that is a little too high."
    for model in models:
        why_none = f"chose the epoch or weights of {model.title}. {advice}"
        held_out = _without(held_out, _chosen_by(divided, name, [model.info]), why_none)
    return held_out


def images_to_fit_on(
    dataset: LabelledData, data: str | os.PathLike[str], info: ModelInfo, title: str, split: str | None
) -> HeldOut:
    """By default the val split, else all. They are in a random order, and the model owes them nothing."""
    divided = as_it_was_divided(dataset, [info], split)
    name = _split_called(split, divided, ("val", UNSPLIT))
    if name == "train":
        raise BranchifyError("A model is too sure of its training images to set thresholds on. Use val.")
    if name == UNSPLIT and not info.records_all_it_learned:
        require_word_that_it_is_new(data, split)
    advice = "Give other images."
    if "test" in divided.splits and name != "test":
        advice += " Those of split='test' will do, but are then no longer a test."
    held_out = _without(
        _not_learned(_whole(divided, name), divided, info, title),
        _chosen_by(divided, name, [info]),
        f"chose the epoch or weights of {title}, so what is fitted on them would be too hopeful. {advice}",
    )
    return replace(held_out, samples=random.Random(0).sample(held_out.samples, len(held_out.samples)))


def independent(samples: Sequence[Sample]) -> list[Sample]:
    """One of each group, such as a patient, and one of each set of copies."""
    without_copies = dict(zip(digests_of(samples), samples, strict=True))
    return list({sample.group or digest: sample for digest, sample in without_copies.items()}.values())


def calibrated_on(predictor: Predictor, samples: Sequence[Sample]) -> Predictor:
    """Records them, so that `evaluate` does not take them for a test of its promises."""
    info = ModelInfo.of(predictor).with_changes(calibrated_on=SeenImages.of(digests_of(samples)))
    return info.attach_to(predictor)


def unseen_by(infos: Sequence[ModelInfo], dataset: LabelledData, split: str) -> list[Sample]:
    """Those of a split that none of the models learned from or was chosen on."""
    known = _learned(dataset, split, infos) | _chosen_by(dataset, split, infos)
    return [sample for sample in dataset.splits[split] if id(sample) not in known]


def as_it_was_divided(dataset: LabelledData, infos: Sequence[ModelInfo], split: str | None) -> LabelledData:
    """A folder without splits that a model was trained from: what it learned is train, and the rest val."""
    if split == UNSPLIT:
        return dataset
    for fingerprint in (info.held_out_from for info in infos if info.learned_from is None):
        if fingerprint and dataset.matching(fingerprint).fingerprint == fingerprint:
            return dataset.for_training(fingerprint)
    if not _is_undivided(dataset):
        return dataset
    samples = [sample for part in dataset.splits.values() for sample in part]
    learned = _among(all_of(info.learned_from for info in infos), samples)
    sides = {
        name: [s for s in samples if (id(s) in learned) == (name == "train")] for name in ("train", "val")
    }
    return replace(dataset, splits=sides, was_divided=True) if learned else dataset


def _is_undivided(dataset: LabelledData) -> bool:
    return set(dataset.splits) <= {"train", UNSPLIT}


def require_word_that_it_is_new(data: str | os.PathLike[str], split: str | None) -> None:
    if split is None and split_named(Path(data).resolve().stem) not in ("val", "test"):
        raise BranchifyError(
            f"{data} has no splits, and the model does not record whether it was trained on these images. "
            f"If it has seen none of them, pass split={UNSPLIT!r}. Otherwise give data with a val split."
        )


def _split_called(asked: str | None, dataset: LabelledData, usual: Sequence[str]) -> str:
    found = " and ".join(dataset.splits)
    if asked is None:
        if name := next((name for name in usual if name in dataset.splits), None):
            return name
        raise BranchifyError(
            f"The data has {found}, and no val split. Give a folder of images that the model was not trained "
            "on. The test folder will do, but its scores are then no longer a test."
        )
    if (name := UNSPLIT if asked == UNSPLIT else split_named(asked)) not in dataset.splits or name is None:
        raise BranchifyError(f"The data has no {asked!r} split, only {found}.")
    return name


def _learned(dataset: LabelledData, split: str, infos: Sequence[ModelInfo]) -> set[int]:
    """A model without a record is taken to have learned the data's own training images."""
    samples, training = dataset.splits[split], dataset.splits.get("train", []) if split != "train" else []
    learned = _among(all_of(info.learned_from for info in infos), samples)
    if not all(info.records_all_it_learned for info in infos):
        learned |= _among(SeenImages.of(digests_of(training)), samples)
    return learned


def _whole(dataset: LabelledData, split: str) -> HeldOut:
    training = dataset.splits.get("train", []) if split != "train" and dataset.was_divided else []
    return HeldOut(split, dataset.splits[split], len(training))


def _not_learned(held_out: HeldOut, dataset: LabelledData, info: ModelInfo, title: str) -> HeldOut:
    learned = _learned(dataset, held_out.split, [info])
    return _without(held_out, learned, f"are ones that {title} was trained on. Give others.")


def _chosen_by(dataset: LabelledData, split: str, infos: Sequence[ModelInfo]) -> set[int]:
    samples = dataset.splits[split]
    if split in ("val", UNSPLIT) and any(
        i.chosen_by is None and i.chosen_on == dataset.fingerprint for i in infos
    ):
        return set(map(id, samples))
    return _among(all_of(info.chosen_by for info in infos), samples)


def _among(record: SeenImages | None, samples: Sequence[Sample]) -> set[int]:
    """The ids of the samples that the record holds, and of those in a group with one."""
    if not record:
        return set()
    held = list(compress(samples, record.holds(digests_of(samples))))
    groups = {sample.group for sample in held} - {None}
    return {*map(id, held), *(id(sample) for sample in samples if sample.group in groups)}


def _without(held_out: HeldOut, seen: set[int], why_none: str) -> HeldOut:
    kept = [sample for sample in held_out.samples if id(sample) not in seen]
    if not kept:
        raise BranchifyError(f"All of these images {why_none}")
    return HeldOut(held_out.split, kept, held_out.left_out + len(held_out.samples) - len(kept))


def _kind_of_labels(model: ImageModel) -> str | None:
    """How to read a label file. None leaves it to the file."""
    if model.stated_task == "multiclass":
        return model.stated_task
    if model.stated_task is None and recorded_task(model.network) is None:
        return None
    if model.task.kind != "multilabel":
        return model.task.kind
    # Sigmoid outputs can also have learned one class for each image.
    if model.outputs == 1:
        return "multilabel" if len(model.names) == 1 else "multiclass"
    return None if model.task.gives_probabilities else "multilabel"
