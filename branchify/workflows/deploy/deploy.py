"""`branchify.deploy`."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

from torch import nn

from branchify._utils.checks import MAX_BATCH, check_count, check_number, check_path, check_sequence
from branchify.core.task import TaskKind
from branchify.data.options import LabelOptions
from branchify.decide.calibrate import TURN_AWAY, checked_promises
from branchify.engines.onnx_graph import require_onnx
from branchify.files.results import check_result, write_result
from branchify.report.deployment import page_of
from branchify.workflows.deploy.candidates import say
from branchify.workflows.deploy.choice import choose
from branchify.workflows.deploy.given_models import open_given
from branchify.workflows.deploy.job import DeployJob, Settings
from branchify.workflows.deploy.result import Deployment
from branchify.workflows.image_model import RunOrModel
from branchify.workflows.preprocessing import PreprocessingKeywords, StatedPreprocessing
from branchify.workflows.stack.labelled_images import Data
from branchify.workflows.stack.members import ReadingOptions


def deploy(
    models: RunOrModel | Sequence[RunOrModel],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    risk: float | None = 0.05,
    max_drop: float = 0.005,
    budget: float | None = None,
    report: str | os.PathLike[str] | None = None,
    coverage: float | None = 0.9,
    turn_away: float | None = TURN_AWAY,
    batch_size: int = 1,
    split: Literal["val", "test", "all"] | None = None,
    unlabelled: bool = False,
    overwrite: bool = False,
    ema: bool | None = None,
    key: str | None = None,
    model: nn.Module | None = None,
    task: TaskKind | None = None,
    class_order: Literal["torchvision", "timm"] | None = None,
    label_columns: Sequence[str] | None = None,
    images: str | None = None,
    masks: str | None = None,
    ignore_index: int | None = None,
    **preprocessing: Unpack[PreprocessingKeywords],
) -> Deployment:
    """Write the one ONNX file to serve, and a report on how it was chosen.

    The candidates are each model, their averaged weights and their stack, with and without early exit, in
    float32 and INT8. They are timed in ONNX Runtime on this CPU, with as many threads as torch uses.

    Args:
        models: Runs, saved models or modules, or the name of an architecture and its checkpoints. Times are
            multiples of the first model's.
        data: Labelled images as for `train`, or a folder of images without labels. Those that a model has
            seen are left out. The others are divided to choose, calibrate and report; a test split reports.
        out: The .onnx file to write.
        max_drop: The fastest candidate within this much of the best score is chosen: 0.005 is half a point,
            or half a percent of an RMSE. Without labels, the share of answers that may differ.
        budget: Choose instead the best candidate that takes at most this multiple of the first model's time.
        report: The HTML file to write. By default it lies beside `out`.
        batch_size: That the service will use, and at which the candidates are timed.
        split: The images to divide: by default "val", else all.
        unlabelled: Take every image under `data`, and none of its folders for a class.
        overwrite: Replace files that branchify did not write, or that have been changed.
        ema, key: Which weights of a checkpoint, as for `stacking.stack`.
        model: As for `load`: the source, if the saved models hold layers of your own.

    `risk`, `coverage` and `turn_away` are as for `calibrate`, and the first two need labels. Masks, tags and
    numbers get neither early exit nor calibration. The other arguments are as for `evaluate`.

    Raises:
        BranchifyError: The images are too few, the models do not go together, or none is within `budget`.
            Nothing is written then.
    """
    is_one = isinstance(models, str | os.PathLike | nn.Module)
    given: list[Any] = [models] if is_one else list(check_sequence("models", models, "['runs/first']"))
    max_drop = check_number("max_drop", max_drop, most=1)
    budget = None if budget is None else check_number("budget", budget, above_zero=True)
    settings = Settings(
        Data(str(check_path(data)), LabelOptions(task, label_columns, images, masks, ignore_index)),
        split,
        unlabelled,
        class_order,
        StatedPreprocessing(**preprocessing),
        *checked_promises(risk, coverage, turn_away),
        check_count("batch_size", batch_size, MAX_BATCH),
    )
    file = check_result(out, (".onnx",), overwrite, given)
    page = check_result(file.with_suffix(".html") if report is None else report, (".html", ".htm"), overwrite)
    require_onnx("deploy")

    with tempfile.TemporaryDirectory() as scratch:
        reading = ReadingOptions(ema=ema, key=key, source=model)
        job = DeployJob(open_given(given, reading, settings.preprocessing, Path(scratch)), settings)
        builder = job.built(Path(scratch), max_drop)
        candidates = job.timed(builder.built)
        chosen, reason = choose(candidates, max_drop, budget)
        say(f"Chose {chosen.name}")
        content = job.calibrated(builder.built[candidates.index(chosen)].file)
        result = Deployment(
            out=file,
            report=page,
            chosen=chosen,
            reason=reason,
            candidates=candidates,
            skipped=builder.skipped,
            **job.reported(file, content, builder.built[0].file),
        )
    html = page_of(result.to_dict())
    write_result(file, content)
    write_result(page, html)
    return result
