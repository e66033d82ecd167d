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
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, groupby, repeat
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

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
RESNET_18, RESNET_50, CONVNEXT = "resnet18.a1_in1k", "resnet50.a1_in1k", "convnext_atto.d2_in1k"
# Each network's last block that leaves its width as it is, and the layer that makes what this block adds.
LAST_BLOCKS = {
    RESNET_18: ("layer4.1", "bn2"),
    RESNET_50: ("layer4.2", "bn3"),
    "efficientnet_b0.ra_in1k": ("blocks.5.3", "bn3"),
    CONVNEXT: ("stages.3.blocks.1", "mlp.fc2"),
    "densenet121.ra_in1k": ("features.denseblock4.denselayer16", "conv2"),
}


@dataclass(frozen=True)
class Case:
    model: str
    task: str = "imagenet"
    images: int = IMAGES  # unlabelled. More than the folder has are repeats
    split: str | None = None


CASES = [
    *(Case(model, images=images) for model in LAST_BLOCKS for images in (IMAGES, 0)),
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
    data = chain.from_iterable(repeat(loader, case.images // IMAGES)) if case.images else None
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


def pruned(source: nn.Module, ensemble: branchify.Ensemble) -> nn.Module:
    """By Torch-Pruning, from the same split on, to the MACs of the trunk and one branch. Not trained."""
    import torch_pruning

    plan, example = ensemble.plan, torch.zeros(1, *ensemble.plan.input_size)
    aim = plan.ensemble.macs - sum(branch.cost.macs for branch in plan.branches) * (1 - 1 / plan.n)
    kept = [layer.path for layer in plan.trunk.layers] + [plan.stages[-1].layers[-1].path]
    low, high = 0.0, 1.0
    for _ in range(7):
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
    for parameter in model.get_submodule(".".join(LAST_BLOCKS[name])).parameters():
        parameter.detach().zero_()
    return model


@torch.no_grad()
def logits_of(source: nn.Module, ensembles: list[branchify.Ensemble], test: Dataset) -> Iterator[Tensor]:
    """The labels, the source's, and each ensemble's members. All have its trunk, so that runs once."""
    reached: dict[str, object] = {}

    def keep(split: str, _: nn.Module, args: tuple[object, ...]) -> None:
        reached[split] = tuple(args[0]) if isinstance(args[0], list) else args[0].clone()

    splits = {ensemble.plan.split for ensemble in ensembles}
    hooks = [source.get_submodule(split).register_forward_pre_hook(partial(keep, split)) for split in splits]
    batches = []
    for images, labels in DataLoader(test, BATCH):
        own = source(images.contiguous(memory_format=torch.channels_last))
        members = [torch.stack([b(reached[one.plan.split]) for b in one.branches]) for one in ensembles]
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


def in_own_process(case: Case, folder: Path, work: Path) -> record.Row:
    context = get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.fit", "branchify.workflows.transform"])
    with ProcessPoolExecutor(1, context) as pool:
        return asdict(case) | pool.submit(fit, case, folder, work / "source", work / "result").result()


def measure(cases: list[Case], folder: Path, work: Path) -> list[record.Row]:
    """Cases of one source. The first one on ImageNet also gets the controls, and is timed as an ONNX file."""
    name, task = cases[0].model, cases[0].task
    train, test = images_of(folder, task, name)
    branchify.save(source := trained(name, task, train), work / "source")
    rows, ensembles = [], []
    for case in cases:
        rows.append(in_own_process(case, folder, work))
        ensembles.append(branchify.load(work / "result").eval())
        print(record.rounded(rows[-1]), flush=True)
    if cases[0] == MANY_IMAGES:
        return rows
    if cases[0] == Case(name):
        plan = ensembles[0].plan
        rows[0]["slowdown"] = Stopwatch(source, plan.input_size, "onnxruntime").slowdown(ensembles[0])
        controls = {
            "pruned": (pruned(source, ensembles[0]), plan.split),
            "without last block": (without_last_block(source, name), LAST_BLOCKS[name][0]),
        }
        for control, (model, split) in controls.items():
            rows.append({"model": name, "task": task, "control": control})
            ensembles.append(branchify.transform(model, n=1, split=split, init="inherit"))
    (labels,), (theirs,), *members = logits_of(source, ensembles, test)
    return [row | scores(ours, theirs, labels) for row, ours in zip(rows, members, strict=True)]


def main(folder: Path, file: Path = RESULTS, only: str = "") -> None:
    """FOLDER holds class folders in imagenet/{train,val}, clothing/{train,validation,test} and trashnet.

    With --only, just the cases whose description has that text, such as "resnet50" or "layer4".
    """
    rows = record.read(file) if file.exists() else []
    by_source = [list(cases) for _, cases in groupby(CASES, lambda case: (case.model, case.task))]
    for cases in [*by_source, [MANY_IMAGES]]:
        if missing := [case for case in cases if only in str(case) and not record.find(rows, asdict(case))]:
            about = record.environment("onnxruntime")
            with TemporaryDirectory() as work:
                rows += [
                    record.rounded(row) | {"environment": about}
                    for row in measure(missing, folder, Path(work))
                ]
            record.write(file, about, rows)


if __name__ == "__main__":
    typer.run(main)
