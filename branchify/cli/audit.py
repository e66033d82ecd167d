"""`branchify audit`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer
from rich.console import Console

from branchify._utils.checks import check_choice, check_tolerance
from branchify.cli import transform_flags as flags
from branchify.cli.flags import MODEL_HELP, Json, switch
from branchify.cli.output import BAD_INPUT, CHECK_FAILED, print_json, print_notice, print_text
from branchify.errors import BranchifyError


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
    tolerance: Annotated[float, typer.Option(help="Relative gap allowed in parameters and in MACs.")] = 0.02,
    num_classes: flags.NumClasses = None,
    as_json: Json = False,
    markdown: Annotated[bool, switch("Print Markdown.", "--markdown")] = False,
) -> None:
    """Branch each model, and check that parameters and MACs match the source's.

    Exit status: 0 within the tolerance, 1 outside it, 2 bad input.
    """
    from branchify.cost.report import Report
    from branchify.engines.accelerate import ENGINES
    from branchify.workflows.audit import audit_each
    from branchify.zoo.by_name import expand

    options = flags.transform_options(locals())
    if engine is not None:
        options["engine"] = check_choice("engine", engine, ENGINES)
    if as_json and markdown:
        raise BranchifyError("Choose one of --json and --markdown.")
    check_tolerance(tolerance)
    matches = {model: expand(model) for model in models}
    specs = list(dict.fromkeys(spec for model, found in matches.items() for spec in found or [model]))
    # What a user's model prints must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        results = dict(audit_each(specs, num_classes, tolerance, options))
    errors = {spec: error for spec, error in results.items() if isinstance(error, BranchifyError)}
    for spec, error in errors.items():
        print_notice("error", error if spec in str(error) else f"{spec}: {error}")
    if (several := len(models) > 1 or any(matches.values())) or not errors:
        _print(results, several=several, as_json=as_json, markdown=markdown)
    if errors:
        raise typer.Exit(BAD_INPUT)
    if not all(isinstance(result, Report) and result.ok for result in results.values()):
        raise typer.Exit(CHECK_FAILED)


def _print(results: dict[str, Any], *, several: bool, as_json: bool, markdown: bool) -> None:
    from branchify.cost import render

    reports = {
        spec: None if isinstance(result, BranchifyError) else result for spec, result in results.items()
    }
    if as_json:
        documents = [
            {"model": spec} | (report.to_dict() if report else {"ok": False, "error": str(results[spec])})
            for spec, report in reports.items()
        ]
        return print_json(documents if several else documents[0])
    spec, report = next(iter(reports.items()))
    sheet = render.summary_sheet(reports) if several or report is None else render.sheet(report, spec)
    if markdown:
        return print_text(sheet.markdown())
    return Console(width=None if sys.stdout.isatty() else 110).print(sheet)
