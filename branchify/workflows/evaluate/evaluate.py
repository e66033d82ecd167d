"""`branchify.evaluate`: a trained model on labelled images."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Unpack

from torch import nn

from branchify._utils.checks import MAX_BATCH, check_count, check_fraction
from branchify.core.answer import without_thresholds
from branchify.core.running import answers
from branchify.core.task import TaskKind
from branchify.data.digests import digests_of
from branchify.data.options import LabelOptions
from branchify.data.samples import Sample
from branchify.data.sources import Sources
from branchify.files.results import check_result, write_result
from branchify.metrics.evaluation import DEFAULT_RISK, Evaluation
from branchify.metrics.observation import observe
from branchify.nn.stack import Stack
from branchify.report.page import page_of
from branchify.report.pictures import Pictures, pictures_of
from branchify.workflows.evaluate.novelty import NoveltyTest
from branchify.workflows.held_out import HeldOut, images_to_score, open_labelled
from branchify.workflows.image_model import ImageModel, RunOrModel, open_model, title_of
from branchify.workflows.preprocessing import PreprocessingKeywords, StatedPreprocessing


def evaluate(
    run: RunOrModel,
    data: str | os.PathLike[str],
    *,
    split: Literal["train", "val", "test", "all"] | None = None,
    batch_size: int = 64,
    model: nn.Module | None = None,
    against: RunOrModel | None = None,
    novel: str | os.PathLike[str] | None = None,
    risk: float | None = None,
    report: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    task: TaskKind | None = None,
    class_order: Literal["torchvision", "timm"] | None = None,
    label_columns: Sequence[str] | None = None,
    images: str | None = None,
    masks: str | None = None,
    ignore_index: int | None = None,
    **preprocessing: Unpack[PreprocessingKeywords],
) -> Evaluation:
    """Score a trained model on labelled images. Those that it learned from or was chosen on are left out.

    Args:
        run: A run's folder, a saved model, an ONNX file, or a module. A file runs in float32, on the GPU if
            there is one.
        data: As for `train`. Classes are matched to the model's by name, and some may be missing.
        split: By default "test", else "val", else every image. Of a folder that `train` divided, "val" is
            what the model did not learn.
        model: As for `load`: the source, if the file holds layers of your own.
        against: Another model, to be scored on the same images and compared image by image.
        novel: A folder of images of no known class, to see how well they are told from the data.
        risk: The error rate at which to give the share accepted. By default the calibrated one, else 0.05.
        report: An HTML file to write, with the plots and pictures of the mistakes.
        overwrite: Replace a file at `report` even if it is no earlier report, or has been changed.
        task: What the outputs mean, where neither the model nor the labels show it.
        class_order: Which library numbered the classes of a model that does not name them.
        preprocessing: `input_size`, `mean` and so on, as for `train`, where the model records none or others.

    `label_columns`, `images`, `masks` and `ignore_index` say how to read the labels, as for `train`.
    """
    check_count("batch_size", batch_size, MAX_BATCH)
    report_file = None if report is None else check_result(report, (".html", ".htm"), overwrite)
    unfamiliar, stated = None if novel is None else Sources([novel]), StatedPreprocessing(**preprocessing)
    models = [
        ImageModel.of(open_model(each, model), title_of(each), stated, task, assumed_task="multiclass")
        for each in ([run] if against is None else [run, against])
    ]
    promised_risk = (models[0].info.calibration or {}).get("risk")
    risk = check_fraction("risk", (promised_risk or DEFAULT_RISK) if risk is None else risk)

    dataset = open_labelled(data, LabelOptions(task, label_columns, images, masks, ignore_index), models[0])
    models = [each.for_labels_of(dataset) for each in models]
    held_out = images_to_score(dataset, data, models, split)
    scorers = [_Scoring(each, each.classes_in(dataset, class_order), batch_size) for each in models]

    evaluation, *others = (replace(each.score(held_out, unfamiliar), risk=risk) for each in scorers)
    evaluation = replace(evaluation, against=next(iter(others), None))
    if report_file:
        pictures = scorers[0].pictures([held_out.samples[index] for index in evaluation.mistakes()])
        page = page_of(evaluation, [each.title for each in models], os.fspath(data), list(pictures))
        write_result(report_file, page)
    return evaluation


@dataclass(frozen=True)
class _Scoring:
    model: ImageModel
    classes: tuple[str, ...]
    batch_size: int

    def score(self, held_out: HeldOut, novel: Sources | None) -> Evaluation:
        model, parts = self.model, []
        novelty = None if novel is None else NoveltyTest(model, novel, self.batch_size)
        batches = model.batches(held_out.samples, self.classes, self.batch_size)
        for batch, answer in answers(model.network, batches, model.task, model.title):
            parts.append(observe(answer, batch.required_labels(), model.task))
            if novelty:
                novelty.add_known(answer)
        names, network = [sample.name for sample in held_out.samples], without_thresholds(model.network)
        record = model.info.calibrated_on
        return replace(
            Evaluation.of(held_out.split, self.classes, names, model.task, parts),
            left_out=held_out.left_out,
            weights=network.weights.float().cpu() if isinstance(network, Stack) else None,
            calibration=model.info.calibration,
            has_calibration_images=record is not None and any(record.holds(digests_of(held_out.samples))),
            is_scaled=getattr(model.network, "has_only_scaled_logits", False),
            novelty=novelty.scores() if novelty else None,
        )

    def pictures(self, samples: Sequence[Sample]) -> Iterator[Pictures]:
        model = self.model
        batches = model.batches(samples, self.classes, self.batch_size) if samples else None
        for batch, answer in answers(model.network, batches, model.task) if batches else ():
            yield from pictures_of(
                model.preprocessing.pixels_of(batch.inputs), batch.required_labels(), answer
            )
