"""Does every CNN in timm and torchvision reach parity? Resumes from its output; delete that to start anew."""

from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from multiprocessing import get_context
from pathlib import Path

import torch
import typer
from rich.progress import track

import branchify
from benchmarks import catalogue, record

RESULTS = record.RESULTS / "zoo.json"
MOST_PARAMS = 200_000_000  # for checks with real weights, gradients and an optimiser


def smallest_of_each_family(kind: str) -> list[str]:
    """Among the models that the recorded sweep branched, in each library."""
    working = [row for row in record.read(RESULTS) if row["kind"] == kind and "split" in row]
    by_size = sorted((row for row in working if row["params"] <= MOST_PARAMS), key=lambda row: -row["params"])
    return sorted({(row["model"].split(":")[0], row["family"]): row["model"] for row in by_size}.values())


def measure(spec: str) -> record.Row:
    torch.set_num_threads(1)
    model = catalogue.build_weightless(spec)
    row = {
        "model": spec,
        "family": catalogue.family(spec),
        "kind": catalogue.kind(model),
        "params": sum(parameter.numel() for parameter in model.parameters()),
    }
    if row["kind"] == "other":
        return row
    try:
        ensemble = branchify.transform(model, n=3, groups=(1, 2, 3))
        report = branchify.audit(model, ensemble)
    except branchify.BranchifyError as error:
        return row | {"refused": str(error)}
    plan = ensemble.plan
    costs = torch.tensor([(part.cost.params, part.cost.macs) for part in plan.branches], dtype=torch.float64)
    row |= {
        "split": plan.split,
        "params_ratio": round(report.params_ratio, 5),
        "macs_ratio": round(report.macs_ratio, 5),
        "share_gap": round((costs / costs.mean(0) - 1).abs().max().item(), 3),
        "trunk_macs": round(plan.trunk.cost.macs / plan.source.macs, 3),
    }
    if row["kind"] == "cnn":
        paper = branchify.transform(model, n=3, groups=(1, 2, 3), widths="paper").plan
        row["paper_params_ratio"] = round(paper.ensemble.params / paper.source.params, 3)
        row["paper_macs_ratio"] = round(paper.ensemble.macs / paper.source.macs, 3)
    return row


def main(pattern: str = "*", out: Path = RESULTS, jobs: int = 1) -> None:
    """Transform and audit each model that matches the pattern, such as 'timm:resnet*', without weights."""
    rows = {row["model"]: row for row in record.read(out)} if out.exists() else {}
    pending = [spec for spec in catalogue.list_specs() if fnmatch(spec, pattern) and spec not in rows]
    about = record.environment()
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        for row in track(pool.map(measure, pending), "Sweeping", total=len(pending)):
            rows[row["model"]] = row
            record.write(out, about, [rows[spec] for spec in sorted(rows)])


if __name__ == "__main__":
    typer.run(main)
