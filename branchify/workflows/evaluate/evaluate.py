"""`branchify.evaluate`: a trained model on labelled images."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from torch import nn

from branchify._utils.checks import MAX_BATCH, check_count, check_fraction, check_path
from branchify.core.task import TaskKind
from branchify.data.datasets import LabelledData, open_dataset
from branchify.data.folders import UNSPLIT, split_named
from branchify.data.options import LabelOptions
from branchify.data.sources import Sources
from branchify.errors import BranchifyError
from branchify.metrics.evaluation import DEFAULT_RISK, Evaluation
from branchify.report.page import write_report
from branchify.workflows.evaluate.scored_images import Examination
from branchify.workflows.image_model import RunOrModel, Trained


def evaluate(
    run: RunOrModel,
    data: str | os.PathLike[str],
    *,
    split: Literal["train", "val", "test"] | None = None,
    batch_size: int = 64,
    model: nn.Module | None = None,
    against: RunOrModel | None = None,
    novel: str | os.PathLike[str] | None = None,
    risk: float | None = None,
    report: str | os.PathLike[str] | None = None,
    task: TaskKind | None = None,
    label_columns: Sequence[str] | None = None,
) -> Evaluation:
    """Score a trained model on labelled images. A file runs in float32, on the GPU if there is one.

    Args:
        run: A run's folder, a saved model, an ONNX file, or a module.
        data: As for `train`. Classes are matched to the model's by name, and some may be missing.
        split: By default "test", else "val", else every image. If `train` held out part of this very folder,
            that part is "val".
        model: As for `load`: the source, if the file holds layers of your own.
        against: Another model, to be scored on the same images and compared image by image.
        novel: A folder of images of no known class, to see how well they are told from the data.
        risk: The error rate at which to give the share accepted. By default the calibrated one, else 0.05.
        report: An HTML file to write, with the plots and pictures of the mistakes.
        task: What the outputs mean, where neither the model nor the labels show it.
        label_columns: The columns of a CSV file that hold the labels, where the model's classes fit several.
    """
    check_count("batch_size", batch_size, MAX_BATCH)
    report_file = None if report is None else _check_report_file(report)
    unfamiliar = None if novel is None else Sources([novel])
    models = [Trained(each, model, task) for each in ([run] if against is None else [run, against])]
    first = models[0]
    promised_risk = (first.info.calibration or {}).get("risk")
    risk = check_fraction("risk", (promised_risk or DEFAULT_RISK) if risk is None else risk)

    kind = _kind_of_labels(first)
    dataset = open_dataset(data, LabelOptions(kind, label_columns), first.info)
    # No model may be scored on its training images, so one that was trained from these files comes first.
    for each in sorted(models, key=lambda each: each.info.held_out_from != dataset.fingerprint):
        dataset = as_it_was_divided(dataset, each.network)
    chosen = _choose_split(dataset, split)
    if not dataset.was_divided:
        dataset.warn_of_copies(chosen)

    examinations = [Examination(each, dataset, chosen, batch_size) for each in models]
    evaluation, *others = (replace(each.run(unfamiliar), risk=risk) for each in examinations)
    if others:
        evaluation = replace(evaluation, against=others[0])
    if report_file:
        write_report(report_file, evaluation, examinations, os.fspath(data))
    return evaluation


def as_it_was_divided(dataset: LabelledData, network: nn.Module) -> LabelledData:
    """If `train` held out part of this very folder, with that part as "val"."""
    fingerprint = getattr(network, "held_out_from", None)
    if not fingerprint or not set(dataset.splits) <= {"train", UNSPLIT}:
        return dataset
    dataset = dataset.matching(fingerprint)
    if dataset.fingerprint == fingerprint:
        return dataset.for_training()
    warnings.warn(
        "These are not the files that the model was trained from, so all are scored. "
        "If its training images are among them, scores are too high, and promises made on them are void.",
        stacklevel=3,
    )
    return dataset


def _kind_of_labels(trained: Trained) -> TaskKind | None:
    """How to read a label file. None leaves it to the file."""
    if trained.wants_one_class:
        return "multiclass"
    if not trained.knows_its_task:
        return None
    if trained.task.kind != "multilabel":
        return trained.task.kind
    # Sigmoid outputs can also have learned one class for each image.
    if trained.outputs == 1:
        return "multilabel" if len(trained.names) == 1 else "multiclass"
    return None if trained.task.gives_probabilities else "multilabel"


def _choose_split(dataset: LabelledData, asked: str | None) -> str:
    if asked is None:
        return next(split for split in ("test", "val", "train", UNSPLIT) if split in dataset.splits)
    if (split := split_named(asked)) is None or split not in dataset.splits:
        raise BranchifyError(f"The data has no {asked!r} split, only {' and '.join(dataset.splits)}.")
    return split


def _check_report_file(report: object) -> Path:
    file = check_path(report)
    if file.suffix.lower() not in (".html", ".htm") or not file.parent.is_dir():
        raise BranchifyError(f"{file} must end in .html, in a folder that exists.")
    return file
