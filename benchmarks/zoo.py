"""Does every CNN in timm and torchvision reach parity, and every network of `targets`?

The sweep resumes from its output. Delete that to start anew, or pass --again after a change to the transform.
"""

import gc
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
import typer
from rich.progress import track
from torch import nn

import branchify
from benchmarks import catalogue, record, targets
from branchify._utils.introspect import default_input_size
from branchify.rewrite.analyse.rules import is_leaf
from branchify.rewrite.options import check_options
from branchify.rewrite.solve.planner import Planner
from branchify.rewrite.trace.graphs import trace

RESULTS = record.RESULTS / "zoo.json"
TARGETS = targets.list_targets()
MOST_PARAMS = 200_000_000  # for checks with real weights, gradients and an optimiser


def smallest_of_each_family(kind: str) -> list[str]:
    """Among the models that the recorded sweep branched, in each library."""
    working = [row for row in record.read(RESULTS) if row["kind"] == kind and "split" in row]
    by_size = sorted((row for row in working if row["params"] <= MOST_PARAMS), key=lambda row: -row["params"])
    return sorted({(row["model"].split(":")[0], row["family"]): row["model"] for row in by_size}.values())


def further_networks() -> dict[str, tuple[str, Callable[[], nn.Module]]]:
    """Each with its kind. The backbones are made of the smallest CNN of each of timm's families."""
    names = [spec for spec in smallest_of_each_family("cnn") if spec.startswith("timm:")]
    kinds = {
        "pyramid": {f"{spec}:pyramid": partial(catalogue.build, spec, features_only=True) for spec in names},
        "embedding": {f"{spec}:embedding": partial(catalogue.build, spec, num_classes=0) for spec in names},
        "detector": targets.detectors(),
        "hugging face": targets.hugging_face_networks(),
        "left out": targets.left_out(),
    }
    return {spec: (kind, build) for kind, builds in kinds.items() for spec, build in builds.items()}


FURTHER = further_networks() if RESULTS.exists() else {}


def measure(spec: str, earlier: record.Row | None = None, audited: bool = True) -> record.Row:
    """An `earlier` row saves finding out the model's kind and the paper's ratios."""
    earlier = earlier or {}
    if target := TARGETS.get(spec):
        model, family, kind, size = target.build_weightless(), target.family, "target", target.input_size
    elif further := FURTHER.get(spec):
        (kind, build), size, audited = further, None, True
        family = catalogue.family(spec.removesuffix(f":{kind}")) if spec.startswith("timm:") else kind
        model = build() if kind == "left out" else catalogue.weightless(build)
    else:
        model = catalogue.build_weightless(spec)
        family, kind = catalogue.family(spec), earlier.get("kind") or catalogue.kind(model)
        size = None
    params = sum(parameter.numel() for parameter in model.parameters())
    row = {"model": spec, "family": family, "kind": kind, "params": params}
    if kind == "other":
        return row
    try:
        row |= built_and_audited(model, size) if audited else planned(model, size)
    except branchify.BranchifyError as error:
        return row | {"refused": str(error)}
    if kind == "cnn":
        row |= {key: earlier[key] for key in earlier if key.startswith("paper_")} or paper_ratios(model)
    return row


def built_and_audited(model: nn.Module, size: tuple[int, ...] | None) -> record.Row:
    ensemble = branchify.transform(model, input_size=size)
    report = branchify.audit(model, ensemble)
    counted = {"params_ratio": round(report.params_ratio, 5), "macs_ratio": round(report.macs_ratio, 5)}
    return described(ensemble.plan) | counted


def planned(model: nn.Module, size: tuple[int, ...] | None) -> record.Row:
    """The transform as far as its plan, which takes a quarter of the time."""
    planner = Planner(trace(model, size or default_input_size(model), is_leaf), check_options(tolerance=0.02))
    return described(planner.decide(planner.default()).plan) | {"audited": False}


def described(plan: branchify.Plan) -> record.Row:
    costs = torch.tensor([(part.cost.params, part.cost.macs) for part in plan.branches], dtype=torch.float64)
    return {
        "split": plan.split,
        "params_ratio": round(plan.ensemble.params / plan.source.params, 5),
        "macs_ratio": round(plan.ensemble.macs / plan.source.macs, 5),
        "share_gap": round((costs / costs.mean(0) - 1).abs().max().item(), 3),
        "trunk_params": round(plan.trunk.cost.params / plan.source.params, 3),
        "trunk_macs": round(plan.trunk.cost.macs / plan.source.macs, 3),
    }


def paper_ratios(model: nn.Module) -> record.Row:
    row = described(branchify.transform(model, widths="paper").plan)
    return {f"paper_{key}": round(row[key], 3) for key in ("params_ratio", "macs_ratio")}


def measured_at(rows: list[record.Row], commit: str) -> dict[str, bool]:
    """Those models, each with whether it is the smallest of its family.

    The families take turns, so that a sweep that is cut short has met them all.
    """
    turns: Counter[tuple[str, str]] = Counter()
    places = {}
    for row in sorted(rows, key=lambda row: row["params"]):
        family = row["kind"], row["family"]
        turns[family] += 1
        if row["kind"] != "other" and row["environment"]["commit"] == commit:
            places[row["model"]] = row["kind"] == "hybrid", turns[family]
    return {spec: places[spec][1] == 1 for spec in sorted(places, key=places.__getitem__)}


def _start_worker() -> None:
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks all of torch


def main(
    pattern: str = "*", out: Path = RESULTS, jobs: int = 1, again: str = "", audit_all: bool = False
) -> None:
    """Transform and audit each model that matches the pattern, such as 'timm:resnet*', without weights.

    --again COMMIT also plans those that were last measured at that commit, and audits one of each family.
    A plan may still fail to build, which only --audit-all shows.
    """
    rows = {row["model"]: row for row in record.read(out)} if out.exists() else {}
    audited = {spec: True for spec in (*TARGETS, *FURTHER, *catalogue.list_specs()) if spec not in rows}
    audited |= measured_at(list(rows.values()), again)
    audited = dict.fromkeys(audited, True) if audit_all else audited
    pending = [spec for spec in audited if fnmatch(spec, pattern)]
    about = record.environment()
    with ProcessPoolExecutor(jobs, get_context("spawn"), _start_worker) as pool:
        results = pool.map(measure, pending, map(rows.get, pending), map(audited.get, pending))
        for row in track(results, "Sweeping", total=len(pending)):
            rows[row["model"]] = row
            record.write(out, about, [rows[spec] for spec in sorted(rows)])


if __name__ == "__main__":
    typer.run(main)
