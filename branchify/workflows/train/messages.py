"""What a run says on stderr."""

import sys
from collections.abc import Mapping

from branchify._utils.text import counted, visible
from branchify.nn.ensemble import Ensemble
from branchify.workflows.preprocessing import in_words
from branchify.workflows.train.setup.prepare import Setup

_SKEWED = 10  # the largest class over the smallest
_NOUNS = {
    "multiclass": ("class", "classes"),
    "multilabel": ("tag", "tags"),
    "regression": ("number", "numbers"),
}
_SHOWN = ("loss", "accuracy", "mean_average_precision", "rmse", "r2", "dice", "nll")


def say(line: str) -> None:
    print(visible(line), file=sys.stderr)


def title_of(model: Ensemble) -> str:
    return "plain" if model.plan.groups == (1,) else "ensemble"


def say_scores(title: str, scores: Mapping[str, float | None]) -> None:
    say(
        "  ".join([title, *(f"{name} {scores[name]:.4f}" for name in _SHOWN if scores.get(name) is not None)])
    )


def announce(setup: Setup) -> None:
    """What was chosen for the user, while there is time to stop."""
    dataset, recipe, start, validation = setup.dataset, setup.recipe, setup.start, setup.validation
    noun = _NOUNS[dataset.task.kind][len(dataset.classes) != 1]
    names = ", ".join(dataset.classes[:5]) + ", ..." * (len(dataset.classes) > 5)
    origin = "set aside" if dataset.was_divided and validation.may_choose else f"in {validation.split}"
    say(
        f"{len(dataset.classes)} {noun} ({names}); {len(setup.train):,} images to train on, "
        f"{len(setup.val):,} {origin}"
    )
    if validation.left_out:
        say(f"Left out of validation: {counted(validation.left_out, 'image')} that the model will have seen")
    if validation.may_be_learned:
        say("The trained weights do not record their images, and may have learned those that were set aside")
    say(f"Images: {in_words(setup.preprocessing)}")
    say(
        f"Recipe {setup.preset}: {counted(recipe.epochs, 'epoch')}, batch {recipe.batch_size}, "
        f"rate {recipe.lr:g}" + ", BatchNorm statistics frozen" * recipe.frozen_norms
    )
    if start.is_trained:
        say(
            f"Starting from {start.file or 'trained weights'}"
            + ", with a new last layer" * start.has_new_outputs
        )
    if recipe.balance == "none" and dataset.task.kind == "multiclass" and not dataset.has_masks:
        counts = setup.train.labels.unique(return_counts=True)[1]
        if counts.max() >= _SKEWED * counts.min():
            say(
                f"Classes have {counts.min():,} to {counts.max():,} images; the balance option evens them out"
            )
