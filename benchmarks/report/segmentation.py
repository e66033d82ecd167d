"""What a branched U-Net gained on tiles of a brain."""

from benchmarks import record
from benchmarks.report.pages import measured_on, score, table
from benchmarks.segmentation.__main__ import RESULTS

COLUMNS = {
    "dice": "Dice",
    "iou": "IoU",
    "nll": "NLL",
    "entropy_auroc": "Finds failures by entropy",
    "pairwise_dice_auroc": "By pairwise Dice",
}
ARMS = ("plain", "branched", "branched, no distillation", "deep ensemble")


def scores() -> str:
    arms = {arm: record.matching(record.read(RESULTS), {"split": "test", "arm": arm}) for arm in ARMS}
    lines = [
        [arm, "3x" if arm == "deep ensemble" else "1x", found[0]["lr"], len(found)]
        + [score(found, key) if key in found[0] else "" for key in COLUMNS]
        for arm, found in arms.items()
    ]
    header = ["Model", "Cost", "Rate", "Runs", *COLUMNS.values()]
    return f"{table(header, lines)}\n\nMeasured with {measured_on(RESULTS)}."
