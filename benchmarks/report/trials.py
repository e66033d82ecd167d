"""The sections of docs/stacking-results.md on distillation and on schedules of snapshots."""

from itertools import product

from benchmarks import cycles, distil, record
from benchmarks.paired import difference
from benchmarks.report.pages import distinct, mean, measured_on, score, table

ARMS = {
    "single": "One checkpoint (mean)",
    "stack": "Stack of three, at 3x",
    "average": "Averaged weights",
    "distilled": "Distilled",
    "distilled on more": "Distilled, with more images",
}


def kept(arms: dict[str, list[record.Row]], arm: str, key: str) -> str:
    """The share of the stack's gain over one checkpoint."""
    single, stack, own = (mean(arms[name], key) for name in ("single", "stack", arm))
    share = (own - single) / (stack - single)
    return f"{share:.0%}" if share > 0 else "none"


def distillation(rows: list[record.Row]) -> str:
    lines = []
    for kind, name in product(distinct(rows, "checkpoints"), distinct(rows, "data")):
        arms = {arm: record.matching(rows, {"checkpoints": kind, "data": name, "arm": arm}) for arm in ARMS}
        for arm, title in ARMS.items():
            scores = [score(arms[arm], key) for key in ("accuracy", "nll")]
            if arm == "single":
                lines.append([f"{kind}, {name}, {len(arms[arm])} runs", title, *scores, "", "", ""])
                continue
            gain = difference(arms[arm], arms["single"], "accuracy").text()
            lines.append(["", title, *scores, gain, kept(arms, arm, "accuracy"), kept(arms, arm, "nll")])
    header = [
        "Checkpoints",
        "Model",
        "Accuracy",
        "NLL",
        "Over one checkpoint",
        "Gain kept, accuracy",
        "Gain kept, NLL",
    ]
    return f"""## What distillation keeps

**From folds that share a start, one model keeps most of the stack's gain, and a little more than averaged weights do.** From separate
seeds, where averaging fails, it keeps much of the gain in NLL and little of that in accuracy. More images help. The last two columns say
how much of the stack's gain over one checkpoint each model keeps. Where that gain is under a point, its share in accuracy is mostly noise.

*Folds* are fine-tuned from one start, each without a third of the images. *Seeds* are trained from scratch; their triples are drawn
from five runs, so they overlap and the intervals are somewhat too narrow. The student takes {distil.EPOCHS} epochs over the training images, or over
those and {cycles.FURTHER_IMAGES:,} unlabelled ones. Its settings were chosen on the validation images of the CIFAR-100 subset. Averages have refreshed norms.

{table(header, lines)}
"""


def schedules(rows: list[record.Row]) -> str:
    lines = []
    for protocol, name in product(cycles.PROTOCOLS, distinct(rows, "data")):
        own = record.matching(rows, {"protocol": protocol, "data": name})
        baseline = record.matching(own, {"schedule": "one cycle"})
        lines.append(
            [f"{protocol}, {name}", "one cycle", "", score(baseline, "accuracy"), score(baseline, "nll"), ""]
        )
        for schedule, arm in product(list(cycles.SCHEDULES)[1:], ("stack", "average")):
            runs = record.matching(own, {"schedule": schedule, "arm": arm})
            gain = difference(runs, baseline, "accuracy").text()
            lines.append(["", schedule, arm, score(runs, "accuracy"), score(runs, "nll"), gain])
    scratch, tuning = (protocol.epochs for protocol in cycles.PROTOCOLS.values())
    return f"""## Are snapshots worth it?

**Not for accuracy: at the same number of steps, no schedule of snapshots clearly beats one cycle.** Do not use `--snapshots` for a
fine-tune or a short run. Where the network overfits, as from scratch on the CIFAR-100 subset, a stack does have a much lower NLL.
A long first cycle was no better on validation than equal cycles, so `train --snapshots` uses equal ones.

Every schedule has the same steps and the same highest rate: {scratch} epochs from scratch, or {tuning} of fine-tuning. *Equal cycles* are three;
from scratch each is as long as the paper's, about 15 epochs. A *long first cycle* takes two thirds of the run, and two short ones share the rest.
The weights of stacks and averages are fitted on validation, and a stack costs up to three passes.

{table(["Run", "Schedule", "Combined as", "Accuracy", "NLL", "Over one cycle"], lines)}
"""


def sections() -> str:
    of_cycles, of_distilling = record.read(cycles.RESULTS), record.read(distil.RESULTS)
    method = f"""The first two trials are small. A network of {len(cycles.LAYERS)} convs learns {cycles.TRAIN_IMAGES} images at 16x16, from every fifth class of CIFAR-100
or from Fashion-MNIST. For fine-tuning it was pretrained on the other 80 CIFAR-100 classes. Scores are on 2,000 test images, with the standard
deviation over {len(distinct(of_cycles, "seed"))} seeds. A difference is in points of accuracy, with its 95% interval over seeds.
Measured with {measured_on(of_cycles + of_distilling)}.

```sh
python -m benchmarks.distil CIFAR FASHION WORK   # CIFAR has train/CLASS/ and test/CLASS/; FASHION has the IDX files
```
"""
    return "\n".join([method, distillation(of_distilling), schedules(of_cycles)])
