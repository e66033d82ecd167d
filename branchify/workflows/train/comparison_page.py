"""The report that `compare` leaves in the run: the model to use, beside the other."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace

import torch

from branchify.core.running import answers
from branchify.errors import BranchifyError
from branchify.files.results import require_replaceable, write_result
from branchify.nn.ensemble import Ensemble
from branchify.report.page import page_of
from branchify.report.pictures import Pictures, pictures_of
from branchify.workflows.train.result import TrainingResult
from branchify.workflows.train.run_folder import RunFolder
from branchify.workflows.train.setup.prepare import Setup

_BATCH = 8


def write_comparison(
    result: TrainingResult, plain: Ensemble, setup: Setup, run: RunFolder, data: str | os.PathLike[str]
) -> None:
    try:
        require_replaceable(run.comparison_file)
    except BranchifyError:
        warnings.warn(f"{run.comparison_file} is not branchify's own, so no report is written.", stacklevel=2)
        return
    recommendation = result.recommendation
    assert recommendation and result.plain_evaluation
    contenders = [
        (result.model, result.evaluation, run.path),
        (plain, result.plain_evaluation, run.plain.path),
    ]
    if recommendation.choice == "plain":
        contenders.reverse()
    (model, evaluation, path), (_, other, other_path) = contenders
    page = page_of(
        replace(evaluation, against=other),
        [str(path), str(other_path)],
        os.fspath(data),
        list(_pictures(model, evaluation.mistakes(), setup)),
        advice=f"{recommendation.sentence(path)} {result.caveat}",
    )
    write_result(run.comparison_file, page)


def _pictures(model: Ensemble, mistakes: list[int], setup: Setup) -> Iterator[Pictures]:
    for pixels, labels in setup.val.batches(torch.tensor(mistakes).split(_BATCH)) if mistakes else ():
        for _, answer in answers(model, [setup.preprocessing.normalise(pixels)], setup.task):
            yield from pictures_of(pixels, labels, answer)
