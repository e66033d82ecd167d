"""The numbers that define a training run, their presets, and how a preset is fitted to a small run."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from math import sqrt
from typing import Any

from branchify._utils.checks import MAX_BATCH, check_choice, check_count, check_number
from branchify.errors import BranchifyError
from branchify.loop import MAX_EPOCHS

MIXES = ("none", "cutmix", "mixup", "both")
BALANCES = ("none", "weights", "sampling")

_ENOUGH_STEPS = 200  # fewer leave the norms' statistics behind the weights
_SMALLEST_BATCH = 16
_FULL_RATE_STEPS = 1000
# Decay adds up step by step, so a short run needs more of it. Tenfold is the most that was seen to help.
_USUAL_DECAY_STEPS, _MOST_DECAY_FACTOR = 10_000, 10
_WARMUP_SHARE, _WARMUP_STEPS, _LONGEST_WARMUP = 0.025, 50, 0.3
_MOST_LOW_RATE_STEPS = 100
# Without batch statistics to steady it, a network bears a tenth of the usual rate, and needs a warm-up.
_LOW_RATE, _FULL_LOW_RATE_STEPS = 1e-4, 25


@dataclass(frozen=True)
class Recipe:
    """A field's default is what runs did before it existed, so that those resume as they began."""

    optimizer: str  # "sgd", with Nesterov momentum 0.9, or "adamw"
    schedule: str  # a key of schedules.FACTORS
    crop: str  # "padded" shifts the image, and "resized" zooms into it
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    alpha: float
    alpha_ramp: float = 0.0  # the share of training over which alpha rises from zero
    temperature: float = 3.0
    label_smoothing: float = 0.0
    trunk_lr_factor: float = 1.0
    mix: str = "none"
    flip: bool = True
    warmup: float = 0.0  # the share of training over which the rate rises from zero
    balance: str = "none"
    frozen_norms: bool = False  # BatchNorm normalises with the start's statistics, and keeps them

    def batches(self, images: int) -> tuple[int, int]:
        """The batch size and an epoch's steps. A short last batch would upset the norms, and is left out."""
        size = min(self.batch_size, images)
        return size, images // size

    def steps(self, images: int) -> int:
        return self.epochs * self.batches(images)[1]

    def with_changes(self, changes: Mapping[str, Any]) -> "Recipe":
        """Checked. A change of None keeps the value."""
        recipe = replace(self, **{name: value for name, value in changes.items() if value is not None})
        return replace(
            recipe,
            epochs=check_count("epochs", recipe.epochs, MAX_EPOCHS, least=0),
            batch_size=check_count("batch_size", recipe.batch_size, MAX_BATCH, least=2),
            lr=check_number("lr", recipe.lr, above_zero=True),
            weight_decay=check_number("weight_decay", recipe.weight_decay),
            alpha=check_number("alpha", recipe.alpha),
            alpha_ramp=check_number("alpha_ramp", recipe.alpha_ramp, most=1),
            temperature=check_number("temperature", recipe.temperature, above_zero=True),
            label_smoothing=check_number("label_smoothing", recipe.label_smoothing, most=1),
            trunk_lr_factor=check_number("trunk_lr_factor", recipe.trunk_lr_factor),
            mix=check_choice("mix", recipe.mix, MIXES),
            flip=bool(recipe.flip),
            warmup=check_number("warmup", recipe.warmup, most=1),
            balance=check_choice("balance", recipe.balance, BALANCES),
        )


_CIFAR = Recipe("sgd", "cifar", "padded", epochs=200, batch_size=128, lr=0.1, weight_decay=5e-4, alpha=1)
PRESETS = {
    "cifar": _CIFAR,
    "imagenet": Recipe(
        "sgd", "imagenet", "resized", epochs=150, batch_size=256, lr=0.1, weight_decay=1e-4, alpha=0.1
    ),
    "finetune": Recipe(
        "adamw", "one-cycle", "padded", epochs=15, batch_size=50, lr=1e-3, weight_decay=0.01, alpha=0
    ),
    "strong": replace(_CIFAR, weight_decay=2e-3, warmup=0.05, mix="both", label_smoothing=0.1),
    "adamw": Recipe(
        "adamw", "one-cycle", "padded", epochs=60, batch_size=32, lr=3e-3, weight_decay=0.05, alpha=1
    ),
}


def recorded_recipe(settings: Mapping[str, Any]) -> tuple[str, Recipe]:
    """The preset's name and the recipe that a run began with."""
    try:
        recipe = Recipe(
            **{each.name: settings[each.name] for each in fields(Recipe) if each.name in settings}
        )
    except TypeError as error:
        raise BranchifyError(
            "The run's run.json lacks its recipe. Restore it, or start a new run."
        ) from error
    # The first presets each had a schedule of their own, and runs did not name them.
    by_schedule = "finetune" if recipe.schedule == "one-cycle" else recipe.schedule
    return settings.get("recipe", by_schedule), recipe


def fitted_to_run(preset: Recipe, changes: Mapping[str, Any], images: int, processes: int) -> Recipe:
    """The presets are for long runs. A short one gets smaller batches, a gentler rate and more decay."""
    recipe = preset.with_changes(changes)
    batch_for_enough_steps = max(images * recipe.epochs // _ENOUGH_STEPS, _SMALLEST_BATCH, 2 * processes)
    recipe = recipe.with_changes({"batch_size": min(preset.batch_size, batch_for_enough_steps), **changes})
    if recipe.optimizer != "sgd":
        return recipe  # AdamW's steps do not grow with the gradient, and its schedule warms up
    steps = max(recipe.steps(images), 1)
    for_batch = min(recipe.batches(images)[0] / preset.batch_size, 1)
    for_length = min(sqrt(steps / _FULL_RATE_STEPS), 1)
    warmup = min(max(_WARMUP_SHARE, _WARMUP_STEPS / steps), _LONGEST_WARMUP)
    rate = preset.lr * min(for_batch, for_length)
    decay = preset.weight_decay * min(max(_USUAL_DECAY_STEPS / steps, 1), _MOST_DECAY_FACTOR)
    fitted = {"lr": _rounded(rate), "weight_decay": _rounded(decay), "warmup": round(warmup, 3)}
    return recipe.with_changes({**fitted, **changes})


def with_low_rate(recipe: Recipe, changes: Mapping[str, Any], images: int) -> Recipe | None:
    """For a short fine-tune. None if the run is long enough for the usual rate, or was given a higher one."""
    steps = recipe.steps(images)
    rate = _LOW_RATE * min(sqrt(steps / _FULL_LOW_RATE_STEPS), 1)
    if not 0 < steps <= _MOST_LOW_RATE_STEPS or changes.get("lr", rate) > _LOW_RATE:
        return None
    return recipe.with_changes({"lr": changes.get("lr", _rounded(rate))})


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
