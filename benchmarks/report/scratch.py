"""From scratch on small images, with strong augmentation."""

from benchmarks import record
from benchmarks.paired import difference
from benchmarks.report.pages import mean, measured_on, score, table
from benchmarks.scratch import PROTOCOLS, results_file

DATA_NAMES = {
    "cifar": "CIFAR-100 subset",
    "cifar-batch50": "CIFAR-100 subset, batch 50",
    "cifar-short": "CIFAR-100, small",
    "fashion": "Fashion-MNIST, small",
}
COLUMNS = {"accuracy": "Accuracy", "nll": "NLL", "ece": "ECE", "scaled_nll": "NLL, scaled"}
ARMS = ("plain", "branched", "deep ensemble")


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


def gains() -> str:
    lines = []
    for name, title in DATA_NAMES.items():
        arms, protocol = by_arm(record.read(results_file(name)), "test"), PROTOCOLS[name]
        branched, rivals = (
            with_seed(arms["branched"]),
            (with_seed(arms["plain"]), against_deep_ensembles(arms)),
        )
        gaps = [
            difference(branched, rival, "accuracy").text() if rival else "not measured" for rival in rivals
        ]
        sizes = protocol.train_images, protocol.width, protocol.epochs, protocol.batch_size, len(branched)
        lines.append([title, *sizes, *gaps])
    sizes = ["Images a class", "Width", "Epochs", "Batch", "Seeds"]
    return table(["Data", *sizes, "Branched less plain", "Branched less deep ensemble"], lines)


def scores() -> str:
    rows = {title: record.read(results_file(name)) for name, title in DATA_NAMES.items()}
    lines = [
        [title, arm, len(runs), runs[0]["weight_decay"], *(score(runs, key) for key in COLUMNS)]
        for title, own in rows.items()
        for arm, runs in by_arm(own, "test").items()
        if runs
    ]
    header = ["Data", "Model", "Runs", "Weight decay", *COLUMNS.values()]
    everything = [row for own in rows.values() for row in own]
    return f"{table(header, lines)}\n\nMeasured with {measured_on(everything)}."
