"""What run.json records, and a resumed run must share."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from branchify.workflows.train.options import TrainingOptions
from branchify.workflows.train.setup.prepare import Setup


def settings_of(options: TrainingOptions, setup: Setup) -> dict[str, Any]:
    given, start = options.start, setup.start
    name = str(start.file.absolute()) if given.model is None and start.file else given.model
    return {
        "model": name if isinstance(name, str) else type(start.model).__name__,
        "architecture": _shapes_fingerprint(start.model),
        "pretrained": given.pretrained,
        "checkpoint": given.checkpoint and start.file and _content_fingerprint(start.file),
        "ema": given.ema,
        "key": given.key,
        "class_order": given.class_order,
        "unseen": given.unseen,
        "data_fingerprint": setup.dataset.fingerprint,
        **asdict(options.labels),
        "task": setup.dataset.task.kind,
        **asdict(options.preprocessing),
        "input_size": setup.preprocessing.input_size,
        "teacher": setup.teacher and _shapes_fingerprint(setup.teacher.model),
        "snapshots": setup.cycles and {"count": options.snapshots.count, **asdict(setup.cycles)},
        "processes": options.processes,
        "seed": options.seed,
        "patience": options.patience,
        "recipe": setup.preset,
        **asdict(setup.recipe),
    }


def _shapes_fingerprint(model: nn.Module) -> str:
    shapes = [tuple(parameter.shape) for parameter in model.parameters()]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]


def _content_fingerprint(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]
