"""`branchify train`."""

import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from branchify._utils.checks import check_path
from branchify.cli import flags
from branchify.cli.flags import DATA_HELP, MODEL_HELP, numbers, option
from branchify.cli.output import print_text
from branchify.errors import BranchifyError

_start, _data, _shape, _recipe, _cycles, _run = (
    partial(option, panel) for panel in ("Checkpoint", "Data", "Transform", "Recipe", "Snapshots", "Run")
)
_PRESET = "the recipe's"


def train(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)] = None,
    *,
    data: Annotated[str, typer.Option(metavar="DIR", help=DATA_HELP)],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder for this run.")],
    pretrained: Annotated[bool, typer.Option("--pretrained", help="Start from trained weights.")] = False,
    compare: Annotated[bool, typer.Option("--compare", help="Train the plain model too.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in RUN.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in RUN.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    checkpoint: Annotated[Path | None, _start("Start from this file or run.", "none", metavar="FILE")] = None,
    ema: Annotated[bool | None, _start("Take its averaged weights.", "if it has them")] = None,
    key: Annotated[str | None, _start("Where the weights are in it.", "found")] = None,
    class_order: Annotated[str | None, _start("torchvision's or timm's numbering.", "torchvision")] = None,
    task: Annotated[str | None, _data("multiclass, multilabel or regression.", "by labels")] = None,
    label_columns: Annotated[
        list[str] | None, _data("A CSV's column of labels. Repeat it for several.", "found", "--label-column")
    ] = None,
    input_size: Annotated[str | None, _data("Images are scaled to it.", "by data", metavar="C,H,W")] = None,
    mean: Annotated[
        str | None, _data("Of pixels from 0 to 1.", "the model's or the data's", metavar="R,G,B")
    ] = None,
    std: Annotated[
        str | None, _data("Of pixels from 0 to 1.", "the model's or the data's", metavar="R,G,B")
    ] = None,
    crop_pct: Annotated[float | None, _data("The share of each side that is kept.", "the model's")] = None,
    n: Annotated[int | None, _shape("Number of branches.", "3", "--n", "-n")] = None,
    groups: Annotated[str | None, _shape("Each branch's groups.", "1 to n", metavar="1,2,3")] = None,
    split: Annotated[str | None, _shape("Module where branches start.", "by weights")] = None,
    init: Annotated[str | None, _shape("fresh, inherit or fit.", "by weights")] = None,
    head: Annotated[str | None, _shape("mean, linear or attention.", "mean")] = None,
    recipe: Annotated[
        str | None, _recipe("cifar, imagenet, strong, adamw or finetune.", "by weights and data")
    ] = None,
    epochs: Annotated[
        int | None, _recipe("Passes over the data. 0 only converts and scores.", _PRESET)
    ] = None,
    batch_size: Annotated[int | None, _recipe("Over all devices together.", _PRESET)] = None,
    lr: Annotated[float | None, _recipe("The highest learning rate.", _PRESET)] = None,
    warmup: Annotated[float | None, _recipe("Share of the run over which the rate rises.", _PRESET)] = None,
    trunk_lr_factor: Annotated[float | None, _recipe("The trunk's rate over the branches'.", _PRESET)] = None,
    weight_decay: Annotated[float | None, _recipe("On every parameter.", _PRESET)] = None,
    alpha: Annotated[float | None, _recipe("Weight of self-distillation.", _PRESET)] = None,
    alpha_ramp: Annotated[float | None, _recipe("Share of the run over which alpha rises.", _PRESET)] = None,
    temperature: Annotated[float | None, _recipe("Of self-distillation.", _PRESET)] = None,
    label_smoothing: Annotated[float | None, _recipe("From 0 to 1.", _PRESET)] = None,
    mix: Annotated[str | None, _recipe("none, cutmix, mixup or both.", _PRESET)] = None,
    flip: Annotated[bool, _recipe("Mirror images at random.", "flip")] = True,
    balance: Annotated[str | None, _recipe("For rare classes: weights or sampling.", "none")] = None,
    snapshots: Annotated[int, _cycles("Train in K cycles, and stack their ends.", "none", metavar="K")] = 0,
    snapshot_mid: Annotated[bool, _cycles("Also one at each mid rate.", "no", "--snapshot-mid")] = False,
    snapshot_offset: Annotated[int, _cycles("Steps after each minimum.", "0")] = 0,
    snapshot_window: Annotated[int, _cycles("The best within so many steps either side.", "0")] = 0,
    seed: Annotated[int, _run("Of weights, order and augmentation.", "0")] = 0,
    validate_every: Annotated[int, _run("Epochs between validations.", "1")] = 1,
    patience: Annotated[int | None, _run("Stop after so many epochs with no gain.", "never")] = None,
    devices: Annotated[int, _run("GPUs, or else CPU processes, on each machine.", "1")] = 1,
    nodes: Annotated[int, _run("Machines.", "1")] = 1,
    precision: Annotated[str, _run("32-true, bf16-mixed or 16-mixed.", "mixed on a GPU")] = "auto",
) -> None:
    """Branch a model and train it on labelled images."""
    # Every flag but one is an argument of the function, under the same name.
    arguments: dict[str, Any] = {name: value for name, value in locals().items() if name != "as_json"}
    from branchify.core.info import ModelInfo
    from branchify.files.origins import Origin, origin_of
    from branchify.files.run_files import RunFiles
    from branchify.workflows.stack.stack_files import StackOptions, stack_files
    from branchify.workflows.train.source import is_saved
    from branchify.workflows.train.train import train as run_training
    from branchify.zoo.by_name import is_library_name

    if model and origin_of(model) is Origin.CHECKPOINT:
        raise BranchifyError(f"{model} has weights alone. Write: branchify train MODEL --checkpoint {model}")
    arguments["model"] = model or _model_in(checkpoint)
    arguments["groups"] = numbers("--groups", groups, "1,2,3")
    stated = flags.preprocessing(input_size, mean, std, crop_pct, None, None)
    arguments |= {name: stated[name] for name in ("input_size", "mean", "std")}
    with redirect_stdout(sys.stderr):
        result = run_training(**arguments)
    if not result.is_first_process:
        return
    run = RunFiles(check_path(out))
    calibration = None if result.predictor is None else ModelInfo.of(result.predictor).calibration
    if not as_json:
        _print_summary(result, run, calibration)
    document = _document(result, calibration)
    if snapshots:
        own_source = model if model and not is_library_name(model) and not is_saved(model) else None
        with redirect_stdout(sys.stderr):
            stacked = stack_files(str(run.path), [], StackOptions(source=own_source))
        document["stack"] = stacked.document
        if not as_json:
            print("", stacked.text, sep="\n")
    if as_json:
        print(json.dumps(document, indent=2))


def _model_in(checkpoint: Path | None) -> str:
    from branchify.files.run_files import SNAPSHOTS
    from branchify.workflows.train.source import checkpoint_file, holds_model

    if checkpoint is None:
        raise BranchifyError(f"Give a MODEL. {MODEL_HELP}")
    file = checkpoint_file(checkpoint)
    if not holds_model(file) and file.parent.name != SNAPSHOTS:
        raise BranchifyError(
            f"{file} has weights alone. Give their MODEL too, as in: branchify train resnet18."
        )
    return str(file.absolute())


def _evaluations(result: Any) -> dict[str, Any]:
    plain = {"plain": result.plain_evaluation} if result.plain_evaluation else {}
    return {"ensemble": result.evaluation} | plain


def _document(result: Any, calibration: dict[str, Any] | None) -> dict[str, Any]:
    comparison = result.comparison
    return {title: evaluation.to_dict() for title, evaluation in _evaluations(result).items()} | {
        "verdict": result.verdict,
        "comparison": comparison and comparison.to_dict(),
        "best_epoch": result.best_epoch,
        "calibration": calibration,
    }


def _print_summary(result: Any, run: Any, calibration: dict[str, Any] | None) -> None:
    from branchify.report import tables

    print_text(str(tables.scores({title: each.to_dict() for title, each in _evaluations(result).items()})))
    print()
    if verdict := result.verdict:
        print(verdict)
    print(f"Saved {run.model_file}")
    if result.best_epoch is not None:
        print(f"Saved {run.best_file}: epoch {result.best_epoch}, the best on validation")
    if calibration is None:
        print(f"Not calibrated. {result.why_not_calibrated}")
    else:
        at_risk = f" at a risk of {calibration['risk']:.0%}" if calibration["risk"] else ""
        print(f"Saved {run.predictor_file}: it accepts {calibration['accepted']:.0%} of the images{at_risk}")
        if not calibration["accepted"]:
            print("Add validation images, or allow more errors with branchify calibrate --risk.")
