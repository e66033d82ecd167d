"""A short fine-tune of a start that answers well already takes a low rate, and keeps its statistics.

The usual rate, or BatchNorm's batch statistics, would change every feature at once, and a few steps cannot
make up for that.
"""

from dataclasses import replace

from branchify.core.norms import batch_norms
from branchify.core.running import answers
from branchify.errors import BranchifyError
from branchify.nn.ensemble import Ensemble
from branchify.workflows.train.options import TrainingOptions
from branchify.workflows.train.recipe import Recipe, with_low_rate
from branchify.workflows.train.setup.prepare import Setup

_TRIED_IMAGES = 32


def recipe_for(network: Ensemble, setup: Setup, options: TrainingOptions) -> Recipe:
    """The recipe of a new run, now that its start can be tried. A named preset stands as it is."""
    if options.recipe or not setup.start.is_trained:
        return setup.recipe
    gentle = with_low_rate(setup.recipe, options.recipe_changes, len(setup.train))
    if gentle is None or not _answers_well(network, setup):
        return setup.recipe
    return replace(gentle, frozen_norms=bool(batch_norms(network)))


def _answers_well(network: Ensemble, setup: Setup) -> bool:
    """Whether its loss is under half of what it is when each image gets another's answer."""
    own = swapped = 0.0
    try:
        for batch, answer in answers(network, setup.unaugmented(_TRIED_IMAGES), setup.task):
            target = setup.as_target(batch.required_labels())
            own += float(setup.task.loss(answer.logits, target))
            swapped += float(setup.task.loss(answer.logits.roll(1, 0), target))
    except BranchifyError:
        return False  # untrained norms may let the outputs overflow
    return own < swapped / 2
