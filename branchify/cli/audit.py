"""`branchify audit`."""

import json
import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from branchify.cli.parsing import MODEL_HELP, numbers, option
from branchify.cli.status import BAD_INPUT, CHECK_FAILED, print_error
from branchify.cost import render
from branchify.cost.audit import audit as audit_models
from branchify.cost.audit import audit_against_plan
from branchify.cost.report import Report
from branchify.ensemble import Ensemble
from branchify.errors import BranchifyError
from branchify.limits import MAX_CLASSES, check_count
from branchify.models.spec import build_for_counting, expand
from branchify.rewrite.options import check_options
from branchify.rewrite.transform import transform

_transform_option = partial(option, "Transform")


def audit(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help=f"{MODEL_HELP} A name may be a quoted pattern, such as 'resnet*'.",
        ),
    ],
    n: Annotated[int | None, _transform_option("Number of branches.", "3", "--n", "-n")] = None,
    groups: Annotated[
        str | None, _transform_option("Each branch's groups.", "1 to n", metavar="1,2,3")
    ] = None,
    split: Annotated[str | None, _transform_option("Module where branches start.", "last two stages")] = None,
    shared_groups: Annotated[int | None, _transform_option("Groups in the trunk.", "1")] = None,
    input_size: Annotated[
        str | None, _transform_option("Size at which MACs are matched.", "the model's own", metavar="C,H,W")
    ] = None,
    widths: Annotated[str | None, _transform_option("parity or paper.", "parity")] = None,
    head: Annotated[str | None, _transform_option("mean, linear or attention.", "mean")] = None,
    init: Annotated[str | None, _transform_option("How branches start. It changes no cost.", "fresh")] = None,
    seed: Annotated[int | None, _transform_option("Seed of new weights. It changes no cost.", "none")] = None,
    tolerance: Annotated[float, typer.Option(help="Relative gap allowed in parameters and in MACs.")] = 0.02,
    num_classes: Annotated[int | None, typer.Option(help="Build the model with this many classes.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
) -> None:
    """Branch each model, and check that parameters and MACs match the source's.

    Exit status: 0 within the tolerance, 1 outside it, 2 bad input.
    """
    if as_json and markdown:
        raise BranchifyError("Choose one of --json and --markdown.")
    if num_classes is not None:
        check_count("--num-classes", num_classes, MAX_CLASSES)
    given = {
        "n": n,
        "groups": numbers("--groups", groups, "1,2,3"),
        "split": split,
        "shared_groups": shared_groups,
        "input_size": numbers("--input-size", input_size, "3,224,224"),
        "widths": widths,
        "head": head,
        "init": init,
        "seed": seed,
    }
    options = {name: value for name, value in given.items() if value is not None}
    check_options(**options, tolerance=tolerance)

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
        model = build_for_counting(spec, num_classes, options.get("input_size", [None])[0])
        if not isinstance(model, Ensemble):
            return audit_models(model, transform(model, **options, tolerance=tolerance), tolerance=tolerance)
        if options:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in options)
            raise BranchifyError(
                f"It is an ensemble already, and is audited as it was built. Leave out {flags}."
            )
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
