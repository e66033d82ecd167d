"""docs/segmentation.md: branching a U-Net, what that gained here, and the memory of training."""

from pathlib import Path

from benchmarks import record, training_memory
from benchmarks.report.pages import mean, measured_on, score, table
from benchmarks.segmentation import runs, tiles
from benchmarks.segmentation.__main__ import FAILED_SHARE, LEARNING_RATES, RESULTS

COLUMNS = {
    "dice": "Dice",
    "iou": "IoU",
    "nll": "NLL",
    "entropy_auroc": "Finds failures by entropy",
    "pairwise_dice_auroc": "By pairwise Dice",
}
ARMS = ("plain", "branched", "branched, no distillation", "deep ensemble")
USE = """# Segmentation

A branched U-Net gives several masks for the cost of one network, and shows where they differ. It is
[transformed](transform.md) like a classifier: most of the encoder is shared, and each branch has a whole decoder.

```python
ens = branchify.transform(unet, input_size=(1, 256, 256))
criterion = branchify.SelfDistillationLoss(ignore_index=255)
loss = criterion(ens(scans, members=True), masks)  # in your training loop

probs = ens.eval()(scans, members=True).softmax(2)  # (N, B, classes, H, W)
doubt = branchify.metrics.uncertainty_map(probs)  # (B, H, W), the entropy of each pixel
agreement = branchify.metrics.pairwise_dice(probs)  # (B,), low for a mask that has failed
```

`branchify train` also takes [folders of images and masks](data.md). [The zoo](zoo.md#beyond-classifiers) lists the
segmentation networks that we check.

![Two tiles with their true and predicted masks, wrong pixels and uncertainty](segmentation.png)

The picture shows the first branched network of the benchmark below, on its median and its worst test tile. Grey
matter is blue and white matter is yellow. The map marks doubtful borders, but the worst tile shows its limit: where all
branches make the same mistake, it stays dark.
"""


def evidence() -> str:
    rows = record.read(RESULTS)
    on_test = record.matching(rows, {"split": "test"})
    arms = {arm: record.matching(on_test, {"arm": arm}) for arm in ARMS}
    lines = [
        [arm, "3x" if arm == "deep ensemble" else "1x", found[0]["lr"], len(found)]
        + [score(found, key) if key in found[0] else "" for key in COLUMNS]
        for arm, found in arms.items()
    ]
    branched, deep = (
        100 * (mean(arms[arm], "dice") - mean(arms["plain"], "dice")) for arm in ("branched", "deep ensemble")
    )
    counts = {split: record.find(rows, {"split": split})["tiles"] for split in tiles.SLICES}
    return f"""## What it gains

**On our one small data set, branching did not give better masks.** Its Dice is {branched:+.1f} points from the plain
U-Net's, where a deep ensemble's is {deep:+.1f}, and its NLL is higher. It finds failed masks about as well as either.
So there was little here for any ensemble to gain. Compare on your own data before you rely on it.

{table(["Model", "Cost", "Rate", "Runs", *COLUMNS.values()], lines)}

Dice and IoU are in percent, as means over the two tissues, with the standard deviation over runs. The last two
columns are the AUROC, in percent, for finding the {FAILED_SHARE:.0%} of test tiles with the worst Dice. The deep ensembles
are all the triples of the five plain networks, so their spread is too small.

- **Data.** Tiles of {tiles.TILE}x{tiles.TILE} pixels from the MNI152 brain template (Fonov et al., 2009), which nilearn installs with
  its maps of grey and white matter. Each gets noise and a random gain. It is one averaged brain, so the splits are
  separate regions of it: {counts["train"]} tiles for training, {counts["val"]} for validation and {counts["test"]} for the test.
- **Training.** A U-Net of three levels, from scratch, for {runs.STEPS} steps of AdamW on {runs.BATCH} tiles. Each side took the better
  of the rates {" and ".join(map(str, LEARNING_RATES))} on validation. With one seed and so few tiles, that choice is noisy.

Measured with {measured_on(rows)}.

```sh
python -m benchmarks.segmentation WORK
python -m benchmarks.segmentation.picture WORK
```
"""


def memory() -> str:
    rows = record.read(training_memory.RESULTS)
    lines = [
        [f"`{row['model']}`", "x".join(map(str, row["input_size"])), f"{row['source_bytes'] / 1e9:.2f}"]
        + [f"{row[key] / row['source_bytes']:.2f}x" for key in ("bytes", "checkpointed_bytes")]
        for row in rows
    ]
    return f"""## Memory in training

Training can take up to twice the source's memory. At equal MACs, narrow branches hold more activations than one wide
network, and each has logits of its own for every pixel. If a step does not fit, call `ens.set_grad_checkpointing()`,
which computes activations again in the backward pass.

{table(["Network", "Input", "Source, GB", "Branched", "With checkpointing"], lines)}

This is the peak of all tensors in a float32 step on {training_memory.BATCH} inputs, with the weights, their gradients and SGD's momentum. The
source has cross-entropy and no checkpointing, and the ensemble has `SelfDistillationLoss`. The tensors are counted on
the meta device, so a kernel's own workspace is left out. Measured by `python -m benchmarks.training_memory` with
{measured_on(rows)}.
"""


def page(_: Path) -> str:
    return "\n".join([USE, evidence(), memory()])
