"""`branchify export`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from branchify._utils.introspect import format_size
from branchify.cli.parsing import numbers
from branchify.errors import BranchifyError
from branchify.inference.export import check_destination
from branchify.inference.export import export as export_model
from branchify.inference.interface import input_size_of
from branchify.models.spec import build_for_counting
from branchify.serialization.files import load
from branchify.serialization.run_files import RunFiles, model_file_of


def export(
    run: Annotated[Path, typer.Argument(metavar="FILE_OR_RUN", help="A saved model, or a run's folder.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Ends in .onnx or .pt2.")],
    members: Annotated[bool, typer.Option("--members", help="Also output each branch's logits.")] = False,
    calibrated: Annotated[
        bool, typer.Option("--calibrated", help="Write the run's predictor, with its decisions as outputs.")
    ] = False,
    input_size: Annotated[
        str | None, typer.Option(metavar="C,H,W", help="Of one input.", show_default="the model's own")
    ] = None,
    model: Annotated[str | None, typer.Option(help="package.module:factory, for layers of your own.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Write a model for ONNX Runtime or torch.export, with any batch size, and check the file."""
    size = numbers("--input-size", input_size, "3,224,224")
    file = _predictor_file(run) if calibrated else model_file_of(run)
    out = check_destination(out)
    with redirect_stdout(sys.stderr):
        source = build_for_counting(model, None, None) if model else None
        network = load(file, source)
        shape = size or input_size_of(network)
        error = export_model(network, out, members=members, input_size=shape)
    if as_json:
        print(
            json.dumps({"model": str(file), "out": str(out), "input_size": shape, "error": error}, indent=2)
        )
    else:
        print(f"Wrote {out} for inputs of {format_size(shape)}.")
        print(f"At batches of 1 and 3 it matches {file} within {error:.1e} of the largest output.")
    if not calibrated and RunFiles(run).predictor_file.exists():
        print(
            "This file gives logits. For the run's calibrated predictor (label, probs, confidence, accept, "
            "label_set, novelty), add --calibrated.",
            file=sys.stderr,
        )


def _predictor_file(run: Path) -> Path:
    if not (file := RunFiles(run).predictor_file).exists():
        raise BranchifyError(
            f"--calibrated needs a run's folder with a {file.name}, and {run} is none. "
            "Make one with branchify calibrate, or name a saved predictor and leave the flag out."
        )
    return file
