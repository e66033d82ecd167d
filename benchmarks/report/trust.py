"""docs/trust.md."""

from pathlib import Path

from benchmarks import record
from benchmarks.paired import difference
from benchmarks.report.pages import mean, measured_on, table

RESULTS = record.RESULTS / "trust.json"
ARMS = ("plain", "branched", "deep ensemble")
# A measure's title, its scale, and whether more is better.
MEASURES = {
    "aurc": ("AURC (%)", 100, False),
    "accepted": ("Accepted (%)", 100, True),
    "set_size": ("Set size", 1, False),
    "auroc": ("Novelty AUROC (%)", 100, True),
}
COMPARED = {
    "clean": ("aurc", "accepted", "set_size"),
    "blurred": ("aurc", "accepted", "set_size", "auroc"),
    "noisy": ("aurc", "accepted", "set_size", "auroc"),
    "unseen": ("auroc",),
}


def arms_on(rows: list[record.Row], images: str) -> list[list[record.Row]]:
    return [record.matching(rows, {"arm": arm, "images": images}) for arm in ARMS]


def comparison(rows: list[record.Row], images: str, key: str) -> list[str]:
    title, scale, more_is_better = MEASURES[key]
    digits = 2 if scale == 1 else 1
    plain, branched, deep = arms_on(rows, images)
    beside_each_seed = [deep[0] | {"seed": row["seed"]} for row in plain]
    gain, gap = difference(branched, plain, key), difference(beside_each_seed, plain, key)
    deep_is_better = gap.low > 0 if more_is_better else gap.high < 0
    return [
        images.capitalize(),
        title,
        *(f"{scale * mean(arm, key):.{digits}f}" for arm in (plain, branched, deep)),
        gain.text(scale, digits),
        f"{gain.mean / gap.mean:.0%}" if deep_is_better else "no clear gap",
    ]


def promises(rows: list[record.Row], images: str) -> list[str]:
    branched = arms_on(rows, images)[1]
    keys = ("accuracy", "accepted", "accepted_errors", "coverage")
    return [images.capitalize(), *(f"{mean(branched, key):.1%}" for key in keys)]


def page(docs: Path) -> str:
    rows = record.read(RESULTS)
    kept = table(
        ["Images", "Accuracy", "Accepted", "Wrong among accepted (promise: 5%)", "Coverage (promise: 90%)"],
        (promises(rows, images) for images in ("clean", "blurred", "noisy")),
    )
    compared = table(
        ["Images", "", "Plain", "Branched", "Deep ensemble", "Branched less plain", "Gap closed"],
        (comparison(rows, images, key) for images, keys in COMPARED.items() for key in keys),
    )
    return f"""# How far to trust a calibrated model

Each model here was [calibrated](deciding.md) on clean images, with `risk=0.05` and `coverage=0.9`.

## The promises, with and without shift

For the branched model:

{kept}

Of the images of unseen classes it accepts {mean(arms_on(rows, "unseen")[1], "accepted"):.1%}, and each of those answers is wrong. Calibrate on
images like those that you will see.

## Plain, branched and deep ensemble

**The branched model's label sets are about as small as a deep ensemble's, at a third of the cost.** It ranks its own errors no
better than the plain model, and flags unseen classes only a little better, if at all. So the aim, to close 80% of the gap, is met
for set size alone.

The accepted share separates nothing here. These models are wrong on two images in five, and even their surest answers are close
to the 5% allowed, so a few validation images decide whether a model accepts a tenth or none.

{compared}

AURC is the mean error rate over all thresholds of confidence, so lower is better. Novelty AUROC is the chance that
such an image scores higher than a clean one. The differences are paired by seed, with 95% intervals. "Gap closed" is
the branched model's gain over the plain one as a share of the deep ensemble's, which costs three times as much.

## Method

The models are the three seeds of [the from-scratch benchmark](accuracy.md#strong-augmentation), on 20 classes of CIFAR-100.
The deep ensemble is the three plain ones. Each is calibrated on 4,000 validation images that chose nothing else, and tried on
2,000 test images: clean, blurred by one pixel, and with noise of a standard deviation of 0.08. Another 2,000 images come from the
other 80 classes. The intervals cover the seeds, and not the choice of images.

```sh
python -m benchmarks.trust CIFAR WORK   # after benchmarks.scratch cifar
```

Measured with {measured_on(RESULTS)}.
"""
