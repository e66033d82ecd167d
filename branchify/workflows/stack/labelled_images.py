"""The labelled images of `branchify stack`: which of them choose, which score, and which only train."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from branchify.core.info import ModelInfo
from branchify.core.seen import SeenImages
from branchify.data.datasets import BUILT_IN, open_dataset
from branchify.data.digests import digests_of
from branchify.data.folders import UNSPLIT, split_named
from branchify.data.images import ImageBatches
from branchify.data.labelled import LabelledData
from branchify.data.options import LabelOptions
from branchify.data.samples import Sample
from branchify.files.run_files import RunFiles
from branchify.stacking.agreement import agreed_info
from branchify.stacking.halves import HeldOutBatches, every_second
from branchify.stacking.reading import saved_model_of
from branchify.workflows.held_out import (
    as_it_was_divided,
    open_labelled,
    require_word_that_it_is_new,
    unseen_by,
)
from branchify.workflows.image_model import ImageModel
from branchify.workflows.preprocessing import StatedPreprocessing, choose_input_size, choose_preprocessing
from branchify.workflows.stack.members import Members, fed_like
from branchify.workflows.stack.options import StackOptions

_TRAINING_IMAGES = 2048  # enough for norms' statistics, and for losses to a few percent


@dataclass(frozen=True)
class Data:
    """A `data` argument, and how to read its labels."""

    location: str
    labels: LabelOptions

    @classmethod
    def of_run(cls, file: Path, stated: LabelOptions) -> "Data | None":
        """What the run that holds this model or snapshot was trained on, if that is still there."""
        run = RunFiles((saved_model_of(file) or file).parent)
        settings = run.read_settings() if run.settings_file.exists() else {}
        if not (location := settings.get("data")) or not (location in BUILT_IN or Path(location).exists()):
            return None
        unstated = [name for name, value in vars(stated).items() if value is None and name != "task"]
        return cls(location, replace(stated, **{name: settings.get(name) for name in unstated}))


def opened_for(members: Members, data: Data, options: StackOptions) -> tuple[LabelledData, ImageModel]:
    """The members take from the data what they do not record: their classes, and a guess at preprocessing."""
    file, dataset = members.files[0], None
    if members.info.preprocessing is None:
        dataset = open_dataset(data.location, data.labels, members.info)
        _guess_preprocessing(members, dataset, options.preprocessing)
    task = data.labels.task
    model = ImageModel.of(members.load(file), str(file), StatedPreprocessing(), task, "multiclass")  # type: ignore[arg-type]
    dataset = dataset or open_labelled(data.location, data.labels, model)
    model = model.for_labels_of(dataset)
    if members.info.class_names is None:
        members.record(
            class_names=model.classes_in(dataset, options.class_order),
            label_columns=dataset.label_columns,
            mask_values=dataset.mask_values,
            ignored_value=dataset.ignored_value,
        )
    return dataset, model


def _guess_preprocessing(members: Members, dataset: LabelledData, stated: StatedPreprocessing) -> None:
    networks = {str(file): members.checkpoints.reader_of(file).model for file in members.files}
    size = choose_input_size(first := members.checkpoints.model, stated, dataset, is_trained=True)
    usual = {m: choose_preprocessing(m, stated, dataset, size, True) for m in {first, *networks.values()}}
    agreed_info(
        {file: ModelInfo(preprocessing=fed_like(usual[first], usual[m])) for file, m in networks.items()}
    )
    members.record(preprocessing=usual[first])


@dataclass(frozen=True)
class Roles:
    choosing: list[Sample]
    scoring: list[Sample]
    training: list[Sample]
    left_out: int  # images that would have been held out, had no member seen them

    def held_out(self, info: ModelInfo, batch_size: int) -> HeldOutBatches | None:
        parts = [batches_of(part, info, batch_size) for part in (self.choosing, self.scoring) if part]
        chosen_by = SeenImages.of(digests_of(self.choosing)) if self.choosing else None
        chooses = torch.ones(len(self.choosing), dtype=torch.bool)
        return HeldOutBatches(parts, chooses, chosen_by) if parts else None

    def shuffled_training(self, info: ModelInfo, batch_size: int) -> ImageBatches | None:
        some = random.Random(0).sample(self.training, min(len(self.training), _TRAINING_IMAGES))
        return batches_of(some, info, batch_size) if len(some) > 1 else None


def roles_in(dataset: LabelledData, data: str, infos: Sequence[ModelInfo], split: str | None) -> Roles:
    """Test images only score. Without any, half of the other held-out images do."""
    divided = as_it_was_divided(dataset, infos, None)
    is_known = (i.records_all_it_learned or (divided.was_divided and i.held_out_from) for i in infos)
    if UNSPLIT in dataset.splits and not all(is_known):
        require_word_that_it_is_new(data, split)
    names = [name for name in divided.splits if name != "train"]
    is_all_test = "val" not in dataset.splits and split_named(Path(data).resolve().stem) == "test"
    tests = [name for name in names if name == "test" or is_all_test]
    # An image that chose a member's epoch may choose again, but cannot score.
    as_learners = [info.with_changes(chosen_by=None, chosen_on=None) for info in infos]
    choosing = [s for name in names if name not in tests for s in unseen_by(as_learners, divided, name)]
    may_score = [s for name in tests or names for s in unseen_by(infos, divided, name)]
    if not tests:
        keys = [sample.group or digest for sample, digest in zip(choosing, digests_of(choosing), strict=True)]
        half, is_free = (
            every_second(keys, [sample.class_name for sample in choosing]),
            set(map(id, may_score)),
        )
        choosing = [s for s, is_in in zip(choosing, half, strict=True) if is_in or id(s) not in is_free]
    scoring = apart_from(choosing, may_score)
    held_out = sum(len(part) for name, part in dataset.splits.items() if name != "train")
    return Roles(choosing, scoring, divided.splits.get("train", []), held_out - len(choosing) - len(scoring))


def apart_from(taken: Sequence[Sample], samples: Sequence[Sample]) -> list[Sample]:
    """Those that are no copy of a taken one, nor in a group with one."""
    digests, groups = set(digests_of(taken)), {sample.group for sample in taken} - {None}
    pairs = zip(samples, digests_of(samples), strict=True)
    return [sample for sample, digest in pairs if digest not in digests and sample.group not in groups]


def batches_of(samples: Sequence[Sample], info: ModelInfo, batch_size: int) -> ImageBatches:
    assert info.preprocessing is not None
    return ImageBatches(samples, list(map(str, info.class_names or ())), info.preprocessing, batch_size)
