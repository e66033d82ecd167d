"""`branchify train`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from branchify.cli import flags
from branchify.cli.flags import MODEL_HELP, numbers, option, switch
from branchify.cli.output import print_json, print_text, with_flags

if TYPE_CHECKING:
    from branchify.workflows.train.result import TrainingResult

_start, _shape, _recipe, _cycles, _run = (
    partial(option, panel) for panel in ("Checkpoint", "Transform", "Recipe", "Snapshots", "Run")
)
_PRESET = "the recipe's"


def train(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)] = None,
    *,
    data: flags.Data,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder for this run.")],
    pretrained: Annotated[bool, switch("Start from the library's weights.", "--pretrained")] = False,
    compare: Annotated[bool, switch("Train the plain model too, and say which to use.", "--compare")] = False,
    resume: Annotated[bool, switch("Go on with the run in RUN.", "--resume")] = False,
    overwrite: Annotated[bool, switch("Replace the run in RUN, once this one ends.", "--overwrite")] = False,
    as_json: flags.Json = False,
    checkpoint: Annotated[Path | None, _start("Start from this file or run.", "none", metavar="FILE")] = None,
    ema: Annotated[bool | None, switch("Its averaged weights, if it has any.", panel="Checkpoint")] = None,
    key: Annotated[str | None, _start("Where the weights are in it.", "found")] = None,
    unseen: Annotated[bool, switch("It has seen none of the data.", "--unseen", panel="Checkpoint")] = False,
    class_order: flags.ClassOrder = None,
    task: flags.Task = None,
    label_columns: flags.LabelColumns = None,
    images: flags.Images = None,
    masks: flags.Masks = None,
    ignore_index: flags.IgnoreIndex = None,
    input_size: flags.InputSize = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    crop_pct: flags.CropPct = None,
    crop_mode: flags.CropMode = None,
    interpolation: flags.Interpolation = None,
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
    flip: Annotated[bool, switch("Mirror images at random.", panel="Recipe")] = True,
    balance: Annotated[str | None, _recipe("For rare classes: weights or sampling.", "none")] = None,
    snapshots: Annotated[int, _cycles("Train in K cycles, and stack their ends.", "none", metavar="K")] = 0,
    snapshot_mid: Annotated[
        bool, switch("Also at each mid rate.", "--snapshot-mid", panel="Snapshots")
    ] = False,
    snapshot_offset: Annotated[int, _cycles("Steps after each minimum.", "0")] = 0,
    snapshot_window: Annotated[int, _cycles("The best within so many steps either side.", "0")] = 0,
    seed: Annotated[int, _run("Of weights, order and augmentation.", "0")] = 0,
    validate_every: Annotated[int, _run("Epochs between validations.", "1")] = 1,
    patience: Annotated[int | None, _run("Stop after so many epochs with no gain.", "never")] = None,
    devices: Annotated[int, _run("GPUs, or else CPU processes, on each machine.", "1")] = 1,
    nodes: Annotated[int, _run("Machines.", "1")] = 1,
    workers: Annotated[
        int | None, _run("That decode images, for each process.", "by files and cores")
    ] = None,
    precision: Annotated[str, _run("32-true, bf16-mixed or 16-mixed.", "mixed on a GPU")] = "auto",
) -> None:
    """Branch a model and train it on labelled images."""
    from branchify.workflows.stack.options import StackOptions
    from branchify.workflows.stack.stack import stack_saved
    from branchify.workflows.train.train import train as run_training
    from branchify.zoo.by_name import is_file, is_library_name

    keywords: dict[str, Any] = {
        "pretrained": pretrained,
        "checkpoint": checkpoint,
        "ema": ema,
        "key": key,
        "class_order": class_order,
        "unseen": unseen,
        "task": task,
        "label_columns": label_columns,
        "images": images,
        "masks": masks,
        "ignore_index": ignore_index,
        "n": n,
        "split": split,
        "init": init,
        "head": head,
        "recipe": recipe,
        "epochs": epochs,
        "batch_size": batch_size,
        "lr": lr,
        "warmup": warmup,
        "trunk_lr_factor": trunk_lr_factor,
        "weight_decay": weight_decay,
        "alpha": alpha,
        "alpha_ramp": alpha_ramp,
        "temperature": temperature,
        "label_smoothing": label_smoothing,
        "mix": mix,
        "flip": flip,
        "balance": balance,
        "compare": compare,
        "snapshots": snapshots,
        "snapshot_mid": snapshot_mid,
        "snapshot_offset": snapshot_offset,
        "snapshot_window": snapshot_window,
        "seed": seed,
        "validate_every": validate_every,
        "patience": patience,
        "resume": resume,
        "overwrite": overwrite,
        "devices": devices,
        "nodes": nodes,
        "workers": workers,
        "precision": precision,
        "groups": numbers("--groups", groups, "1,2,3"),
        **flags.preprocessing(input_size, mean, std, crop_pct, crop_mode, interpolation),
    }
    with redirect_stdout(sys.stderr):
        result = run_training(model, data, out, **keywords)
    if not result.is_first_process:
        return
    document = result.to_dict()
    if not as_json:
        print_text(_in_words(result, document, out))
    if snapshots:
        factory = model if model and not is_library_name(model) and not is_file(model) else None
        with redirect_stdout(sys.stderr):
            stacked = stack_saved(str(out), [], StackOptions(source=factory))
        document["stack"] = stacked.document
        if not as_json:
            print_text(f"\n{stacked.text}")
    if as_json:
        print_json(document)


def _in_words(result: "TrainingResult", document: dict[str, Any], out: Path) -> str:
    from branchify.report import tables
    from branchify.report.summary import why_nothing_is_accepted
    from branchify.workflows.train.messages import title_of
    from branchify.workflows.train.run_folder import RunFolder

    run, promise = RunFolder(out), document["calibration"]
    own_title = "ensemble" if "plain" in document else title_of(result.model)
    titles = {"ensemble": own_title, "plain": "plain"}
    scores = tables.scores({title: document[key] for key, title in titles.items() if key in document})
    lines = [str(scores), "", *filter(None, [result.verdict]), f"Saved {run.model_file}"]
    if result.best_epoch is not None:
        best = f"epoch {result.best_epoch}" if result.best_epoch else "the start"
        lines.append(f"Saved {run.best_file}: {best}, the best on validation")
        if result.fell_behind:
            lines.append(
                f"The last epoch was worse than the start, so the result is {best}. Try a lower --lr."
            )
    if promise is None:
        lines.append(f"Not calibrated. {with_flags(result.why_not_calibrated or '')}")
    else:
        at_risk = f" at a risk of {promise['risk']:.0%}" if promise["risk"] else ""
        lines.append(
            f"Saved {run.predictor_file}: it accepts {promise['accepted']:.0%} of the images{at_risk}"
        )
        if not promise["accepted"]:
            lines.append(f"{why_nothing_is_accepted(promise)} Add images, or run branchify calibrate --risk.")
    if advice := result.recommendation:
        path = run.path if advice.choice == "ensemble" else run.plain.path
        lines += [f"Saved {run.comparison_file}: the two models side by side", "", advice.sentence(path)]
    return "\n".join(lines)
