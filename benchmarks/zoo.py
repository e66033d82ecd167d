"""Does every CNN in timm and torchvision reach parity, and every network of `targets`?

The sweep resumes from its output. Delete that to start anew, or pass --again after a change to the transform.
"""

import gc
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from multiprocessing import get_context
from pathlib import Path

import torch
import typer
from rich.progress import track
from torch import nn

import branchify
from benchmarks import catalogue, record
from benchmarks.targets import list_targets

RESULTS = record.RESULTS / "zoo.json"
TARGETS = list_targets()
MOST_PARAMS = 200_000_000  # for checks with real weights, gradients and an optimiser


def smallest_of_each_family(kind: str) -> list[str]:
    """Among the models that the recorded sweep branched, in each library."""
    working = [row for row in record.read(RESULTS) if row["kind"] == kind and "split" in row]
    by_size = sorted((row for row in working if row["params"] <= MOST_PARAMS), key=lambda row: -row["params"])
    return sorted({(row["model"].split(":")[0], row["family"]): row["model"] for row in by_size}.values())


def measure(spec: str, earlier: record.Row | None = None) -> record.Row:
    """What the model is, and the paper's ratios at the same split, are taken from an `earlier` row."""
    earlier, size = earlier or {}, None
    if target := TARGETS.get(spec):
        model, family, kind, size = target.build_weightless(), target.family, "target", target.input_size
    else:
        model = catalogue.build_weightless(spec)
        family, kind = catalogue.family(spec), earlier.get("kind") or catalogue.kind(model)
    row = {
        "model": spec,
        "family": family,
        "kind": kind,
        "params": sum(p.numel() for p in model.parameters()),
    }
    if kind == "other":
        return row
    try:
        ensemble = branchify.transform(model, n=3, groups=(1, 2, 3), input_size=size)
        row |= parity(model, ensemble, earlier)
    except branchify.BranchifyError as error:
        return row | {"refused": str(error)}
    if kind == "cnn":
        known = {key: value for key, value in earlier.items() if key.startswith("paper_")}
        row |= known if earlier.get("split") == row["split"] else paper_ratios(model)
    return row


def parity(model: nn.Module, ensemble: branchify.Ensemble, earlier: record.Row) -> record.Row:
    """The audit's ratios. It is not repeated if the plan has the very ratios that it counted earlier."""
    plan = ensemble.plan
    ratios = planned_ratios(plan, digits=5)
    if any(earlier.get(key) != value for key, value in ratios.items()):
        report = branchify.audit(model, ensemble)
        ratios = {"params_ratio": round(report.params_ratio, 5), "macs_ratio": round(report.macs_ratio, 5)}
    costs = torch.tensor([(part.cost.params, part.cost.macs) for part in plan.branches], dtype=torch.float64)
    return {
        "split": plan.split,
        **ratios,
        "share_gap": round((costs / costs.mean(0) - 1).abs().max().item(), 3),
        "trunk_params": round(plan.trunk.cost.params / plan.source.params, 3),
        "trunk_macs": round(plan.trunk.cost.macs / plan.source.macs, 3),
    }


def planned_ratios(plan: branchify.Plan, digits: int) -> record.Row:
    return {
        "params_ratio": round(plan.ensemble.params / plan.source.params, digits),
        "macs_ratio": round(plan.ensemble.macs / plan.source.macs, digits),
    }


def paper_ratios(model: nn.Module) -> record.Row:
    plan = branchify.transform(model, n=3, groups=(1, 2, 3), widths="paper").plan
    return {f"paper_{key}": value for key, value in planned_ratios(plan, digits=3).items()}


def measured_at(rows: list[record.Row], commit: str) -> list[str]:
    """The families take turns, smallest first, so that a sweep that is cut short has met them all."""
    turns: Counter[str] = Counter()
    places = {}
    for row in sorted(rows, key=lambda row: row["params"]):
        turns[row["family"]] += 1
        if row["kind"] != "other" and row["environment"]["commit"] == commit:
            places[row["model"]] = row["kind"] == "hybrid" and turns[row["family"]] > 1, turns[row["family"]]
    return sorted(places, key=places.__getitem__)


def _start_worker() -> None:
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks all of torch


def main(pattern: str = "*", out: Path = RESULTS, jobs: int = 1, again: str = "") -> None:
    """Transform and audit each model that matches the pattern, such as 'timm:resnet*', without weights.

    With --again COMMIT, also those that were last measured at that commit.
    """
    rows = {row["model"]: row for row in record.read(out)} if out.exists() else {}
    new = [spec for spec in (*TARGETS, *catalogue.list_specs()) if spec not in rows]
    pending = [spec for spec in new + measured_at(list(rows.values()), again) if fnmatch(spec, pattern)]
    about = record.environment()
    with ProcessPoolExecutor(jobs, get_context("spawn"), _start_worker) as pool:
        for row in track(pool.map(measure, pending, map(rows.get, pending)), "Sweeping", total=len(pending)):
            rows[row["model"]] = row
            record.write(out, about, [rows[spec] for spec in sorted(rows)])


if __name__ == "__main__":
    typer.run(main)
