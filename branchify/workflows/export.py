"""`branchify export`: from a saved model to a checked file, with early exit or in INT8 if asked."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from branchify.core.answer import without_thresholds
from branchify.core.batches import Batches
from branchify.core.info import ModelInfo, input_size_of
from branchify.core.seen import SeenImages
from branchify.data.digests import digests_of
from branchify.data.options import LabelOptions
from branchify.decide.exit_thresholds import fit_exits
from branchify.engines.export import EXITS_KEY, export, int8_change_of, noted_in
from branchify.engines.staged import exits_early
from branchify.errors import BranchifyError
from branchify.files.origins import Origin, origin_of, saved_model_file
from branchify.files.results import check_result, note_as_result
from branchify.files.saving import load
from branchify.workflows.held_out import images_to_fit_on, open_labelled
from branchify.workflows.image_model import ImageModel
from branchify.workflows.preprocessing import StatedPreprocessing, known_preprocessing


@dataclass(frozen=True)
class ExportOptions:
    members: bool
    calibrated: bool
    early_exit: bool
    int8: bool
    max_drop: float | None
    data: str | None
    split: str | None
    labels: LabelOptions
    preprocessing: StatedPreprocessing
    class_order: str | None
    overwrite: bool

    def __post_init__(self) -> None:
        if (self.early_exit or self.int8) != bool(self.data):
            raise BranchifyError("early_exit=True and int8=True each need data=, and nothing else reads it.")
        if self.calibrated and (self.int8 or self.early_exit):
            raise BranchifyError(
                "Thresholds hold only for the very model that they were fitted on. "
                "Leave out calibrated=True, and calibrate the file that this writes."
            )
        if self.early_exit and self.members:
            raise BranchifyError(
                "Early exit skips members, so it cannot output them. Leave out members=True."
            )


def export_saved(run: Path, out: Path, options: ExportOptions, source: nn.Module | None) -> dict[str, Any]:
    """Gives what `--json` prints."""
    file = saved_model_file(run)
    out = check_result(out, (".onnx", ".pt2"), options.overwrite)
    network = load(file, source).eval()
    if options.calibrated and ModelInfo.of(network).calibration is None:
        raise BranchifyError(f"{run} is not calibrated. Give it a predictor with branchify calibrate.")
    if options.data and origin_of(run) is Origin.RUN:
        network = without_thresholds(network)  # the run's would not hold for the changed model
    if preprocessing := known_preprocessing(network, options.preprocessing):
        ModelInfo.of(network).with_changes(preprocessing=preprocessing).attach_to(network)
    drop = {} if options.max_drop is None else {"max_drop": options.max_drop}
    batches, images = _fitting_data(network, str(run), options) if options.data else (None, None)
    document: dict[str, Any] = {"model": str(file), "out": str(out)}
    if options.early_exit and batches:
        network = fit_exits(network, batches(), **drop)
    if images and exits_early(network):
        ModelInfo.of(network).having_seen(ModelInfo(chosen_by=images)).attach_to(network)
    size = options.preprocessing.input_size or input_size_of(network)
    int8 = batches() if options.int8 and batches else None
    error = export(network, out, members=options.members, input_size=size, int8=int8, **drop)
    note_as_result(out)
    if options.int8:
        document["int8"] = asdict(int8_change_of(out))
    if options.data and exits_early(network):
        document["early_exit"] = noted_in(out, EXITS_KEY)
    return document | {"input_size": size, "error": error, "calibration": ModelInfo.of(network).calibration}


def _fitting_data(
    network: nn.Module, title: str, options: ExportOptions
) -> tuple[Callable[[], Batches], SeenImages]:
    assert options.data is not None
    model = ImageModel.of(network, title, StatedPreprocessing(), assumed_task="multiclass")
    dataset = open_labelled(options.data, options.labels, model)
    model = model.for_labels_of(dataset)
    model.info.with_changes(task=model.task).attach_to(network)
    # Images that chose the epoch flatter the whole model, which only makes these steps more cautious.
    info = model.info.with_changes(chosen_by=None, chosen_on=None)
    samples = images_to_fit_on(dataset, options.data, info, title, options.split).samples
    batches = partial(model.batches, samples, model.classes_in(dataset, options.class_order))
    return batches, SeenImages.of(digests_of(samples))
