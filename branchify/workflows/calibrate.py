"""`branchify.calibrate`, and its command: from a model or an ONNX file to one that decides."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from branchify._utils.atomic import write_atomically
from branchify._utils.checks import check_path
from branchify.core.batches import Batches
from branchify.core.info import ModelInfo
from branchify.data.folders import name_key
from branchify.data.options import LabelOptions
from branchify.data.samples import Sample
from branchify.decide.calibrate import TURN_AWAY, fit_predictor, require_classifier, require_enough
from branchify.engines.engine_model import EngineModel
from branchify.engines.onnx_files import open_onnx
from branchify.engines.onnx_graph import require_onnx
from branchify.errors import BranchifyError
from branchify.files.origins import Origin, origin_of, saved_model_file
from branchify.files.results import check_result, require_replaceable, write_result
from branchify.files.run_files import RunFiles
from branchify.files.saving import to_bytes
from branchify.nn.predictor import Predictor
from branchify.workflows.held_out import calibrated_on, images_to_fit_on, independent, open_labelled
from branchify.workflows.image_model import ImageModel, RunOrModel, open_model
from branchify.workflows.preprocessing import StatedPreprocessing

if TYPE_CHECKING:
    from branchify.engines.onnx_decisions import UndecidedGraph


def calibrate(
    model: RunOrModel,
    data: Batches,
    risk: float | None = 0.05,
    coverage: float | None = 0.9,
    *,
    per_class: bool = False,
    turn_away: float | None = TURN_AWAY,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Predictor | EngineModel:
    """A module that gives `label`, `probs`, `confidence`, `accept`, `label_set`, `novelty` and `known`.

    The promises hold for new inputs from the same source as `data`, and not under shift.

    Args:
        model: Any classifier: plain, branched, stacked, with early exit or optimized; or the path of a run,
            a saved model or an ONNX file, also in INT8. It is left untouched.
        data: Batches of (inputs, labels) that the model was not trained on. They are read once. With
            neither `risk` nor `coverage`, they need no labels.
        risk: With 95% confidence, at most this share of the accepted inputs is wrong. None accepts all
            that are known.
        coverage: The share of inputs whose `label_set` holds the true class. None keeps every class in it.
        per_class: Whether `coverage` must hold for each class, and not only on average.
        turn_away: The share of inputs like `data` that may be taken for unknown. The higher it is, the more
            unknown inputs are caught. With None or 0 every input is known.
        out: For an ONNX file, the one to write: the same graph, then the decisions. The result runs it.
        overwrite: Replace a file at `out` even if branchify did not write it, or it has been changed.

    Raises:
        BranchifyError: The data is too little for a promise, or the model is not a classifier.
    """
    if isinstance(model, nn.Module) or not _is_onnx(check_path(model)):
        if out is not None:
            raise BranchifyError("out= is for an ONNX file. Give the result to branchify.save or export.")
        network = model if isinstance(model, nn.Module) else open_model(model)
        return fit_predictor(network, data, risk, coverage, per_class, turn_away)
    graph, file = _graph_and_destination(check_path(model), out, overwrite)
    write_result(
        file, graph.with_decisions(fit_predictor(graph.model, data, risk, coverage, per_class, turn_away))
    )
    return open_onnx(file)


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
    graph, file, notes = None, run, dict[str, str]()
    if _is_onnx(run):
        graph, out = _graph_and_destination(run, out, overwrite)
    else:
        file = saved_model_file(run)
        if origin_of(run) is Origin.RUN:
            file, out = RunFiles(run).network_file(), out or RunFiles(run).predictor_file
        out, notes = _destination(file, out, overwrite)
    network = graph.model if graph else open_model(file, source)
    model = ImageModel.of(network, str(run), preprocessing, assumed_task="multiclass")
    dataset = open_labelled(data, labels, model)
    model = model.for_labels_of(dataset)
    require_classifier("calibrate", model.task, model.example)
    held_out, classes = (
        images_to_fit_on(dataset, data, model.info, model.title, split),
        model.classes_in(dataset, class_order),
    )
    samples = independent(held_out.samples)
    require_enough(len(samples), risk, coverage, "groups" if samples[0].group else "inputs")
    warn_of_absent_classes(samples, classes)
    model.info.with_changes(class_names=classes).attach_to(model.network)
    batches = model.batches(samples, classes, batch_size)
    predictor = fit_predictor(model.network, batches, risk, coverage, per_class, turn_away)
    calibrated_on(predictor, samples)
    content = graph.with_decisions(predictor) if graph else to_bytes(predictor, notes=notes)
    (write_atomically if notes else write_result)(out, content)
    document = {"model": str(file), "out": str(out), "split": held_out.split, "left_out": held_out.left_out}
    return document | (ModelInfo.of(predictor).calibration or {})


def _is_onnx(path: Path) -> bool:
    return path.exists() and origin_of(path) is Origin.ONNX


def _graph_and_destination(path: Path, out: object, overwrite: bool) -> tuple["UndecidedGraph", Path]:
    if out is None:
        raise BranchifyError(f"{path} is an ONNX file, so say where the calibrated one goes with out=.")
    file = check_result(out, (".onnx",), overwrite, [path])
    require_onnx("Calibrating an ONNX file")
    from branchify.engines.onnx_decisions import UndecidedGraph

    return UndecidedGraph(path), file


def _destination(model_file: Path, out: Path | None, overwrite: bool) -> tuple[Path, dict[str, str]]:
    """With the metadata that ties a run's predictor to its model."""
    if out is None:
        raise BranchifyError(f"{model_file} is a file, so say where the predictor goes with out=.")
    run = RunFiles(check_path(out).parent)
    if run.holds(out) and out.name == run.predictor_file.name:
        if run.has_users_predictor() and not overwrite:
            require_replaceable(out)
        return out, run.tie_to(model_file)
    return check_result(out, (".safetensors",), overwrite, [model_file]), {}


def warn_of_absent_classes(samples: Sequence[Sample], classes: Sequence[str]) -> None:
    present = {name_key(name) for sample in samples for name in sample.taught()}
    if absent := [name for name in classes if name_key(name) not in present]:
        warnings.warn(
            f"None of these images is of {', '.join(absent[:5])}{', ...' * (len(absent) > 5)}. "
            "The promises hold for this mix of classes, and say nothing about those that it lacks.",
            stacklevel=2,
        )
