"""The predictor that a run saves beside its model, where the validation images can keep the promise."""

import warnings

from branchify.core.info import ModelInfo
from branchify.decide.calibrate import calibrate, require_enough
from branchify.errors import BranchifyError
from branchify.files.saving import save
from branchify.nn.ensemble import Ensemble
from branchify.workflows.train.course import Course
from branchify.workflows.train.run_folder import RunFolder

RISK, COVERAGE = 0.05, 0.9


def why_not_calibrated(model: Ensemble, course: Course) -> str | None:
    dataset = course.dataset
    has_several_tags = course.task.kind == "multilabel" and model.num_classes > 1
    if dataset.has_masks or course.task.kind == "regression" or has_several_tags:
        return "Calibration needs one class for each image."
    if not course.may_choose:
        return "The data has no val split, and its test images are left for testing."
    if ModelInfo.of(model).chosen_on == dataset.fingerprint:
        return "The validation labels chose this epoch or stack. Run branchify calibrate on other images."
    try:
        require_enough(len(course.val), RISK, COVERAGE)
    except BranchifyError as error:
        return str(error)
    return None


def calibrate_result(model: Ensemble, course: Course, folder: RunFolder) -> None:
    if folder.predictor_file.exists():
        return  # a finished run was resumed, and its predictor may be one that the user made
    batch_size, _ = course.recipe.batches(len(course.train))
    # The summary of the run says how much is accepted, even if that is nothing.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No input will be accepted")
        predictor = calibrate(model, course.as_inputs(course.val, batch_size), RISK, COVERAGE)
    save(predictor, folder.predictor_file)
