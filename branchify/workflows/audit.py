"""`branchify audit`: branch models by name, or open saved ones, and count them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.progress import track
from torch import nn

from branchify.core.answer import Answering, without_thresholds, wrong_kind
from branchify.core.info import ModelInfo, input_size_of
from branchify.cost.audit import audit, audit_against_plan
from branchify.cost.report import Report
from branchify.errors import BranchifyError
from branchify.nn.detector import Detector
from branchify.nn.ensemble import Ensemble
from branchify.workflows.transform import transform
from branchify.zoo.by_name import build_for_counting, build_for_timing


def audit_each(
    specs: Sequence[str], num_classes: int | None, tolerance: float, options: dict[str, Any]
) -> Iterator[tuple[str, Report | BranchifyError]]:
    """`options` are those of `transform`. One model's error does not stop the others."""
    console = Console(stderr=True)
    is_quiet = len(specs) < 2 or not console.is_terminal
    build = build_for_timing if options.get("widths") == "latency" else build_for_counting
    for spec in track(specs, "Auditing", console=console, transient=True, disable=is_quiet):
        try:
            model = build(spec, num_classes, options.get("input_size", [None])[0])
            yield spec, _audited(without_thresholds(model), tolerance, options)
        except BranchifyError as error:
            yield spec, error


def refuse_for_an_ensemble(options: Mapping[str, Any], done: str) -> None:
    if options:
        keywords = ", ".join(f"{name}=" for name in options)
        raise BranchifyError(
            f"It is an ensemble already, and is {done} as it was built. Leave out {keywords}."
        )


def _audited(model: nn.Module, tolerance: float, options: dict[str, Any]) -> Report:
    model = model.backbone if isinstance(model, Detector) else model  # which holds all its layers
    if isinstance(model, Ensemble):
        refuse_for_an_ensemble(options, "audited")
        return audit_against_plan(model, tolerance)
    if isinstance(model, Answering):
        raise wrong_kind(model, "audit", "It costs one network for each member: audit one of them.")
    recorded: dict[str, Any] = (
        {"input_size": input_size_of(model)} if ModelInfo.of(model).preprocessing else {}
    )
    ensemble = transform(model, **recorded | options, tolerance=tolerance)
    return audit(model, ensemble, tolerance=tolerance)
