"""What a trained model keeps when it is branched and not trained again. A run that is stopped resumes."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor, nn

import branchify
from benchmarks import record
from benchmarks.cifar_subset import CLASSES
from benchmarks.pretrained import BATCH, SIDE, run, subset, with_fitted_classifier
from branchify import metrics

RESULTS = record.RESULTS / "fit-accuracy.json"
RESNET_18, RESNET_50 = "resnet18.a1_in1k", "resnet50.a1_in1k"
OTHER_KINDS = {
    "mobilenetv3_small_100.lamb_in1k": "depthwise, gates",
    "convnext_atto.d2_in1k": "LayerNorm",
    "densenet121.ra_in1k": "dense concatenation",
}


@dataclass(frozen=True)
class Case:
    model: str
    split: str | None
    images: int  # unlabelled; with none, the weights are inherited


# The most telling come first.
CASES = [
    *(Case(RESNET_18, "layer4", images) for images in (1000, 100, 0)),
    *(Case(RESNET_50, "layer4", images) for images in (1000, 100, 0)),
    *(Case(model, None, 1000) for model in OTHER_KINDS),
    *(Case(RESNET_18, "layer3", images) for images in (1000, 100, 0)),
    *(Case(RESNET_50, "layer3", images) for images in (1000, 0)),
    Case(RESNET_18, "layer4", 10_000),
]


class Source:
    """A trained model on the test images. Its ensembles have its trunk, which runs once for each split."""

    def __init__(self, name: str, cifar: Path, work: Path) -> None:
        self.name, self.cifar, self.work = name, cifar, work
        self.folder = subset("cifar", cifar, work)
        self.inputs, self.labels = self.folder.inputs("test")
        self.features: dict[str, list[Any]] = {}

    @cached_property
    def model(self) -> nn.Module:
        return with_fitted_classifier(self.name, *self.folder.inputs("train"))

    @cached_property
    def logits(self) -> Tensor:
        return run(self.model, self.inputs)

    def branched(self, case: Case) -> branchify.Ensemble:
        options: dict[str, Any] = {"split": case.split, "input_size": (3, SIDE, SIDE), "seed": 0}
        if not case.images:
            return branchify.transform(self.model, init="inherit", **options)
        unlabelled, _ = subset("cifar", self.cifar, self.work, case.images // CLASSES).inputs("train")
        return branchify.transform(self.model, init="fit", data=unlabelled, **options)

    @torch.no_grad()
    def members(self, ensemble: branchify.Ensemble) -> Tensor:
        if (split := ensemble.plan.split) not in self.features:
            self.features[split] = [ensemble.trunk(batch) for batch in self.inputs.split(BATCH)]
        return torch.stack([torch.cat(list(map(one, self.features[split]))) for one in ensemble.branches])

    def scores(self, case: Case) -> record.Row:
        ensemble = self.branched(case).eval()
        members, plan = self.members(ensemble), ensemble.plan
        ours, theirs = members.mean(0).softmax(1), self.logits.softmax(1)
        is_right, was_right = (probs.argmax(1) == self.labels for probs in (ours, theirs))
        return {
            "branched_from": plan.split,
            "source_accuracy": metrics.accuracy(theirs, self.labels),
            "accuracy": metrics.accuracy(ours, self.labels),
            "change_error": (is_right.float() - was_right.float()).std().item() / len(ours) ** 0.5,
            "source_nll": metrics.nll(theirs, self.labels),
            "nll": metrics.nll(ours, self.labels),
            "agreement": metrics.accuracy(ours, theirs.argmax(1)),
            "disagreement": metrics.disagreement(members.softmax(2)),
            "reported_agreement": plan.fit and plan.fit.agreement,
            "unfitted_layers": len({one.place for one in plan.deviations if "not fitted" in one.reason}),
        }


def main(cifar: Path, work: Path, file: Path = RESULTS) -> None:
    """CIFAR holds train/CLASS/ and test/CLASS/. WORK gets folders of links to its images."""
    torch.set_flush_denormal(True)
    rows = record.read(file) if file.exists() else []
    sources: dict[str, Source] = {}
    for case in CASES:
        if record.find(rows, asdict(case)):
            continue
        if case.model not in sources:
            sources[case.model] = Source(case.model, cifar, work)
        rows.append(asdict(case) | record.rounded(sources[case.model].scores(case)))
        record.write(file, record.environment(), rows)


if __name__ == "__main__":
    typer.run(main)
