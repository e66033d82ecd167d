"""The predictor that a run saves beside its model, where the validation images can keep the promise."""

import random
import warnings

from branchify._utils.atomic import write_atomically
from branchify.core.info import ModelInfo
from branchify.data.images import Images
from branchify.data.samples import Sample
from branchify.decide.calibrate import fewest_inputs, fit_predictor
from branchify.files.run_files import RunFiles
from branchify.files.saving import to_bytes
from branchify.nn.ensemble import Ensemble
from branchify.workflows.held_out import calibrated_on, independent, unseen_by
from branchify.workflows.train.setup.prepare import Setup

RISK, COVERAGE = 0.05, 0.9


def why_not_calibrated(model: Ensemble, setup: Setup) -> str | None:
    has_several_tags = setup.task.kind == "multilabel" and setup.outputs > 1
    if setup.dataset.has_masks or setup.task.kind == "regression" or has_several_tags:
        return "Calibration needs one class for each image."
    if not setup.validation.may_choose:
        return "The data has no val images that are new to the model, and test images are left for testing."
    if setup.validation.may_be_learned:
        return (
            "The trained weights may have learned the images that were set aside. If they have seen none of "
            "the data, train with unseen=True. Otherwise run branchify calibrate on other images."
        )
    if not (samples := _samples(model, setup)):
        return "The validation labels chose this epoch or stack. Run branchify calibrate on other images."
    if len(samples) < (fewest := max(fewest_inputs(RISK, COVERAGE).values())):
        unit = "groups" if samples[0].group else "images"
        return (
            f"A risk of {RISK:.0%} needs at least {fewest} validation {unit}, and there are {len(samples)}. "
            "Run branchify calibrate on more images, or with a higher --risk."
        )
    return None


def write_predictor(model: Ensemble, setup: Setup, run: RunFiles) -> None:
    samples = _samples(model, setup)
    images = Images(samples, setup.dataset.classes, setup.preprocessing, reused=False)
    batch_size, _ = setup.recipe.batches(len(setup.train))
    # The summary of the run says how much is accepted, even if that is nothing.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No input will be accepted")
        predictor = fit_predictor(model, images.normalised(batch_size), RISK, COVERAGE)
    write_atomically(
        run.predictor_file, to_bytes(calibrated_on(predictor, samples), notes=run.tie_to(run.model_file))
    )


def _samples(model: Ensemble, setup: Setup) -> list[Sample]:
    """One of each group, drawn at random."""
    unseen = unseen_by([ModelInfo.of(model)], setup.dataset, "val")
    return independent(random.Random(0).sample(unseen, len(unseen)))
