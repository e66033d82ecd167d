"""The fine-tuning section of docs/accuracy.md."""

from benchmarks import record
from benchmarks.finetune import EPOCHS, HELD_OUT, RESULTS, TRAIN_IMAGES
from benchmarks.paired import difference
from benchmarks.pretrained import SIDE
from benchmarks.report.pages import measured_on, score, table

DATA_NAMES = {"cifar": "CIFAR-100 subset", "fashion": "Fashion-MNIST"}
COLUMNS = {"accuracy": "Accuracy", "nll": "NLL", "ece": "ECE", "scaled_nll": "NLL, scaled"}
ARMS = {
    "plain": {"arm": "plain", "models": 1},
    "plain, refitted": {"arm": "refit", "models": 1},
    "branched": {"arm": "branched"},
    "deep ensemble": {"models": 3},
}
VARIANTS = {
    "As above": {},
    '`init="inherit"`': {"arm": "inherit"},
    "A new classifier": {"new_classifier": True},
    'A new classifier and `init="inherit"`': {"arm": "inherit", "new_classifier": True},
    "Distillation, `alpha=1`": {"alpha": 1},
}


def variants(rows: list[record.Row]) -> str:
    lines = []
    for data, title in DATA_NAMES.items():
        chosen = record.find(rows, {"data": data, "arm": "branched", "split": "test"})
        label = {key: chosen[key] for key in ("data", "arm", "lr", "alpha", "new_classifier", "seed")}
        found = {
            name: record.matching(rows, label | {"split": "val"} | changes)
            for name, changes in VARIANTS.items()
        }
        if sum(map(bool, found.values())) > 1:
            lines += [
                [title, name, score(runs, "accuracy"), score(runs, "nll")]
                for name, runs in found.items()
                if runs
            ]
    if not lines:
        return ""
    return f"""Variants of the branched model, on validation. Each has one seed, so a gap of a point or two may be chance. All
have the rate that was chosen for the fit. A worse start would want a higher one, so the large gaps are overstated.

{table(["Data", "Variant", "Accuracy", "NLL"], lines)}

"""


def section() -> str:
    rows, scores, gaps = record.read(RESULTS), [], []
    for data, title in DATA_NAMES.items():
        arms = {
            name: record.matching(rows, label | {"data": data, "split": "test"})
            for name, label in ARMS.items()
        }
        scores += [
            [title, name, runs[0]["lr"], len(runs), *(score(runs, key) for key in COLUMNS)]
            for name, runs in arms.items()
        ]
        for rival in ("plain", "plain, refitted", "deep ensemble"):
            accuracy, nll = (difference(arms["branched"], arms[rival], key) for key in ("accuracy", "nll"))
            gaps.append([title, rival, accuracy.seeds, accuracy.text(), nll.text(1, 3)])
    return f"""## Fine-tuning

The source is `resnet18.a1_in1k` at {SIDE}x{SIDE} under a fitted classifier. The branched model starts from [a fit](fit.md) of its
last stage. A fit also rescales the weights, which helps a plain model to learn, so "plain, refitted" gets the same step:
`transform(n=1, init="fit")`. A deep ensemble is three of the better plain models, at three times the cost.

**Half or more of the gain over plain fine-tuning comes from the fit.** Beside a plain model that is refitted too, branching
shows no clear gain in so short a run.

The branched model less each other one, paired by seed, with the 95% interval:

{table(["Data", "Against", "Seeds", "Accuracy, points", "NLL"], gaps)}

{table(["Data", "Model", "Rate", "Runs", *COLUMNS.values()], scores)}

Every model trains its last stage and classifier on a frozen trunk, for {EPOCHS} epochs of AdamW on {TRAIN_IMAGES} images a class. Each
took its own rate, moved by factors of three until both neighbours scored worse on {HELD_OUT["val"]:,} validation images. The scores
are on {HELD_OUT["test"]:,} test images. The deep ensembles are overlapping triples of the five plain runs, so their spread is too small.
Their members share a start and a trunk, and gain less than networks that were trained apart.

{variants(rows)}Measured with {measured_on(rows)}.

```sh
python -m benchmarks.finetune cifar CIFAR WORK       # CIFAR has train/CLASS/ and test/CLASS/
python -m benchmarks.finetune fashion FASHION WORK   # FASHION has the four IDX files
```
"""
