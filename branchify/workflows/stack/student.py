"""`branchify stack --distil`: the images that the student learns from, and the student."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil

import torch
from torch import Tensor, nn

from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.core.seen import SeenImages
from branchify.data.augment import Augment
from branchify.data.digests import digests_of
from branchify.data.images import Images
from branchify.data.samples import Sample
from branchify.data.sources import Sources
from branchify.errors import BranchifyError
from branchify.nn.ensemble import Ensemble
from branchify.rewrite.options import check_options
from branchify.rewrite.pipeline import rewrite
from branchify.stacking.combine import shares_of
from branchify.stacking.comparison import Candidate
from branchify.stacking.distilling import CheckpointTeachers
from branchify.stacking.trials import Trials
from branchify.workflows.image_model import required_preprocessing
from branchify.workflows.preprocessing import StatedPreprocessing
from branchify.workflows.stack.labelled_images import Roles, apart_from
from branchify.workflows.stack.members import Members
from branchify.workflows.stack.options import StackOptions
from branchify.workflows.train.recipe import PRESETS

DISTILLED = "distilled"
_NO_CLASS = "unlabelled"
_FITTED_BATCHES = 16


@dataclass(frozen=True)
class Unlabelled:
    """Shuffled batches of inputs, with new shifts and flips on each pass."""

    images: Images
    preprocessing: Preprocessing
    batch_size: int

    def __len__(self) -> int:
        return ceil(len(self.images) / self.batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        augment = Augment(PRESETS["cifar"], self.preprocessing, classes=1)
        order = torch.randperm(len(self.images)).split(self.batch_size)
        return (augment(*batch)[0] for batch in self.images.batches(order))


def images_to_distil_on(members: Members, roles: Roles, options: StackOptions) -> list[Sample]:
    """It also refuses whatever else would stop the student, before any work is done."""
    if options.n is not None and isinstance(members.checkpoints.model, Ensemble):
        raise BranchifyError("The checkpoints are branched already, and keep their branches. Leave out n.")
    check_options(options.n)
    further = Sources([options.unlabelled]) if options.unlabelled else ()
    named = [(each.name, each.image) for each in (*roles.training, *further)]
    samples = [Sample(name, _NO_CLASS, image) for name, image in named]
    if not (samples := apart_from([*roles.choosing, *roles.scoring], samples)):
        raise BranchifyError(
            "The student needs images to learn from, other than the held-out ones. Give data= with a train "
            "split, or any folder of images as unlabelled=."
        )
    required_preprocessing(members.load(members.files[0]), str(members.files[0]), StatedPreprocessing())
    return samples


def distilled(
    members: Members, trials: Trials, teacher: Candidate, samples: list[Sample], options: StackOptions
) -> tuple[nn.Module, Candidate, bool]:
    """The student, its row, and whether it is trained. The start stands unless validation finds it beaten."""
    info, shares = members.info, shares_of(members.checkpoints, members.files, teacher.weights)
    assert info.preprocessing is not None
    images = Images(samples, [_NO_CLASS], info.preprocessing.uncropped(), reused=True)
    loader = Unlabelled(images, info.preprocessing, options.batch_size)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        teachers = CheckpointTeachers(members.checkpoints, shares, loader, trials.task.kind)
        start, size = teachers.student(None, epochs=0), info.preprocessing.input_size
        if options.n is not None:
            # It is trained afterwards, so the split that follows the start most closely will do.
            branching = replace(
                check_options(options.n, input_size=size, tolerance=0.02, seed=0), must_follow=False
            )
            start = rewrite(start, branching, islice(loader, _FITTED_BATCHES))
        students = [start, teachers.student(start, options.distil)] if options.distil else [start]
        rows = [trials.scored(DISTILLED, student, teacher.weights) for student in students]
    is_no_gain = rows[0].on_fit and rows[0].rank_on_fit(options.by) <= rows[-1].rank_on_fit(options.by)
    kept = 0 if is_no_gain else -1
    lessons = ModelInfo(
        learned_from=SeenImages.of(digests_of(samples)),
        learned_more=not info.records_all_it_learned,
        chosen_by=trials.chosen_by,
    )
    student = (
        info.with_changes(task=trials.task)
        .having_seen(lessons, ModelInfo.of(students[kept]))
        .attach_to(students[kept])
    )
    return student, rows[kept], student is not start
