"""`branchify audit`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from branchify._utils.checks import check_choice, check_tolerance
from branchify.cli import transform_flags as flags
from branchify.cli.parsing import MODEL_HELP
from branchify.cli.status import BAD_INPUT, CHECK_FAILED, print_error
from branchify.cost import render
from branchify.cost.audit import audit as audit_models
from branchify.cost.audit import audit_against_plan
from branchify.cost.report import Report
from branchify.engines.accelerate import ENGINES
from branchify.errors import BranchifyError
from branchify.nn.ensemble import Ensemble
from branchify.rewrite.transform import transform
from branchify.zoo.by_name import build_for_counting, build_for_timing, expand


def audit(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help=f"{MODEL_HELP} A name may be a quoted pattern, such as 'resnet*'.",
        ),
    ],
    n: flags.N = None,
    groups: flags.Groups = None,
    split: flags.Split = None,
    shared_groups: flags.SharedGroups = None,
    input_size: flags.InputSize = None,
    widths: flags.Widths = None,
    engine: Annotated[
        str | None,
        flags.transform_option("What --widths latency times in: torch, onnxruntime or openvino.", "auto"),
    ] = None,
    head: flags.Head = None,
    init: Annotated[
        str | None, flags.transform_option("fresh or inherit. It changes no cost.", "fresh")
    ] = None,
    seed: Annotated[
        int | None, flags.transform_option("Seed of new weights. It changes no cost.", "none")
    ] = None,
    tolerance: Annotated[float, typer.Option(help="Relative gap allowed in parameters and in MACs.")] = 0.02,
    num_classes: flags.NumClasses = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
) -> None:
    """Branch each model, and check that parameters and MACs match the source's.

    Exit status: 0 within the tolerance, 1 outside it, 2 bad input.
    """
    options = flags.transform_options(locals())
    if engine is not None:
        options["engine"] = check_choice("--engine", engine, ENGINES)
    if init == "fit":
        raise BranchifyError(
            "--init fit needs data. Run `branchify train --checkpoint FILE --epochs 0` and audit its model."
        )
    if as_json and markdown:
        raise BranchifyError("Choose one of --json and --markdown.")
    check_tolerance(tolerance)

    matches = {model: expand(model) for model in models}
    specs = list(dict.fromkeys(spec for model, found in matches.items() for spec in found or [model]))
    # What a user's model prints must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        results = {spec: _try_audit(spec, num_classes, tolerance, options) for spec in _with_progress(specs)}
    _print(results, several=len(models) > 1 or any(matches.values()), as_json=as_json, markdown=markdown)
    if any(isinstance(result, BranchifyError) for result in results.values()):
        raise typer.Exit(BAD_INPUT)
    if not all(isinstance(result, Report) and result.ok for result in results.values()):
        raise typer.Exit(CHECK_FAILED)


def _with_progress(specs: list[str]) -> Any:
    console = Console(stderr=True)
    return track(
        specs, "Auditing", console=console, transient=True, disable=len(specs) < 2 or not console.is_terminal
    )


def _try_audit(
    spec: str, num_classes: int | None, tolerance: float, options: dict[str, Any]
) -> Report | BranchifyError:
    try:
        channels = options.get("input_size", [None])[0]
        is_timed = options.get("widths") == "latency"
        model = (build_for_timing if is_timed else build_for_counting)(spec, num_classes, channels)
        if not isinstance(model, Ensemble):
            return audit_models(model, transform(model, **options, tolerance=tolerance), tolerance=tolerance)
        flags.refuse_for_an_ensemble(options, "audited")
        return audit_against_plan(model, tolerance)
    except BranchifyError as error:
        print_error(str(error) if spec in str(error) else f"{spec}: {error}")
        return error


def _print(
    results: dict[str, Report | BranchifyError], *, several: bool, as_json: bool, markdown: bool
) -> None:
    reports = {spec: result if isinstance(result, Report) else None for spec, result in results.items()}
    spec, report = next(iter(reports.items()))
    if not several and report is None:
        return
    if as_json:
        documents = [
            {"model": name}
            | (result.to_dict() if isinstance(result, Report) else {"ok": False, "error": str(result)})
            for name, result in results.items()
        ]
        print(json.dumps(documents if several else documents[0], indent=2))
        return
    sheet = render.summary_sheet(reports) if several or report is None else render.sheet(report, spec)
    if markdown:
        print(sheet.markdown())
    else:
        Console(width=None if sys.stdout.isatty() else 110).print(sheet)
