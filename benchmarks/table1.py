"""The ResNet-18 row of the paper's Table 1: single, deep ensemble and branched, on all of CIFAR-100.

It is meant for a GPU, and resumes when it is run again.
"""

from pathlib import Path

import torch
import typer

import branchify
from benchmarks import record

PAPER = {"single": 0.791, "deep ensemble": 0.816, "branched": 0.820}


def main(
    work: Path,
    data: str = "cifar100",
    epochs: int = 200,
    model: str = "paper:resnet18",
    out: Path = record.RESULTS / "table1.json",
) -> None:
    """The runs are kept in WORK. Each is scored after its last epoch; the authors' code takes the best."""

    def evaluation(name: str, n: int, seed: int) -> branchify.Evaluation:
        options = {"n": n, "seed": seed, "epochs": epochs, "validate_every": 10}
        branchify.train(model, data, work / name, recipe="cifar", resume=True, **options)
        return branchify.evaluate(work / name, data)

    branched, singles = evaluation("branched", 3, 0), [evaluation(f"single-{i}", 1, i) for i in range(3)]
    logits = {
        "single": singles[0].logits,
        "deep ensemble": torch.stack([single.logits for single in singles]).mean(0),
        "branched": branched.logits,
    }
    scores = (branchify.metrics.accuracy, branchify.metrics.nll, branchify.metrics.ece)
    rows = [
        {"arm": arm, "paper_accuracy": PAPER[arm]}
        | {f.__name__: f(z.softmax(1), branched.labels) for f in scores}
        for arm, z in logits.items()
    ]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    record.write(out, record.environment("lightning") | {"device": device, "epochs": epochs}, rows)
    print(*rows, sep="\n")


if __name__ == "__main__":
    typer.run(main)
