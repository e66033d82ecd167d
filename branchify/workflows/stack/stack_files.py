"""What `branchify stack` does: from checkpoint files and a folder of images to one saved model."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from branchify import stacking
from branchify._utils.atomic import write_atomically
from branchify._utils.checks import MAX_BATCH, check_choice, check_count
from branchify.core.info import ModelInfo
from branchify.core.task import TaskKind
from branchify.data.labelled import LabelledData
from branchify.data.samples import Sample
from branchify.errors import BranchifyError
from branchify.files.saving import to_bytes
from branchify.stacking.checkpoints import Checkpoints
from branchify.stacking.compare import score_as_compared
from branchify.stacking.comparison import Candidate, check_name
from branchify.stacking.distilling import MAX_EPOCHS
from branchify.stacking.listing import RESULT_NOTE, is_result, list_files, training_order
from branchify.stacking.reading import common_loss, have_losses
from branchify.stacking.weighting import RULE_BY_LABEL, Numbers
from branchify.workflows.class_order import CLASS_ORDERS
from branchify.workflows.preprocessing import in_words
from branchify.workflows.stack import architectures, inputs
from branchify.workflows.stack.student import check_branches, distilled, images_to_distil_on
from branchify.workflows.train.run_folder import RunFolder

_DISTILLED = "distilled"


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
    task: TaskKind | None = None
    label_columns: list[str] | None = None
    distil: int | None = None  # epochs
    unlabelled: Path | None = None
    n: int | None = None  # the student's branches
    also: list[str] | None = None  # the MODEL arguments of further architectures


@dataclass(frozen=True)
class Stacked:
    text: str
    document: dict[str, Any]


def stack_files(spec: str, paths: list[Path], options: StackOptions) -> Stacked:
    """`spec` is a MODEL argument or a run's folder, which supplies whatever else is not given."""
    _check(options)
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
    elif options.also:
        model = architectures.model_among(spec, files, options.num_classes, options.ema, options.key)
    else:
        model = inputs.model_like(spec, files[0], options.num_classes, options.ema, options.key)
    check_branches(model, options.n)
    data = options.data or (inputs.data_of_run(run) if run else None)
    columns = options.label_columns or (run.read_settings().get("label_columns") if run else None)
    dataset = inputs.open_data(model, data, options.task, columns) if data else None
    preprocessing = inputs.describe(model, options.preprocessing, dataset)
    images = f"Images: {in_words(preprocessing) if preprocessing else 'not recorded'}"
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    lessons = None
    if options.distil is not None:
        lessons = images_to_distil_on(dataset.splits.get("train", []) if dataset else [], options.unlabelled)
    if options.also and lessons is not None:
        result, stacked = _of_several_architectures(model, files, dataset, lessons, options)
    elif dataset is None:
        result, stacked = _unscored(model, files, lessons, options)
    else:
        result, stacked = _scored(model, files, dataset, lessons, options)
    stacked = Stacked(
        f"{images}\n{stacked.text}", stacked.document | {"preprocessing": vars(model).get("preprocessing")}
    )
    if out is None:
        return Stacked(f"{stacked.text}\n\nNothing was saved. Pass --out FILE.", stacked.document)
    picked = stacked.document["picked"]
    write_atomically(out, to_bytes(result, notes={RESULT_NOTE: picked}))
    return Stacked(f"{stacked.text}\n\nSaved {picked} as {out}", stacked.document | {"out": str(out)})


def _check(options: StackOptions) -> None:
    check_name(options.pick)
    check_count("--batch-size", options.batch_size, MAX_BATCH, least=2)
    check_choice("--class-order", options.class_order or "timm", CLASS_ORDERS)
    if options.distil is None:
        if options.unlabelled is not None or options.n is not None or options.also:
            raise BranchifyError(
                "--unlabelled, --n and --also are options of distillation. Add --distil EPOCHS."
            )
        return
    check_count("--distil", options.distil, MAX_EPOCHS, least=0)
    if options.pick != "best" and not options.pick.startswith("stack-"):
        raise BranchifyError("--distil learns from a stack. Give --pick the name of one, or leave it out.")
    if options.also and options.pick not in ("best", "stack-equal"):
        raise BranchifyError("With --also the checkpoints have equal weights. Leave out --pick.")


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
    model: nn.Module,
    files: list[Path],
    dataset: LabelledData,
    lessons: list[Sample] | None,
    options: StackOptions,
) -> tuple[nn.Module, Stacked]:
    batches = inputs.open_batches(model, dataset, options.batch_size, options.class_order)
    settings = {name: getattr(options, name) for name in ("losses", "budget", "by", "ema", "key")}
    settings |= {"task": dataset.task.kind, "ignore_index": dataset.task.ignore_index}
    comparison = stacking.compare(model, files, **batches, **settings)  # type: ignore[arg-type]
    if lessons is None:
        result, picked = comparison.build(options.pick), comparison[options.pick].name
    else:
        teacher = comparison["stack-fitted" if options.pick == "best" else options.pick]
        result = _distilled([model], comparison.paths, teacher.weights, lessons, options, dataset.task.kind)
        task = replace(ModelInfo.of(result).task or dataset.task, ignore_index=dataset.task.ignore_index)
        scores = score_as_compared(result, task, batches["val"], batches.get("test"))
        row = Candidate(**vars(scores), name=_DISTILLED, weights=teacher.weights, averaged=True)
        comparison, picked = replace(comparison, candidates=(*comparison.candidates, row)), _DISTILLED
    # A calibration on the labels that weighed the checkpoints would promise too much.
    ModelInfo.of(result).with_changes(chosen_on=dataset.fingerprint).attach_to(result)
    return result, Stacked(str(comparison), comparison.to_dict() | {"picked": picked})


def _of_several_architectures(
    model: nn.Module,
    files: list[Path],
    dataset: LabelledData | None,
    lessons: list[Sample],
    options: StackOptions,
) -> tuple[nn.Module, Stacked]:
    models = [model]
    for spec in options.also or ():
        other = architectures.model_among(spec, files, options.num_classes, options.ema, options.key)
        models.append(architectures.fed_like(model, spec, other, options.preprocessing, dataset))
    # This gives the first model its class names, which the student then takes.
    batches = inputs.open_batches(model, dataset, options.batch_size, options.class_order) if dataset else {}
    weights = [1 / len(files)] * len(files)
    result = _distilled(
        models, files, weights, lessons, options, dataset.task.kind if dataset else options.task
    )
    document = {"checkpoints": list(map(str, files)), "weights": weights, "picked": _DISTILLED}
    if dataset is None:
        return result, Stacked("Not scored. Pass --data to compare it with the checkpoints.", document)
    reading = {"ema": options.ema, "key": options.key}
    scores = architectures.scores_beside_teachers(result, models, files, dataset, batches, **reading)
    return result, Stacked(architectures.table(scores), document | {"scores": scores})


def _distilled(
    models: list[nn.Module],
    files: Sequence[Path],
    weights: Numbers,
    lessons: list[Sample],
    options: StackOptions,
    task: TaskKind | None,
) -> nn.Module:
    teaching = {"weights": weights, "task": task, "ema": options.ema, "key": options.key}
    return distilled(models, files, lessons, options.batch_size, options.distil or 0, options.n, **teaching)


def _unscored(
    model: nn.Module, files: list[Path], lessons: list[Sample] | None, options: StackOptions
) -> tuple[nn.Module, Stacked]:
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
    if lessons is not None:
        result, name = _distilled([model], files, weights, lessons, options, options.task), _DISTILLED
    elif kind == "stack":
        result = stacking.stack(model, files, weights, task=options.task, ema=options.ema, key=options.key)
    else:
        result = stacking.average(model, files, weights, ema=options.ema, key=options.key)
    lines = [f"{'Loss':>8}{'Weight':>8}  Checkpoint"]
    for index, file in enumerate(files):
        lines.append(f"{f'{losses[index]:.4f}' if losses else '-':>8}{weights[index]:8.4f}  {file}")
    lines += ["", "Not scored. Pass --data to compare the ways to combine them."]
    document = {"checkpoints": list(map(str, files)), "weights": weights.tolist(), "picked": name}
    return result, Stacked("\n".join(lines), document)
