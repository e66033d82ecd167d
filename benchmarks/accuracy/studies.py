"""What is trained, on what, and among which settings each side chooses."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

PLAIN, BRANCHED, DEEP = "plain", "branched", "deep ensemble"
SEEDS = (0, 1, 2)


class Setting(NamedTuple):
    lr: float
    weight_decay: float


@dataclass(frozen=True)
class Arm:
    """A model of a study. A trial changes one thing, and takes the setting that its `base` chose."""

    name: str
    base: str
    keywords: dict[str, Any] = field(default_factory=dict)  # of `train`
    is_taught: bool = False  # by the study's deep ensemble
    has_own_samples: bool = False


@dataclass(frozen=True)
class Study:
    question: str
    data: str  # a folder's name
    model: str
    keywords: dict[str, Any]  # of `train`, for every arm
    settings: tuple[Setting, ...]  # the recipe's own comes first
    trials: tuple[Arm, ...] = ()
    labels: dict[str, Any] = field(default_factory=dict)  # how `train` and `evaluate` read them
    risk: float = 0.05

    @property
    def name(self) -> str:
        return f"{self.question}-{self.data}"


ARMS = (Arm(BRANCHED, BRANCHED), Arm(PLAIN, PLAIN))


def _weighted(alpha: float) -> Arm:
    return Arm(f"alpha={alpha:g}", BRANCHED, {"alpha": alpha})


def _split_at(stage: str) -> Arm:
    return Arm(f"split={stage}", BRANCHED, {"split": stage})


# A teacher may help a plain model as much, so that gets one too.
_TAUGHT = (Arm("branched, taught", BRANCHED, is_taught=True), Arm("plain, taught", PLAIN, is_taught=True))

_OWN_SAMPLES = Arm("own samples for each branch", BRANCHED, has_own_samples=True)

_RESNET, _UNET = (f"benchmarks.accuracy.networks:{name}" for name in ("small_resnet", "UNet"))
_FOR_PAPER = (Setting(0.1, 5e-4), Setting(0.1, 5e-3), Setting(0.03, 0.03))
_FOR_STRONG = (Setting(0.1, 2e-3), Setting(0.03, 0.01))
_FOR_MASKS = (Setting(3e-3, 0.05), Setting(0.01, 0.05))


def _paper(data: str, epochs: int) -> Study:
    keywords = {"recipe": "cifar", "epochs": epochs, "input_size": (3, 64, 64)}
    return Study("paper", data, _RESNET, keywords, _FOR_PAPER)


def _strong(data: str, epochs: int) -> Study:
    keywords = {"recipe": "strong", "epochs": epochs, "input_size": (3, 64, 64)}
    return Study("strong", data, _RESNET, keywords, _FOR_STRONG)


def _finetune(data: str, epochs: int, *settings: Setting, trials: tuple[Arm, ...] = ()) -> Study:
    keywords = {"recipe": "finetune", "pretrained": True, "epochs": epochs, "input_size": (3, 128, 128)}
    return Study("finetune", data, "resnet18.a1_in1k", keywords, settings, trials)


CAMVID = Study(
    "masks",
    "camvid",
    _UNET,
    {"recipe": "adamw", "epochs": 25, "batch_size": 8, "input_size": (3, 72, 96)},
    _FOR_MASKS,
    labels={"images": "train", "masks": "trainannot", "ignore_index": 11},
    risk=0.4,  # an image's error is 1 - Dice, over all its classes
)

# Shorter than the paper's study of the same photos, since it has many arms.
_TRIALS = Study(
    "trials",
    "trashnet",
    _RESNET,
    _paper("trashnet", 30).keywords,
    (Setting(0.1, 5e-3),),
    (_weighted(0), _split_at("layer2"), _OWN_SAMPLES, *_TAUGHT),
)

# The most important come first, since a deadline leaves the last ones undone.
STUDIES = (
    _paper("clothing", 40),
    _finetune("trashnet", 4, Setting(1e-3, 0.01), Setting(3e-4, 0.01), trials=(_split_at("layer3"),)),
    CAMVID,
    _paper("trashnet", 50),
    _TRIALS,
    _strong("trashnet", 70),
    # With the setting that both sides chose on TrashNet.
    _finetune("clothing", 2, Setting(1e-3, 0.01), trials=(_weighted(1), _split_at("layer3"), *_TAUGHT)),
    _strong("clothing", 35),
)
