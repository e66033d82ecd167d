"""A scorer for each kind of label: classes, tags, numbers and masks."""

from branchify.evaluation.scorers.base import Scorer
from branchify.evaluation.scorers.classes import ClassScorer
from branchify.evaluation.scorers.masks import MaskScorer
from branchify.evaluation.scorers.numbers import NumberScorer
from branchify.evaluation.scorers.tags import TagScorer
from branchify.nn.task import Task


def scorer_for(task: Task, has_pixels: bool) -> type[Scorer]:
    if task.kind == "regression":
        return NumberScorer
    if has_pixels:
        return MaskScorer
    return ClassScorer if task.kind == "multiclass" else TagScorer
