"""What a trained network keeps when it is branched and not trained again, and what the fit costs.

Each fit has a process of its own, for its peak memory. A run that is stopped resumes.
"""

import copy
import resource
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, astuple, dataclass
from functools import partial
from itertools import groupby, takewhile
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import typer
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision.datasets import ImageFolder

import branchify
from benchmarks import record
from branchify.engines.stopwatch import Stopwatch

RESULTS = record.RESULTS / "fit.json"
IMAGES, BATCH, PROBE_SIDE = 1000, 25, 128
RESNET_18, RESNET_50 = "resnet18.a1_in1k", "resnet50.a1_in1k"


class Ending(NamedTuple):
    stage: str  # the last
    block: str  # the last that leaves the width as it is
    layer: str  # in that block: what makes its contribution


ENDINGS = {
    RESNET_18: Ending("layer4", "layer4.1", "bn2"),
    "efficientnet_b0.ra_in1k": Ending("blocks.5", "blocks.5.3", "bn3"),
    "convnext_atto.d2_in1k": Ending("stages.3", "stages.3.blocks.1", "mlp.fc2"),
    RESNET_50: Ending("layer4", "layer4.2", "bn3"),
    "densenet121.ra_in1k": Ending("features.denseblock4", "features.denseblock4.denselayer16", "conv2"),
}
PRUNED, SHORTENED = "Torch-Pruning", "without its last block"


@dataclass(frozen=True)
class Case:
    model: str
    task: str = "imagenet"
    images: int = IMAGES  # unlabelled. More than the folder has are repeats
    split: str | None = None
    control: str | None = None


CASES = [
    *(
        Case(model, **own)
        for model in ENDINGS
        for own in ({}, {"images": 0}, {"control": PRUNED}, {"control": SHORTENED})
    ),
    *(Case(RESNET_18, task) for task in ("clothing", "trashnet")),
    *(Case(model, split="layer4") for model in (RESNET_18, RESNET_50)),
]
MANY_IMAGES = Case(RESNET_18, images=10 * IMAGES)  # for its time and memory alone


def images_of(folder: Path, task: str, name: str) -> tuple[Dataset, Dataset]:
    """Those that the source learned from, and those to score on."""
    config = timm.get_pretrained_cfg(name).to_dict()
    size = None if task == "imagenet" else {"input_size": (3, PROBE_SIDE, PROBE_SIDE)}
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(size, config))
    read = partial(ImageFolder, transform=prepare)
    if task == "imagenet":
        train, test = read(folder / task / "train"), read(folder / task / "val")
        names = timm.data.ImageNetInfo().label_names()
        test.target_transform = [names.index(name) for name in test.classes].__getitem__
        return train, test
    pool = read(folder / task / "train" if task == "clothing" else folder / task)
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0)).tolist()
    if task == "clothing":
        return Subset(pool, order[:IMAGES]), read(folder / task / "validation") + read(folder / task / "test")
    return Subset(pool, order[:IMAGES]), Subset(pool, order[IMAGES:])


@torch.no_grad()
def trained(name: str, task: str, train: Dataset) -> nn.Module:
    """For another task than its own, the classifier is a logistic regression on the pooled features."""
    model = timm.create_model(name, pretrained=True).eval()
    if task == "imagenet":
        return model
    model.reset_classifier(0)
    features, labels = map(torch.cat, zip(*((model(x), y) for x, y in DataLoader(train, BATCH)), strict=True))
    spread = features.var(0).mean().sqrt()
    probe = LogisticRegression(C=0.02, max_iter=300).fit(features / spread, labels)
    model.reset_classifier(len(probe.classes_))
    weights = {"weight": torch.tensor(probe.coef_) / spread, "bias": torch.tensor(probe.intercept_)}
    model.get_classifier().load_state_dict(weights)
    return model


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def fit(case: Case, folder: Path, source_file: Path, result_file: Path) -> record.Row:
    source, loader = (
        branchify.load(source_file),
        DataLoader(images_of(folder, case.task, case.model)[0], BATCH),
    )
    # Each pass is a little brighter, since a fit drops exact copies.
    data = (
        (x + 0.01 * turn for turn in range(case.images // IMAGES) for x, _ in loader) if case.images else None
    )
    memory, wall, cpu = peak_bytes(), time.perf_counter(), time.process_time()
    with warnings.catch_warnings(action="ignore"):
        ensemble = branchify.transform(source, groups=(1, 2, 3), data=data, split=case.split, seed=0)
    cost = {
        "seconds": time.perf_counter() - wall,
        "cpu_seconds": time.process_time() - cpu,
        "threads": torch.get_num_threads(),
        "added_bytes": peak_bytes() - memory,
    }
    branchify.save(ensemble, result_file)
    plan, audit = ensemble.plan, branchify.audit(source, ensemble)
    return cost | {
        "branched_from": plan.split,
        "branched_share": plan.branched_share,
        "reported_agreement": plan.fit.agreement,
        "explained_variance": plan.fit.explained_variance,
        "params_ratio": audit.params_ratio,
        "macs_ratio": audit.macs_ratio,
    }


def pruned(source: nn.Module, ensemble: branchify.Ensemble, stage: str) -> nn.Module:
    """By Torch-Pruning, from a stage on, to the MACs of the trunk and one branch. Not trained."""
    import torch_pruning

    plan, example = ensemble.plan, torch.zeros(1, *ensemble.plan.input_size)
    aim = plan.ensemble.macs - sum(branch.cost.macs for branch in plan.branches) * (1 - 1 / plan.n)
    earlier = takewhile(lambda one: one.name != stage, plan.stages)
    kept = [layer.path for one in earlier for layer in one.layers] + [plan.stages[-1].layers[-1].path]
    low, high = 0.0, 0.6
    for _ in range(6):
        model, ratio = copy.deepcopy(source), (low + high) / 2
        ignored = [model.get_submodule(path) for path in kept]
        importance = torch_pruning.importance.GroupMagnitudeImportance()
        torch_pruning.pruner.BasePruner(
            model, example, importance, pruning_ratio=ratio, ignored_layers=ignored
        ).step()
        is_too_large = branchify.audit(source, model).macs.ensemble > aim
        low, high = (ratio, high) if is_too_large else (low, ratio)
    return model


def without_last_block(source: nn.Module, name: str) -> nn.Module:
    model = copy.deepcopy(source)
    for parameter in model.get_submodule(f"{ENDINGS[name].block}.{ENDINGS[name].layer}").parameters():
        parameter.detach().zero_()
    return model


@torch.no_grad()
def logits_of(
    source: nn.Module, ensembles: list[branchify.Ensemble], block: str, test: Dataset
) -> Iterator[Tensor]:
    """The labels, the source's, and each ensemble's members. All have its trunk, so that runs once."""
    reached: dict[str, object] = {}

    def keep(split: str, _: nn.Module, args: tuple[object, ...]) -> None:
        reached[split] = tuple(args[0]) if isinstance(args[0], list) else args[0].clone()

    def crossing(split: str) -> object:
        """Inside a block, its shortcut crosses too."""
        return (reached[block], reached[split]) if split.startswith(f"{block}.") else reached[split]

    splits = {block, *(ensemble.plan.split for ensemble in ensembles)}
    hooks = [source.get_submodule(split).register_forward_pre_hook(partial(keep, split)) for split in splits]
    batches = []
    for images, labels in DataLoader(test, BATCH):
        own = source(images.contiguous(memory_format=torch.channels_last))
        members = [torch.stack([b(crossing(one.plan.split)) for b in one.branches]) for one in ensembles]
        if not batches:
            for ensemble, outputs in zip(ensembles, members, strict=True):
                torch.testing.assert_close(ensemble(images[:2]), outputs[:, :2].mean(0), atol=1e-3, rtol=1e-3)
        batches.append([labels[None], own[None], *members])
    for hook in hooks:
        hook.remove()
    return (torch.cat(parts, 1) for parts in zip(*batches, strict=True))


def scores(members: Tensor, theirs: Tensor, labels: Tensor) -> record.Row:
    """Each change from the source, with its standard error over the images."""
    ours, row = members.mean(0), {"scored": len(labels)}
    measures = {
        "accuracy": lambda logits: (logits.argmax(1) == labels).float(),
        "nll": lambda logits: cross_entropy(logits, labels, reduction="none"),
    }
    for name, each in measures.items():
        change = each(ours) - each(theirs)
        row[f"source_{name}"] = each(theirs).mean().item()
        row[f"{name}_change"] = change.mean().item(), change.std().item() / len(change) ** 0.5
    return row | {
        "agreement": (ours.argmax(1) == theirs.argmax(1)).float().mean().item(),
        "branch_accuracies": [measures["accuracy"](one).mean().item() for one in members],
    }


def fitted(case: Case, folder: Path, work: Path) -> tuple[record.Row, branchify.Ensemble]:
    """Both are kept in `work`."""
    result, notes = (
        work / f"{'-'.join(map(str, astuple(case)[:4]))}.{kind}" for kind in ("safetensors", "json")
    )
    if not notes.exists():
        context = get_context("forkserver")
        context.set_forkserver_preload(["timm", "sklearn.linear_model", "branchify.workflows.transform"])
        with ProcessPoolExecutor(1, context) as pool:
            row = asdict(case) | pool.submit(fit, case, folder, work / "source", result).result()
        record.write(notes, record.environment("onnxruntime"), [record.rounded(row)])
    return record.read(notes)[0], branchify.load(result).eval()


def control(
    case: Case, source: nn.Module, default: branchify.Ensemble
) -> tuple[record.Row, branchify.Ensemble]:
    """As one plain branch on the source's trunk, so that it is scored like the others."""
    stage, block, _ = ENDINGS[case.model]
    model = (
        pruned(source, default, stage) if case.control == PRUNED else without_last_block(source, case.model)
    )
    row = asdict(case) | {"macs_ratio": branchify.audit(source, model).macs_ratio}
    return row, branchify.transform(
        model, n=1, split=stage if case.control == PRUNED else block, init="inherit"
    )


def measure(cases: list[Case], folder: Path, work: Path) -> list[record.Row]:
    """Cases of one source."""
    name, task = cases[0].model, cases[0].task
    train, test = images_of(folder, task, name)
    branchify.save(source := trained(name, task, train), work / "source")
    made = [
        control(case, source, fitted(Case(name), folder, work)[1])
        if case.control
        else fitted(case, folder, work)
        for case in cases
    ]
    rows, ensembles = map(list, zip(*made, strict=True))
    if cases[0] == MANY_IMAGES:
        return rows
    (labels,), (theirs,), *members = logits_of(source, ensembles, ENDINGS[name].block, test)
    return [row | scores(ours, theirs, labels) for row, ours in zip(rows, members, strict=True)]


def time_results(folder: Path, work: Path, file: Path) -> None:
    """Each default ensemble beside its source, in ONNX Runtime."""
    rows = record.read(file)
    for name in ENDINGS:
        if (row := record.find(rows, asdict(Case(name)))) and "slowdown" not in row:
            source, (_, ensemble) = timm.create_model(name, pretrained=True), fitted(Case(name), folder, work)
            row["slowdown"] = round(
                Stopwatch(source, ensemble.plan.input_size, "onnxruntime").slowdown(ensemble), 3
            )
            record.write(file, row["environment"], rows)


def main(folder: Path, work: Path, file: Path = RESULTS, only: str = "") -> None:
    """FOLDER holds class folders in imagenet/{train,val}, clothing/{train,validation,test} and trashnet.

    WORK keeps the ensembles. With --only, just the cases whose description has that text are run.
    """
    work.mkdir(parents=True, exist_ok=True)
    rows = record.read(file) if file.exists() else []
    by_source = [list(cases) for _, cases in groupby(CASES, lambda case: (case.model, case.task))]
    for cases in [*by_source, [MANY_IMAGES]]:
        if missing := [case for case in cases if only in str(case) and not record.find(rows, asdict(case))]:
            rows += map(record.rounded, measure(missing, folder, work))
            record.write(file, record.environment("onnxruntime"), rows)
            rows = record.read(file)
    time_results(folder, work, file)


if __name__ == "__main__":
    typer.run(main)
