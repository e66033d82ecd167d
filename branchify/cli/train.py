"""`branchify train`."""

import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from branchify.cli.parsing import DATA_HELP, MODEL_HELP, numbers, option
from branchify.cli.scores import print_scores
from branchify.models.spec import is_library_name
from branchify.training.stack_files import StackOptions, stack_files
from branchify.training.train import train as run_training

_shape, _recipe, _cycles, _run = (
    partial(option, panel) for panel in ("Transform", "Recipe", "Snapshots", "Run")
)
_PRESET = "the recipe's"


def train(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    data: Annotated[str, typer.Option(metavar="DIR", help=DATA_HELP)],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder for this run.")],
    pretrained: Annotated[bool, typer.Option("--pretrained", help="Start from trained weights.")] = False,
    compare: Annotated[bool, typer.Option("--compare", help="Train the plain model too.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in RUN.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in RUN.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    input_size: Annotated[str | None, _shape("Images are scaled to it.", "by data", metavar="C,H,W")] = None,
    n: Annotated[int | None, _shape("Number of branches.", "3", "--n", "-n")] = None,
    groups: Annotated[str | None, _shape("Each branch's groups.", "1 to n", metavar="1,2,3")] = None,
    split: Annotated[str | None, _shape("Module where branches start.", "last two stages")] = None,
    init: Annotated[str | None, _shape("fresh or inherit.", "inherit if pretrained")] = None,
    recipe: Annotated[str | None, _recipe("cifar, imagenet or finetune.", "by weights and size")] = None,
    epochs: Annotated[int | None, _recipe("Passes over the data.", _PRESET)] = None,
    batch_size: Annotated[int | None, _recipe("Over all devices together.", _PRESET)] = None,
    lr: Annotated[float | None, _recipe("The highest learning rate.", _PRESET)] = None,
    trunk_lr_factor: Annotated[float | None, _recipe("The trunk's rate over the branches'.", _PRESET)] = None,
    weight_decay: Annotated[float | None, _recipe("On every parameter.", _PRESET)] = None,
    alpha: Annotated[float | None, _recipe("Weight of self-distillation.", _PRESET)] = None,
    alpha_ramp: Annotated[float | None, _recipe("Share of the run over which alpha rises.", _PRESET)] = None,
    temperature: Annotated[float | None, _recipe("Of self-distillation.", _PRESET)] = None,
    label_smoothing: Annotated[float | None, _recipe("From 0 to 1.", _PRESET)] = None,
    mix: Annotated[str | None, _recipe("none, cutmix, mixup or both.", _PRESET)] = None,
    flip: Annotated[bool, _recipe("Mirror images at random.", "flip")] = True,
    snapshots: Annotated[int, _cycles("Train in K cycles, and stack their ends.", "none", metavar="K")] = 0,
    snapshot_mid: Annotated[bool, _cycles("Also one at each mid rate.", "no", "--snapshot-mid")] = False,
    snapshot_offset: Annotated[int, _cycles("Steps after each minimum.", "0")] = 0,
    snapshot_window: Annotated[int, _cycles("The best within so many steps either side.", "0")] = 0,
    seed: Annotated[int, _run("Of weights, order and augmentation.", "0")] = 0,
    validate_every: Annotated[int, _run("Epochs between validations.", "1")] = 1,
    devices: Annotated[int, _run("GPUs, or else CPU processes, on each machine.", "1")] = 1,
    nodes: Annotated[int, _run("Machines.", "1")] = 1,
    precision: Annotated[str, _run("32-true, bf16-mixed or 16-mixed.", "mixed on a GPU")] = "auto",
) -> None:
    """Branch a model and train it on a folder of images."""
    # Every flag but one is an argument of the function, under the same name.
    arguments: dict[str, Any] = {name: value for name, value in locals().items() if name != "as_json"}
    arguments["groups"] = numbers("--groups", groups, "1,2,3")
    arguments["input_size"] = numbers("--input-size", input_size, "3,224,224")
    with redirect_stdout(sys.stderr):
        result = run_training(**arguments)
    if not result.is_first_process:
        return
    evaluations = {"ensemble": result.evaluation}
    evaluations |= {"plain": result.plain_evaluation} if result.plain_evaluation else {}
    if not as_json:
        print_scores(evaluations)
        print("", *filter(None, [result.verdict, f"Saved {out / 'model.safetensors'}"]), sep="\n")
    document = {title: evaluation.to_dict() for title, evaluation in evaluations.items()}
    if snapshots:
        with redirect_stdout(sys.stderr):
            stacked = stack_files(
                str(out), [], StackOptions(source=None if is_library_name(model) else model)
            )
        document["stack"] = stacked.document
        if not as_json:
            print("", stacked.text, sep="\n")
    if as_json:
        print(json.dumps(document | {"verdict": result.verdict}, indent=2))
