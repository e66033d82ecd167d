"""`branchify calibrate`: from a saved model and labelled images to a saved predictor."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from branchify._utils.atomic import write_atomically
from branchify._utils.checks import check_path
from branchify.core.info import ModelInfo
from branchify.data.folders import name_key
from branchify.data.options import LabelOptions
from branchify.data.samples import Sample
from branchify.decide.calibrate import calibrate, require_classifier, require_enough
from branchify.errors import BranchifyError
from branchify.files.origins import Origin, origin_of, saved_model_file
from branchify.files.results import check_result, write_result
from branchify.files.run_files import RunFiles
from branchify.files.saving import to_bytes
from branchify.workflows.held_out import images_to_fit_on, independent, open_labelled
from branchify.workflows.image_model import ImageModel, open_model
from branchify.workflows.preprocessing import StatedPreprocessing


def calibrate_saved(
    run: Path,
    data: str | os.PathLike[str],
    out: Path | None,
    *,
    risk: float,
    coverage: float,
    per_class: bool,
    turn_away: float,
    split: str | None,
    labels: LabelOptions,
    preprocessing: StatedPreprocessing,
    class_order: str | None,
    batch_size: int,
    source: nn.Module | None,
    overwrite: bool,
) -> dict[str, Any]:
    """Gives what `--json` prints."""
    file = saved_model_file(run)
    if origin_of(run) is Origin.RUN:
        file, out = RunFiles(run).network_file(), out or RunFiles(run).predictor_file
    out, notes = _destination(file, out, overwrite)
    model = ImageModel.of(open_model(file, source), str(run), preprocessing, assumed_task="multiclass")
    dataset = open_labelled(data, labels, model)
    model = model.for_labels_of(dataset)
    require_classifier("calibrate", model.task, model.example)
    held_out, classes = (
        images_to_fit_on(dataset, data, model.info, split),
        model.classes_in(dataset, class_order),
    )
    samples = independent(held_out.samples)
    require_enough(len(samples), risk, coverage, "groups" if samples[0].group else "inputs")
    _warn_of_absent_classes(samples, classes)
    model.info.with_changes(class_names=classes).attach_to(model.network)
    batches = model.batches(samples, classes, batch_size)
    predictor = calibrate(model.network, batches, risk, coverage, per_class=per_class, turn_away=turn_away)
    (write_atomically if notes else write_result)(out, to_bytes(predictor, notes=notes))
    document = {"model": str(file), "out": str(out), "split": held_out.split, "left_out": held_out.left_out}
    return document | (ModelInfo.of(predictor).calibration or {})


def _destination(model_file: Path, out: Path | None, overwrite: bool) -> tuple[Path, dict[str, str]]:
    """With the metadata that ties a run's predictor to its model."""
    if out is None:
        raise BranchifyError(f"{model_file} is a file, so say where the predictor goes with out=.")
    run = RunFiles(check_path(out).parent)
    if run.holds(out) and out.name == run.predictor_file.name:
        return out, run.tie_to(model_file)
    return check_result(out, (".safetensors",), overwrite, [model_file]), {}


def _warn_of_absent_classes(samples: Sequence[Sample], classes: Sequence[str]) -> None:
    present = {name_key(name) for sample in samples for name in sample.taught()}
    if absent := [name for name in classes if name_key(name) not in present]:
        warnings.warn(
            f"None of these images is of {', '.join(absent[:5])}{', ...' * (len(absent) > 5)}. "
            "The promises hold for this mix of classes, and say nothing about those that it lacks.",
            stacklevel=2,
        )
