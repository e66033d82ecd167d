"""docs/fit.md: how to start from a trained model, what that keeps, and what it costs."""

from dataclasses import asdict
from pathlib import Path

from benchmarks import fit_accuracy, fit_cost, record
from benchmarks.pretrained import LABELLED, SIDE
from benchmarks.report.pages import measured_on, table
from branchify.rewrite.fit.agreement import POOR_AGREEMENT, POOR_EXPLAINED
from branchify.rewrite.fit.branch import MOST_FEATURES
from branchify.rewrite.fit.fitter import ROUND_BYTES
from branchify.rewrite.fit.inputs import LEAST_INPUTS, MOST_INPUTS

USE = f"""# Starting from a trained model

`init="fit"` turns a trained network into an ensemble that predicts much as it did, with no labels and no training.
You can use the result at once, or [fine-tune it](accuracy.md#fine-tuning).

```python
ens = branchify.transform(trained, init="fit", data=loader)
print(ens.plan.fit.summary())  # how closely it follows `trained` on inputs that were held out
```

The fit runs on the model's device, shows its progress in a terminal, and leaves the source untouched. In a
classifier it branches the last stage, unless you give a `split`. On the command line, use
[`branchify train --checkpoint FILE`](training.md).

## The data

Give about 1,000 inputs like those that the model will meet, prepared as it takes them.

| `data` | What happens |
|---|---|
| A `DataLoader`, list or generator of batches | It is read once. A batch is a tensor, an (inputs, labels) pair, or a dict with a key such as `"image"`. Labels are not used |
| One tensor | Its first axis counts the inputs |
| Batches of several image sizes | All are used. The first gives the default `input_size` |
| More than {MOST_INPUTS:,} inputs, or no end | The first {MOST_INPUTS:,} are used, so shuffle a larger set |
| Fewer than {LEAST_INPUTS} inputs, NaN, whole numbers, or a shape that the model does not take | An error that names the cause |

With no data at all, use [`init="inherit"`](transform.md#inherited-weights) and train.

## The report

About a tenth of the inputs, and at most 512, are held out of the fit. `ens.plan.fit` compares the two models on those.

| Field | Meaning | Warns below |
|---|---|---|
| `agreement` | The share of equal predictions: labels, tags or pixels of the main output. None for regression | {POOR_AGREEMENT} |
| `explained_variance` | The share of the variance in the source's output that the ensemble reproduces. Of several outputs, the worst | {POOR_EXPLAINED} |
| `fitted_inputs`, `held_out_inputs` | How the data was divided | |

If it warns, give more inputs, split later, use fewer branches or groups, or fine-tune.

A model is surest of its own training images, so agreement on those is higher than on new ones. The table below shows
both. For a figure that holds in use, fit on images that the source was not trained on.
"""

METHOD = f"""## How it works

A branch is narrower than the source, so it loses channels. Most of what they carried can be rebuilt from those that
remain.

1. Each branch draws its own channels. It prefers those that move the source's output most, and those that no other
   branch has. That makes the branches differ.
2. The layers are solved in order, each by ridge regression to the source's values on the channels that it kept. A layer
   is fed what its own branch has made so far, so it also corrects earlier errors, including those of a residual shortcut.
3. Each BatchNorm takes the statistics of its new inputs, and the layer before it is scaled to the size of fresh weights.
   This changes no prediction, and lets the branch go on learning at an ordinary rate.

This covers convs of any rank (dense, grouped, depthwise or transposed) and linear layers, with any norm or none.
A layer keeps inherited weights, and `print(ens.plan)` says so, if:

- it does more than a conv or linear layer, such as standardising its weights;
- its weights are also read outside its own calls, or used only in train mode;
- each of its outputs has over {MOST_FEATURES:,} weights.
"""


def accuracy() -> str:
    rows = record.read(fit_accuracy.RESULTS)
    models = list(dict.fromkeys(row["model"] for row in rows))
    lines = []
    for row in sorted(
        rows, key=lambda row: (models.index(row["model"]), row["branched_from"] == "layer3", row["images"])
    ):
        kind = fit_accuracy.OTHER_KINDS.get(row["model"])
        change, margin = 100 * (row["accuracy"] - row["source_accuracy"]), 196 * row["change_error"]
        shares = (row[key] for key in ("agreement", "reported_agreement", "disagreement"))
        lines.append(
            [
                f"`{row['model']}`" + (f" ({kind})" if kind else ""),
                f"`{row['branched_from']}`",
                f"{row['images']:,}" if row["images"] else "none: inherited",
                f"{100 * row['source_accuracy']:.1f}",
                f"{change:+.1f} ± {margin:.1f}",
                *("" if share is None else f"{100 * share:.0f}" for share in shares),
            ]
        )
    missing = [case for case in fit_accuracy.CASES if not record.find(rows, asdict(case))]
    unmeasured = "; ".join(
        f"`{case.model}` from `{case.split}` with {case.images:,} images" for case in missing if case.images
    )
    header = [
        "Network",
        "Split",
        "Images",
        "Source's accuracy",
        "Change",
        "Agreement",
        "As reported",
        "Branches differ",
    ]
    return f"""## What it keeps

With 1,000 images, no network below loses more than a point. The predictions are not all kept: these
sources are wrong on a third of the images or more, and many labels change, for better as often as for worse.

{table(header, lines)}

Each source is a pretrained network at {SIDE}x{SIDE}, under a logistic regression that was fitted to {LABELLED} images for each of 20
CIFAR-100 classes (Krizhevsky, 2009). The fit gets training images of those classes, and nothing is trained after it.
All figures are in percent, from one seed, on 2,000 test images. The change has its 95% interval over those images.
"As reported" is the plan's agreement, on held-out training images. "Branches differ" is the share of images on which
two branches give different labels.

Measured by `python -m benchmarks.fit_accuracy CIFAR WORK` with {measured_on(rows)}.
{unmeasured and f"Its remaining cases have not been run: {unmeasured}."}
"""


def cost() -> str:
    text = f"""## Time and memory

Time is linear in the number of inputs. Memory levels off, since the inputs go through in rounds that hold about
{ROUND_BYTES // 2**20} MiB of inputs and activations. Beside a round there are the ensemble, a copy of the source, and a square matrix for
each fitted layer, whose side is the number of weights of one output.

`python -m benchmarks.fit_cost` measures `{fit_cost.MODEL}` at {fit_cost.SIZE[1]}x{fit_cost.SIZE[2]}.
"""
    rows = record.read(fit_cost.RESULTS)
    lines = [
        [f"{row['images']:,}", row["threads"], f"{row['seconds']:.0f}", f"{row['added_bytes'] / 1e9:.2f}"]
        for row in rows
    ]
    return f"{text}With {measured_on(rows)}:\n\n{table(['Images', 'Threads', 'Seconds', 'Added to peak memory, GB'], lines)}\n"


def page(_: Path) -> str:
    return "\n".join([USE, accuracy(), cost(), METHOD])
