"""The from-scratch section of docs/accuracy.md."""

from benchmarks import record
from benchmarks.paired import difference
from benchmarks.report.pages import mean, measured_on, score, table
from benchmarks.scratch import PROTOCOLS, results_file

LARGER = record.RESULTS / "accuracy-scratch.json"
DATA_NAMES = {
    "cifar": "CIFAR-100 subset",
    "cifar-batch50": "CIFAR-100 subset, batch 50",
    "cifar-short": "CIFAR-100, small",
    "fashion": "Fashion-MNIST, small",
}
COLUMNS = {"accuracy": "Accuracy", "nll": "NLL", "ece": "ECE", "scaled_nll": "NLL, scaled"}
ARMS = ("plain", "branched", "deep ensemble")
CHOSEN_DECAY = {"weight_decay": 0.005}
ABLATIONS = {
    "Plain": {"n": 1},
    "Branched, as by default": {},
    "No distillation, `alpha=0`": {"alpha": 0},
    "`groups=(1, 1, 1)`": {"groups": [1, 1, 1]},
    "`n=2`": {"n": 2},
    "`n=4`": {"n": 4},
}


def larger_runs() -> str:
    rows = record.read(LARGER)
    recorded_as = zip(ARMS, ("plain", "ensemble", "deep ensemble"), strict=True)
    arms = {arm: record.matching(rows, {"question": "test", "arm": name}) for arm, name in recorded_as}
    scores = [[arm, *(score(runs, key) for key in COLUMNS)] for arm, runs in arms.items()]
    on_validation = record.matching(rows, {"question": "validation"})
    ablations = [
        [
            title,
            *(
                score(record.matching(on_validation, {"changes": CHOSEN_DECAY | changes}), key)
                for key in ("accuracy", "nll")
            ),
        ]
        for title, changes in ABLATIONS.items()
    ]
    return f"""### The paper's recipe

A ResNet of 27 MMACs learns 100 images a class of the CIFAR-100 subset, for 80 epochs of the `cifar` recipe. Both sides
chose a weight decay of 0.005 on validation, out of three. Each row is three runs, and no two deep ensembles share a member.
The branches have the widths of `widths="legacy"`.

{table(["Model", *COLUMNS.values()], scores)}

The branched model is **{difference(arms["branched"], arms["plain"], "accuracy").text()} points** from the plain one.
The defaults come from these variants, scored on validation with one seed each, in bfloat16:

{table(["Variant", "Accuracy", "NLL"], ablations)}

Accuracy separates few of them. Distillation and unequal groups each lower the NLL, and a fourth branch adds little.
Measured by `python -m benchmarks.accuracy` as it was at {measured_on(rows)}.
"""


def by_arm(rows: list[record.Row], split: str) -> dict[str, list[record.Row]]:
    return {arm: record.matching(rows, {"split": split, "arm": arm}) for arm in ARMS}


def with_seed(rows: list[record.Row]) -> list[record.Row]:
    return [row | {"seed": row["seeds"][0]} for row in rows]


def against_deep_ensembles(arms: dict[str, list[record.Row]]) -> list[record.Row]:
    """For each seed, the mean of the deep ensembles that it is a member of."""
    seeds = sorted({seed for row in arms["deep ensemble"] for seed in row["seeds"]})
    return [
        {
            "seed": seed,
            "accuracy": mean([row for row in arms["deep ensemble"] if seed in row["seeds"]], "accuracy"),
        }
        for seed in seeds
    ]


def strong_runs() -> str:
    lines, gaps, everything = [], [], []
    for name, title in DATA_NAMES.items():
        rows, protocol = record.read(results_file(name)), PROTOCOLS[name]
        arms, on_training = by_arm(rows, "test"), by_arm(rows, "train")
        for arm, runs in ((arm, runs) for arm, runs in arms.items() if runs):
            fitted = score(on_training[arm], "accuracy") if on_training[arm] else ""
            lines.append(
                [
                    title,
                    arm,
                    len(runs),
                    runs[0]["weight_decay"],
                    *(score(runs, key) for key in COLUMNS),
                    fitted,
                ]
            )
        branched = with_seed(arms["branched"])
        rivals = with_seed(arms["plain"]), against_deep_ensembles(arms)
        differences = (
            difference(branched, rival, "accuracy").text() if rival else "not measured" for rival in rivals
        )
        gaps.append(
            [
                title,
                protocol.train_images,
                protocol.width,
                protocol.epochs,
                protocol.batch_size,
                len(branched),
                *differences,
            ]
        )
        everything += rows
    return f"""### Strong augmentation

A ResNet of five blocks is trained with the [`strong` recipe](training.md#recipes) on both sides: CutMix, MixUp and label smoothing.
In the small CIFAR-100 runs each side chose between two weight decays on validation. Nothing else was tuned for either.
The recipe has the batch size of the first row, with which both sides scored better on validation than in the second.
The deep ensembles are every three of the plain runs. They share members with each other, or there is only one, so the intervals
against them are somewhat too narrow.

{table(["Data", "Images a class", "Width", "Epochs", "Batch", "Seeds", "Branched less plain", "Branched less deep ensemble"], gaps)}

{table(["Data", "Model", "Runs", "Weight decay", *COLUMNS.values(), "Accuracy on training images"], lines)}

Measured with {measured_on(everything)}.

```sh
python -m benchmarks.scratch cifar CIFAR WORK       # or cifar-batch50, cifar-short. CIFAR has train/CLASS/ and test/CLASS/
python -m benchmarks.scratch fashion FASHION WORK   # FASHION has the four IDX files
```
"""


def loading() -> str:
    rows = record.read(record.RESULTS / "loading.json")
    shares = " and ".join(f"{row['share']:.1%} with `{row['recipe']}`, mix `{row['mix']}`" for row in rows)
    return f"Fetching and augmenting a batch takes this share of a step, by `python -m benchmarks.loading CIFAR`: {shares}.\n"


def section() -> str:
    opening = """## From scratch

Branching pays where the plain network overfits, as it does with the paper's recipe. Strong augmentation gives the plain network
much the same gain, and the two do not add up: branching then gains little or nothing, and stays behind a deep ensemble.
A deep ensemble is three plain models at three times the cost. Scores are on test images, with the standard deviation over runs;
"scaled" is after a temperature fitted on validation. A difference is in points of accuracy, with its 95% interval over seeds.
"""
    return "\n".join([opening, strong_runs(), larger_runs(), loading()])
