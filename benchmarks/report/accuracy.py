"""docs/accuracy.md: what branching gains in fine-tuning and from scratch."""

from pathlib import Path

from benchmarks import record
from benchmarks.report import finetune, scratch
from benchmarks.report.pages import measured_on, score, table

TABLE_1 = record.RESULTS / "table1.json"
OPENING = """# When branching helps

| You have | Expect |
|---|---|
| A trained model, and no time to train | [Its accuracy, to about a point](fit.md#what-it-keeps), from 1,000 unlabelled images |
| A trained model to [fine-tune](#fine-tuning) | A gain over plain fine-tuning. Much of it comes from the fit, which helps a plain model too |
| A network that overfits [from scratch](#the-papers-recipe) | Better accuracy and calibration, as from a deep ensemble |
| A network that already has [strong augmentation](#strong-augmentation) | No clear gain in accuracy |
| A short run that underfits | No gain |
| A U-Net | [No gain on our one small data set](segmentation.md#what-it-gains) |

These are small networks on small data. `branchify train --compare` gives the answer for yours.

The data sets are every fifth class of CIFAR-100 (Krizhevsky, 2009), and Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017).
Settings are chosen on images that are kept back from the training split. Accuracy and ECE are in percent, with the
standard deviation over runs. "Scaled" is after a temperature that is fitted on validation.
"""


def table_1() -> str:
    if TABLE_1.exists():
        keys = "paper_accuracy", "accuracy", "nll", "ece"
        rows = [[row["arm"], *(score([row], key) for key in keys)] for row in record.read(TABLE_1)]
        result = (
            f"With {measured_on(TABLE_1)}:\n\n{table(['Model', 'Paper', 'Accuracy', 'NLL', 'ECE'], rows)}"
        )
    else:
        result = "**It has not been run**, other than at toy size in the tests."
    return f"""## The paper's Table 1

For ResNet-18 on all of CIFAR-100, the paper reports 79.1 single, 81.6 for a deep ensemble and 82.0 branched.
[A benchmark](gpu.md#the-papers-resnet-18-row) trains that row on a GPU.
{result}
"""


def page(_: Path) -> str:
    return "\n".join([OPENING, finetune.section(), scratch.section(), table_1()])
