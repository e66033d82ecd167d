"""An evaluation as a row for each image."""

from collections.abc import Iterator
from itertools import repeat

import torch

from branchify.metrics.classification import entropy
from branchify.metrics.evaluation import Evaluation
from branchify.metrics.scorers.base import Row
from branchify.metrics.scorers.classes import ClassScorer


def image_rows(evaluation: Evaluation) -> Iterator[Row]:
    has_classes = isinstance(evaluation.scorer, ClassScorer)
    uncertainties = _uncertainties(evaluation) if has_classes else repeat({})
    for index, uncertainty in zip(range(len(evaluation.labels)), uncertainties, strict=False):
        row = {field: _cell(value, evaluation) for field, value in evaluation.describe(index).items()}
        decision = {"accept": row.pop("accept")} if "accept" in row else {}
        yield row | uncertainty | decision


def _cell(value: object, evaluation: Evaluation) -> object:
    """As `predict` gives them: tags as a tuple, and several numbers by name."""
    if not isinstance(value, list):
        return value
    if evaluation.task.kind != "regression":
        return tuple(value)
    return value[0] if len(value) == 1 else dict(zip(evaluation.classes, value, strict=True))


def _uncertainties(evaluation: Evaluation) -> Iterator[Row]:
    count = len(evaluation.member_logits)
    weights = torch.full((count,), 1 / count) if evaluation.weights is None else evaluation.weights
    for _, _, member_logits in evaluation.in_parts():
        members = member_logits.softmax(-1)
        of_mixture = entropy(torch.tensordot(weights, members, 1))
        of_members = weights.double() @ torch.stack([entropy(member) for member in members])
        for total, own in zip(of_mixture.tolist(), of_members.tolist(), strict=True):
            yield {"entropy": total, "mutual_information": max(total - own, 0.0)}
