"""`branchify calibrate`."""

import json
import sys
import warnings
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import nn

from branchify.cli.model_files import own_layers, refuse_checkpoints, refuse_onnx
from branchify.cli.parsing import DATA_HELP, LABEL_COLUMN_HELP
from branchify.core.info import ModelInfo
from branchify.decide.calibrate import calibrate as fit_predictor
from branchify.decide.calibrate import require_enough
from branchify.errors import BranchifyError
from branchify.files.run_files import RunFiles, model_file_of
from branchify.files.saving import load, save
from branchify.nn.predictor import Predictor
from branchify.workflows.validation_data import ValidationData, validation_data


def calibrate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or a saved model.")],
    data: Annotated[str, typer.Option(metavar="DIR", help=DATA_HELP)],
    split: Annotated[str | None, typer.Option(help="val or test.", show_default="val, else all")] = None,
    risk: Annotated[float, typer.Option(help="The most errors among accepted images, as a share.")] = 0.05,
    coverage: Annotated[float, typer.Option(help="How often the set must hold the true class.")] = 0.9,
    per_class: Annotated[bool, typer.Option("--per-class", help="Keep the coverage in each class.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The predictor.", show_default="in the run's folder")
    ] = None,
    label_column: Annotated[list[str] | None, typer.Option(help=LABEL_COLUMN_HELP)] = None,
    batch_size: Annotated[int, typer.Option(help="Images at a time.")] = 64,
    model: Annotated[str | None, typer.Option(help="package.module:factory, for layers of your own.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Fit the thresholds that say when to trust a model, and save them with it."""
    refuse_checkpoints(run)
    refuse_onnx(run)
    file = model_file_of(run)
    with redirect_stdout(sys.stderr):
        source = own_layers(model)
        out = _destination(run, file, out, source)
        network = load(file, source)
        validation = validation_data(network, data, split, label_column)
        _check_data(validation, risk, coverage)
        network.to("cuda" if torch.cuda.is_available() else "cpu")
        batches = validation.batches(batch_size)
        predictor = fit_predictor(network, batches, risk, coverage, per_class=per_class)
    save(predictor, out)

    figures = ModelInfo.of(predictor).calibration or {}
    if as_json:
        print(
            json.dumps({"model": str(file), "out": str(out), "split": validation.split} | figures, indent=2)
        )
    else:
        _print_promises(out, figures)


def _destination(run: Path, model_file: Path, out: Path | None, source: nn.Module | None) -> Path:
    if out is None:
        if not run.is_dir():
            raise BranchifyError(f"{run} is a file, so say where the predictor goes: --out FILE.safetensors.")
        return RunFiles(run).predictor_file
    if out.suffix.lower() != ".safetensors" or not out.parent.is_dir():
        raise BranchifyError(f"{out} must end in .safetensors, in a folder that exists.")
    folder = RunFiles(out.parent)
    # A run's folder stands for its predictor, so that must be made from one of the run's own models.
    speaks_for_a_run = folder.settings_file.exists() and out == folder.predictor_file
    if speaks_for_a_run and not out.parent.samefile(model_file.parent):
        raise BranchifyError(f"{out} would stand for the run in {out.parent}. Choose another name.")
    may_be_replaced = speaks_for_a_run or not out.exists() or _is_predictor(out, source)
    if not may_be_replaced or (out.exists() and out.samefile(model_file)):
        raise BranchifyError(f"{out} would replace a model. Choose another name.")
    return out


def _is_predictor(file: Path, source: nn.Module | None) -> bool:
    with suppress(BranchifyError):
        return isinstance(load(file, source), Predictor)
    return False


def _check_data(validation: ValidationData, risk: float, coverage: float) -> None:
    """Before any image is read. The task comes first, since more data would not mend it."""
    dataset = validation.dataset
    has_several_tags = dataset.task.kind == "multilabel" and len(dataset.classes) > 1
    if dataset.has_masks or dataset.task.kind == "regression" or has_several_tags:
        raise BranchifyError(
            "calibrate handles one class for each image: not masks, tags or numbers. "
            "For those, predict gives each image a measure of doubt, and evaluate shows how good it is."
        )
    require_enough(len(validation.images), risk, coverage)
    if absent := validation.absent_classes():
        warnings.warn(
            f"None of these images is of {', '.join(absent[:5])}{', ...' * (len(absent) > 5)}. "
            "The promises hold for this mix of classes, and say nothing about those that it lacks.",
            stacklevel=2,
        )


def _print_promises(out: Path, figures: dict[str, Any]) -> None:
    within = " in each class" if figures["per_class"] else ""
    print(f"Wrote {out}, from {figures['inputs']:,} images. The temperature is {figures['temperature']:.2f}.")
    print(
        f"It accepts {figures['accepted']:.0%} of them. With 95% confidence, "
        f"at most {100 * figures['risk']:g}% of what it accepts is wrong."
    )
    print(
        f"Its sets have {figures['set_size']:.1f} classes on average, "
        f"and hold the true one for {100 * figures['coverage']:g}% of images{within}."
    )
    print("Both promises are for new images from the same source.")
