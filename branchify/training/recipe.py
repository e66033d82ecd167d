"""The numbers that define a training run, and their presets."""

from dataclasses import dataclass, replace
from typing import Any

from branchify._utils.checks import MAX_BATCH, check_choice, check_count, check_number

MAX_EPOCHS = 100_000
MIXES = ("none", "cutmix", "mixup", "both")


@dataclass(frozen=True)
class Recipe:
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

    def batches(self, images: int) -> tuple[int, int]:
        """The batch size and an epoch's steps. A short last batch would upset the norms, and is left out."""
        size = min(self.batch_size, images)
        return size, images // size


PRESETS = {
    "cifar": Recipe("sgd", "cifar", "padded", epochs=200, batch_size=128, lr=0.1, weight_decay=5e-4, alpha=1),
    "imagenet": Recipe(
        "sgd", "imagenet", "resized", epochs=150, batch_size=256, lr=0.1, weight_decay=1e-4, alpha=0.1
    ),
    "finetune": Recipe(
        "adamw", "one-cycle", "padded", epochs=15, batch_size=50, lr=1e-3, weight_decay=0.01, alpha=0
    ),
}


def make_recipe(preset: str, **changes: Any) -> Recipe:
    """A change of None keeps the preset's value."""
    given = {name: value for name, value in changes.items() if value is not None}
    recipe = replace(PRESETS[check_choice("recipe", preset, PRESETS)], **given)
    return replace(
        recipe,
        epochs=check_count("epochs", recipe.epochs, MAX_EPOCHS),
        batch_size=check_count("batch_size", recipe.batch_size, MAX_BATCH, least=2),
        lr=check_number("lr", recipe.lr, above_zero=True),
        weight_decay=check_number("weight_decay", recipe.weight_decay),
        alpha=check_number("alpha", recipe.alpha),
        alpha_ramp=check_number("alpha_ramp", recipe.alpha_ramp, most=1),
        temperature=check_number("temperature", recipe.temperature, above_zero=True),
        label_smoothing=check_number("label_smoothing", recipe.label_smoothing, most=1),
        trunk_lr_factor=check_number("trunk_lr_factor", recipe.trunk_lr_factor),
        mix=check_choice("mix", recipe.mix, MIXES),
        warmup=check_number("warmup", recipe.warmup, most=1),
        flip=bool(recipe.flip),
    )
