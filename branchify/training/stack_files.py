"""What `branchify stack` does: from checkpoint files and a folder of images to one saved model."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from branchify import stacking
from branchify._utils.atomic import write_atomically
from branchify._utils.checks import MAX_BATCH, check_choice, check_count
from branchify.errors import BranchifyError
from branchify.serialization.files import to_bytes
from branchify.stacking.checkpoints import Checkpoints
from branchify.stacking.comparison import check_name
from branchify.stacking.listing import RESULT_NOTE, is_result, list_files, training_order
from branchify.stacking.reading import common_loss, have_losses
from branchify.stacking.weighting import RULE_BY_LABEL
from branchify.training import stack_inputs as inputs
from branchify.training.run_folder import RunFolder


@dataclass(frozen=True)
class StackOptions:
    data: str | None = None
    out: Path | None = None
    pick: str = "best"
    overwrite: bool = False
    budget: int = 4
    by: str = "accuracy"
    losses: str | None = None
    ema: bool | None = None
    key: str | None = None
    num_classes: int | None = None
    source: str | None = None
    batch_size: int = 64
    class_order: str | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Stacked:
    text: str
    document: dict[str, Any]


def stack_files(spec: str, paths: list[Path], options: StackOptions) -> Stacked:
    """`spec` is a MODEL argument or a run's folder, which supplies whatever else is not given."""
    check_name(options.pick)
    check_count("--batch-size", options.batch_size, MAX_BATCH, least=2)
    check_choice("--class-order", options.class_order or "timm", ("torchvision", "timm"))
    run = RunFolder(Path(spec)) if RunFolder(Path(spec)).settings_file.exists() else None
    if not paths and run is None:
        raise BranchifyError(
            f"{spec} is not a run of branchify train. Give a MODEL, and then its checkpoints."
        )
    files = list_files(sorted(paths, key=training_order) or inputs.snapshots_of_run(run))  # type: ignore[arg-type]
    out = options.out or (run.stack_file if run and not paths else None)
    # A shell pattern matches earlier results too.
    files = [file for file in files if not is_result(file)] or files
    if out:
        _check_output(out, [*files, Path(spec)], options.overwrite)

    if run:
        model = inputs.model_of_run(run, options.source)
    else:
        model = inputs.model_like(spec, files[0], options.num_classes, options.ema, options.key)
    inputs.describe(model, options.preprocessing)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    data = options.data or (inputs.data_of_run(run) if run else None)
    result, stacked = _scored(model, files, data, options) if data else _unscored(model, files, options)
    if out is None:
        return Stacked(f"{stacked.text}\n\nNothing was saved. Pass --out FILE.", stacked.document)
    picked = stacked.document["picked"]
    write_atomically(out, to_bytes(result, notes={RESULT_NOTE: picked}))
    return Stacked(f"{stacked.text}\n\nSaved {picked} as {out}", stacked.document | {"out": str(out)})


def _check_output(out: Path, given: list[Path], overwrite: bool) -> None:
    if out.suffix.lower() != ".safetensors" or not out.parent.is_dir() or out.is_dir():
        raise BranchifyError(f"{out} must end in .safetensors, in a folder that exists.")
    if not out.exists():
        return
    if any(path.exists() and out.samefile(path) for path in given):
        raise BranchifyError(f"{out} is one of the inputs, which are never changed. Choose another name.")
    if not overwrite and not is_result(out):
        raise BranchifyError(f"{out} exists, and is not an earlier result. Pass --overwrite to replace it.")


def _scored(
    model: nn.Module, files: list[Path], data: str, options: StackOptions
) -> tuple[nn.Module, Stacked]:
    batches = inputs.open_batches(model, data, options.batch_size, options.class_order)
    settings = {name: getattr(options, name) for name in ("losses", "budget", "by", "ema", "key")}
    comparison = stacking.compare(model, files, **batches, **settings)  # type: ignore[arg-type]
    preprocessing = vars(model)["preprocessing"]
    document = comparison.to_dict() | {
        "picked": comparison[options.pick].name,
        "preprocessing": preprocessing,
    }
    shown = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in preprocessing.items())
    return comparison.build(options.pick), Stacked(f"Images: {shown}.\n{comparison}", document)


def _unscored(model: nn.Module, files: list[Path], options: StackOptions) -> tuple[nn.Module, Stacked]:
    """Without data, only the paper's rules on recorded losses can be applied."""
    with warnings.catch_warnings(action="ignore"):
        recorded = {c.path: c.losses for c in Checkpoints(model, options.ema, options.key).distinct(files)}
    files, found = list(recorded), list(recorded.values())
    usual = "temperature" if have_losses(found) else "equal"
    name = {"best": f"stack-{usual}", "1x": f"average-{usual}"}.get(options.pick, options.pick)
    kind, _, rule = name.partition("-")
    is_tuned = (options.budget, options.by) != (StackOptions.budget, StackOptions.by)
    if rule not in RULE_BY_LABEL or options.losses not in (None, "recorded") or is_tuned:
        raise BranchifyError(
            "That needs images. Pass --data, or leave out --pick, --losses, --budget and --by."
        )
    losses = common_loss(files, found) if rule != "equal" or have_losses(found) else None
    weights = stacking.weights(losses or [0] * len(files), RULE_BY_LABEL[rule])
    combine = stacking.stack if kind == "stack" else stacking.average
    lines = [f"{'Loss':>8}{'Weight':>8}  Checkpoint"]
    for index, file in enumerate(files):
        lines.append(f"{f'{losses[index]:.4f}' if losses else '-':>8}{weights[index]:8.4f}  {file}")
    lines += ["", "Not scored. Pass --data to compare the ways to combine them."]
    document = {"checkpoints": list(map(str, files)), "weights": weights.tolist(), "picked": name}
    return combine(model, files, weights, ema=options.ema, key=options.key), Stacked(
        "\n".join(lines), document
    )
