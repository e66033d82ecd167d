"""The steps of `deploy`, each on its own images."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from branchify.core.info import ModelInfo
from branchify.core.seen import SeenImages
from branchify.data.digests import digests_of
from branchify.data.folders import UNSPLIT
from branchify.data.images import ImageBatches
from branchify.data.samples import Sample
from branchify.decide.calibrate import fewest_inputs, fit_predictor, require_classifier
from branchify.engines.onnx_checksum import sealed
from branchify.engines.onnx_files import open_onnx
from branchify.errors import BranchifyError
from branchify.metrics.decisions import calibrated_scores
from branchify.metrics.evaluation import Evaluation, compare
from branchify.metrics.intervals import share_interval
from branchify.workflows.calibrate import warn_of_absent_classes
from branchify.workflows.deploy import timing
from branchify.workflows.deploy.candidates import Builder, Built, say
from branchify.workflows.deploy.choice import Candidate
from branchify.workflows.deploy.given_models import STACK, GivenModels
from branchify.workflows.deploy.image_parts import FEWEST, divide, unlabelled_images
from branchify.workflows.deploy.judge import Judge
from branchify.workflows.held_out import calibrated_on
from branchify.workflows.image_model import ImageModel
from branchify.workflows.preprocessing import StatedPreprocessing, in_words
from branchify.workflows.stack.labelled_images import Data, opened_for
from branchify.workflows.stack.options import StackOptions

_BATCH, _BATCH_OF_MASKS = 16, 4


@dataclass(frozen=True)
class Settings:
    data: Data
    split: str | None
    unlabelled: bool
    class_order: str | None
    preprocessing: StatedPreprocessing
    risk: float | None
    coverage: float | None
    turn_away: float | None
    batch_size: int


class DeployJob:
    """Making one opens the images and divides them, so that what is wrong shows before the slow work."""

    def __init__(self, given: GivenModels, settings: Settings) -> None:
        members, data, self.settings = given.members, settings.data, settings
        self._is_guessed = members.info.preprocessing is None
        dataset, self.classes = unlabelled_images(data.location, settings.unlabelled), None
        if dataset is None:
            options = StackOptions(class_order=settings.class_order, preprocessing=settings.preprocessing)
            dataset, self.model = opened_for(members, data, options)
            self.classes = tuple(map(str, members.info.class_names or ()))
        else:
            first, kind = members.files[0], data.labels.task
            self.model = ImageModel.of(members.load(first), given.names[first], StatedPreprocessing(), kind)  # type: ignore[arg-type]
        self.risk, self.coverage = (settings.risk, settings.coverage) if self.classes else (None, None)
        self.is_classifier, to_calibrate = False, None
        with suppress(BranchifyError):
            require_classifier("deploy", self.model.task, self.model.example)
            self.is_classifier = True
        if self.is_classifier:
            to_calibrate = max(FEWEST, *fewest_inputs(self.risk, self.coverage).values(), 0)
        split = settings.split if self.classes else UNSPLIT
        titled = [(given.names[file], info) for file, info in zip(members.files, members.infos, strict=True)]
        self.parts = divide(dataset, data.location, titled, split, to_calibrate)
        if self.is_classifier and self.classes:
            warn_of_absent_classes(self.parts.calibrating, self.classes)
        self.sources = given.sources(self.model.task.kind)
        self.followed = (
            None if self.classes else next((s for s in self.sources if s.name == STACK), self.sources[0])
        )

    def built(self, folder: Path, max_drop: float) -> Builder:
        counts = self.parts.counts()
        say(
            "Images: {choosing:,} choose, {calibrating:,} calibrate and {reporting:,} report".format(**counts)
        )
        if self._is_guessed:
            self._require_better_than_chance()
        spent = SeenImages.of(digests_of([*self.parts.choosing, *self.parts.calibrating]))
        builder = Builder(self._chooser, folder, spent, max_drop, self.is_classifier)
        builder.build(self.sources)
        return builder

    def timed(self, built: Sequence[Built]) -> list[Candidate]:
        """Those that differ only in their weights share one measurement, so that chance cannot part them."""
        say("Timing the candidates in turns")
        keys = [each.file if each.exits else (each.source.architecture, each.int8) for each in built]
        times = self._milliseconds({key: each.file for key, each in zip(keys, built, strict=True)})
        return [
            Candidate(
                each.name,
                each.source.name,
                each.int8,
                each.exits,
                each.scores,
                times[key],
                times[key] / times[keys[0]],
                each.file.stat().st_size,
            )
            for key, each in zip(keys, built, strict=True)
        ]

    def calibrated(self, file: Path) -> bytes:
        from branchify.engines.onnx_decisions import UndecidedGraph  # it imports the onnx extra

        if not self.is_classifier:
            return sealed(file.read_bytes())
        say("Calibrating it")
        graph, batches = UndecidedGraph(file), self._batches(self.parts.calibrating)
        predictor = fit_predictor(
            graph.model, batches, self.risk, self.coverage, False, self.settings.turn_away
        )
        return graph.with_decisions(calibrated_on(predictor, self.parts.calibrating))

    def reported(self, out: Path, content: bytes, first_model: Path) -> dict[str, Any]:
        """The fields of a `Deployment` that describe the very bytes that will be written."""
        say("Checking the file on the images that report")
        judge, served = self._judge(self.parts.reporting), open_onnx(out, content)
        ours, theirs = judge.evaluation(served), judge.evaluation(open_onnx(first_model))
        calibration = ModelInfo.of(served).calibration
        ours_ms, theirs_ms = self._milliseconds({"ours": content, "theirs": first_model}).values()

        def figures(evaluation: Evaluation, milliseconds: float, size: int) -> dict[str, Any]:
            time = {"milliseconds": milliseconds, "time": milliseconds / theirs_ms}
            return {"scores": judge.scores(evaluation), **time, "bytes": size}

        decisions = calibrated_scores(ours.decisions, calibration) if ours.decisions and calibration else {}
        names = ("accepted", "unknown", *("risk", "risk_interval", "coverage") * bool(self.classes))
        return {
            "images": self.parts.counts(),
            "follows": self.followed and self.followed.name,
            "preprocessing": in_words(self.model.preprocessing) + ", which is a guess" * self._is_guessed,
            "timing": {"threads": torch.get_num_threads(), "batch_size": self.settings.batch_size},
            "calibration": calibration,
            "served": figures(ours, ours_ms, len(content)) | {n: decisions[n] for n in names if decisions},
            "first_model": figures(theirs, theirs_ms, first_model.stat().st_size),
            "verdict": compare(ours, theirs).verdict("Deploying", "the first model")
            if self.classes
            else None,
        }

    @cached_property
    def _chooser(self) -> Judge:
        return self._judge(self.parts.choosing)

    @cached_property
    def _images_to_time(self) -> Tensor:
        """Only with early exit does the time depend on the image."""
        return torch.cat(list(self._chooser.batches.inputs(timing.IMAGES if self.is_classifier else 1)))

    def _judge(self, samples: Sequence[Sample]) -> Judge:
        judge = Judge(self._batches(samples), self.model.task)
        followed = self.followed.build() if self.followed else None
        return judge if followed is None else judge.following(followed)

    def _batches(self, samples: Sequence[Sample]) -> ImageBatches:
        size = _BATCH_OF_MASKS if self.model.example.has_pixels else _BATCH
        return ImageBatches(samples, self.classes or None, self.model.preprocessing, size)

    def _milliseconds(self, graphs: dict[Any, Any]) -> dict[Any, float]:
        return timing.milliseconds_of(graphs, self._images_to_time, self.settings.batch_size)

    def _require_better_than_chance(self) -> None:
        evaluation = self._chooser.evaluation(self.model.network)
        if (right := evaluation.scorer.tally.get("accuracy")) is None or evaluation.labels.ndim != 1:
            return
        if share_interval(right)[0] <= evaluation.labels.bincount().max() / len(right):
            raise BranchifyError(
                "The checkpoints record no preprocessing, and the first does no better than chance with a "
                f"guess ({in_words(self.model.preprocessing)}). State it with input_size=, mean= and std=."
            )
