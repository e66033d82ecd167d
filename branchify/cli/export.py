"""`branchify export`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from torch import nn

from branchify._utils.introspect import format_size
from branchify.cli.model_files import own_layers, refuse_checkpoints, refuse_onnx
from branchify.cli.parsing import LABEL_COLUMN_HELP, numbers
from branchify.core.info import ModelInfo
from branchify.decide.exit_thresholds import early_exit as fit_early_exit
from branchify.engines.export import check_destination, int8_change_of
from branchify.engines.export import export as export_model
from branchify.engines.interface import input_size_of
from branchify.errors import BranchifyError
from branchify.files.run_files import RunFiles, model_file_of
from branchify.files.saving import load
from branchify.nn.early_exit import EarlyExit
from branchify.nn.predictor import Predictor
from branchify.workflows.validation_data import validation_data


def export(
    run: Annotated[Path, typer.Argument(metavar="FILE_OR_RUN", help="A saved model, or a run's folder.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Ends in .onnx or .pt2.")],
    members: Annotated[bool, typer.Option("--members", help="Also output each branch's logits.")] = False,
    calibrated: Annotated[
        bool, typer.Option("--calibrated", help="Write the run's predictor, with its decisions as outputs.")
    ] = False,
    early_exit: Annotated[
        bool, typer.Option("--early-exit", help="Run later branches only on inputs in doubt. Needs --data.")
    ] = False,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantize, and report the change in accuracy. Needs --data.")
    ] = False,
    data: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Labelled images whose val split fits --early-exit or --int8."),
    ] = None,
    label_column: Annotated[list[str] | None, typer.Option(help=LABEL_COLUMN_HELP)] = None,
    max_drop: Annotated[float, typer.Option(help="The accuracy that early exit may lose.")] = 0.002,
    input_size: Annotated[
        str | None, typer.Option(metavar="C,H,W", help="Of one input.", show_default="the model's own")
    ] = None,
    model: Annotated[str | None, typer.Option(help="package.module:factory, for layers of your own.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Write a model for ONNX Runtime or torch.export, with any batch size, and check the file."""
    refuse_checkpoints(run)
    refuse_onnx(run)
    size = numbers("--input-size", input_size, "3,224,224")
    if int8:
        _check_int8_flags(data, early_exit or calibrated)
    else:
        _check_early_exit_flags(early_exit, data, calibrated, members)
    file = _predictor_file(run) if calibrated else model_file_of(run)
    out = check_destination(out)
    with redirect_stdout(sys.stderr):
        source = own_layers(model)
        network = load(file, source)
        _check_flags_for_thresholds(network, early_exit, members, size)
        validation = validation_data(network, data, label_columns=label_column) if data else None
        if validation and early_exit:
            network = fit_early_exit(network, validation.batches(), max_drop)
        shape = size or input_size_of(network)
        batches = validation.batches(shuffled=True) if validation and int8 else None
        error = export_model(network, out, members=members, input_size=shape, int8=batches)
    change = int8_change_of(out) if int8 else None
    fitted = network.fitted if isinstance(network, EarlyExit) else None
    if as_json:
        document: dict[str, Any] = {"model": str(file), "out": str(out), "input_size": shape, "error": error}
        document |= {"int8": asdict(change)} if change else {}
        print(json.dumps(document | ({"early_exit": fitted} if fitted else {}), indent=2))
    else:
        print(f"Wrote {out} for inputs of {format_size(shape)}.")
        print(
            change or f"At batches of 1 and 3 it matches its model within {error:.1e} of the largest output."
        )
        if fitted:
            _print_early_exit(fitted)
    if not (calibrated or early_exit or int8) and RunFiles(run).predictor_file.exists():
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


def _check_int8_flags(data: str | None, has_thresholds: bool) -> None:
    if not data:
        raise BranchifyError("--int8 needs --data: its images set the ranges, and measure the change.")
    if has_thresholds:
        raise BranchifyError(
            "Thresholds that were fitted in floating point would not hold with --int8. "
            "Use it without --calibrated and --early-exit."
        )


def _check_early_exit_flags(early_exit: bool, data: str | None, calibrated: bool, members: bool) -> None:
    if early_exit != bool(data):
        raise BranchifyError("--early-exit and --data go together: the labelled images set the thresholds.")
    if early_exit and members:
        raise BranchifyError("--early-exit skips members, so it cannot output them. Leave out --members.")
    if early_exit and calibrated:
        raise BranchifyError(
            "The run's predictor was calibrated without early exit, so its promises would not hold. "
            "In Python, pass the result of branchify.early_exit to calibrate, with other images."
        )


def _check_flags_for_thresholds(
    network: nn.Module, early_exit: bool, members: bool, size: tuple[int, ...] | None
) -> None:
    if members and isinstance(network, Predictor):
        raise BranchifyError(
            "A calibrated file outputs decisions. Leave out --members, or export the model itself."
        )
    has_thresholds = early_exit or isinstance(network, Predictor | EarlyExit)
    fitted_at = ModelInfo.of(network).preprocessing
    if has_thresholds and size and fitted_at and size != fitted_at.input_size:
        raise BranchifyError(
            f"The thresholds hold for inputs of {format_size(fitted_at.input_size)} alone. "
            "Leave out --input-size."
        )


def _print_early_exit(fitted: dict[str, Any]) -> None:
    print(
        f"On {fitted['inputs']:,} validation images, {fitted['exits'][0]:.0%} leave after one branch. "
        f"Accuracy is {fitted['accuracy']:.1%}, and {fitted['ensemble_accuracy']:.1%} with every branch."
    )
    print(
        f"MACs are {fitted['macs']:.2f}x the source's on average, and {fitted['worst_macs']:.2f}x at worst."
    )
