"""A scorer for each kind of label: classes, tags, numbers and masks."""

from branchify.core.task import Task
from branchify.metrics.scorers.base import Scorer
from branchify.metrics.scorers.classes import ClassScorer
from branchify.metrics.scorers.masks import MaskScorer
from branchify.metrics.scorers.numbers import NumberScorer
from branchify.metrics.scorers.tags import TagScorer


def scorer_for(task: Task, has_pixels: bool) -> type[Scorer]:
    if task.kind == "regression":
        return NumberScorer
    if has_pixels:
        return MaskScorer
    return ClassScorer if task.kind == "multiclass" else TagScorer
