"""docs/accuracy.md: the test scores, and the searches that chose their settings."""

from pathlib import Path

from benchmarks import record
from benchmarks.accuracy import PROTOCOLS, Settings, results_file
from benchmarks.report.pages import distinct, mean, measured_on, score, table

COLUMNS = {
    "accuracy": "Accuracy",
    "nll": "NLL",
    "ece": "ECE",
    "scaled_nll": "NLL, scaled",
    "scaled_ece": "ECE, scaled",
}
TABLE_1 = record.RESULTS / "table1.json"


def on_test(protocol: str) -> dict[str, list[record.Row]]:
    rows = record.matching(record.read(results_file(protocol)), {"question": "test"})
    return {arm: record.matching(rows, {"arm": arm}) for arm in distinct(rows, "arm")}


def describe(changes: Settings) -> str:
    words = [
        f"{name} {str(value).rpartition(':')[2]}"
        for name, value in changes.items()
        if (name, value) != ("n", 1)
    ]
    return ", ".join(words) or "as above"


def dtype(row: record.Row) -> str:
    return "bfloat16" if row["precision"] == "bf16-mixed" else "float32"


def scores_on_test(protocol: str) -> str:
    arms = on_test(protocol)
    lines = [
        [arm, describe(rows[0]["changes"]), len(rows), *(score(rows, key) for key in COLUMNS), dtype(rows[0])]
        for arm, rows in arms.items()
    ]
    gain = 100 * (mean(arms["ensemble"], "accuracy") - mean(arms["plain"], "accuracy"))
    return f"""{table(["Model", "Settings", "Runs", *COLUMNS.values(), "Trained in"], lines)}

The ensemble differs from the plain model by **{gain:+.1f} points**."""


def search_table(protocol: str, tried: list[Settings]) -> str:
    rows = record.matching(record.read(results_file(protocol)), {"question": "validation"})
    found = (row for changes in tried if (row := record.find(rows, {"changes": changes})))
    lines = [
        [
            describe(row["changes"]),
            "plain" if row["changes"].get("n") == 1 else "ensemble",
            *(score([row], key) for key in ("accuracy", "nll", "ece")),
            f"{row['macs_ratio']:.3f}",
            dtype(row),
        ]
        for row in found
    ]
    return table(["Settings", "Model", "Accuracy", "NLL", "ECE", "MACs", "Trained in"], lines)


def table_1() -> str:
    if not TABLE_1.exists():
        return "**It has not been run**, other than at toy size in the tests."
    rows = [
        [row["arm"], *(score([row], key) for key in ("paper_accuracy", "accuracy", "nll", "ece"))]
        for row in record.read(TABLE_1)
    ]
    return f"With {measured_on(TABLE_1)}:\n\n{table(['Model', 'Paper', 'Accuracy', 'NLL', 'ECE'], rows)}"


def loading() -> str:
    rows = record.read(record.RESULTS / "loading.json")
    return " and ".join(f"{row['share']:.1%} with `{row['recipe']}`, mix `{row['mix']}`" for row in rows)


def page(_: Path) -> str:
    scratch, finetune = PROTOCOLS["scratch"], PROTOCOLS["finetune"]
    return f"""# When branching helps

- **From scratch, where the network overfits**, it gains accuracy and calibration.
- **In fine-tuning** it gains about a point, no more than seeds can differ by, if the last stage alone is branched,
  from inherited weights, and trained long enough. With two stages branched it loses, and in five epochs it gains nothing.
- **In a short run that underfits**, expect no gain: see the [snapshot runs](stacking-results.md).

These are small networks on small data. `branchify train --compare` gives the answer for yours.

The data is every fifth class of CIFAR-100 (Krizhevsky, 2009), with 200 training images a class kept for
validation. Each setting is trained once and scored on those. The best plain model and the best ensemble are
then trained with three seeds, and scored on the 2,000 test images. Accuracy and ECE are in percent, with the
standard deviation. "Scaled" is after a temperature fitted on validation. The runs were spread over several
two-core machines, the last with
{measured_on(results_file("scratch"))}.

```sh
python -m benchmarks.accuracy search scratch CIFAR WORK   # or finetune; CIFAR has train/CLASS/ and test/CLASS/
python -m benchmarks.accuracy final scratch CIFAR WORK --deep 3   # add --precision bf16-mixed for speed
python -m benchmarks.loading CIFAR
python -m benchmarks.report
```

## From scratch

A ResNet of 27 MMACs, {scratch.train_images} images a class, {scratch.base["epochs"]} epochs of the `cifar` recipe.
Each deep ensemble is three plain models with seeds of their own, at three times the cost.

{scores_on_test("scratch")}

The search, on validation:

{search_table("scratch", scratch.candidates)}

Ablations, on validation, with one seed each, so a gap of a point may be chance. `small_mobilenet` has only 1x1
and depthwise convs: there, equal groups are what grouping dense kxk convs alone would give.

{search_table("scratch", scratch.ablations)}

Accuracy separates few of these. Distillation and unequal groups each lower NLL, and a fourth branch adds little,
so the defaults are alpha 1 and groups (1, 2, 3).

Fetching and augmenting a batch takes this share of a step: {loading()}.

## Fine-tuning

`resnet18.a1_in1k` at 64x64 on {finetune.train_images} images a class. Unless a row says otherwise: split at `layer3`,
inherited weights, 5 epochs of AdamW to 1e-3, and alpha 1. The plain model's weights are
[rescaled](transform.md#inherited-weights) from the split on, like a branch's; with `split fc`, none are.

{scores_on_test("finetune")}

The search, on validation. Its best ensemble is the `finetune` recipe.

{search_table("finetune", finetune.candidates)}

## The paper's Table 1

For ResNet-18 on all of CIFAR-100, the paper reports 79.1 single, 81.6 for a deep ensemble and 82.0 branched.
`python -m benchmarks.table1 WORK` trains that row on a GPU, and resumes.
{table_1()}
"""
