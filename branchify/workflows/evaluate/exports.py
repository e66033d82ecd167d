"""The files that `branchify evaluate` can write: predictions and two plots."""

import csv
import io
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from branchify import metrics
from branchify._utils.atomic import write_atomically
from branchify.errors import BranchifyError, missing_extra
from branchify.files.run_files import History
from branchify.metrics.evaluation import Evaluation
from branchify.metrics.scorers.base import Row
from branchify.metrics.scorers.classes import ClassScorer
from branchify.metrics.wording import TITLES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def write_predictions(evaluation: Evaluation, path: Path) -> None:
    rows = [dict(_cells(row, evaluation.classes)) for row in _image_rows(evaluation)]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def _image_rows(evaluation: Evaluation) -> Iterator[Row]:
    has_classes = isinstance(evaluation.scorer, ClassScorer)
    uncertainties = _uncertainties(evaluation) if has_classes else repeat({})
    for index, uncertainty in zip(range(len(evaluation.labels)), uncertainties, strict=False):
        row = evaluation.describe(index)
        decision = {"accept": row.pop("accept")} if "accept" in row else {}
        yield row | uncertainty | decision


def _uncertainties(evaluation: Evaluation) -> Iterator[Row]:
    count = len(evaluation.member_logits)
    weights = torch.full((count,), 1 / count) if evaluation.weights is None else evaluation.weights
    for _, _, member_logits in evaluation.in_parts():
        members = member_logits.softmax(-1)
        entropy = metrics.entropy(torch.tensordot(weights, members, 1))
        own_entropy = weights.double() @ torch.stack([metrics.entropy(member) for member in members])
        for total, own in zip(entropy.tolist(), own_entropy.tolist(), strict=True):
            yield {"entropy": total, "mutual_information": max(total - own, 0.0)}


def _cells(row: Row, outputs: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Tags share a cell, and each number gets its own."""
    for title, value in row.items():
        if isinstance(value, list) and value and isinstance(value[0], float):
            titles = [f"{title}_{name}" for name in outputs] if len(outputs) > 1 else [title]
            yield from zip(titles, (f"{number:.7g}" for number in value), strict=True)
        elif isinstance(value, list):
            yield title, ";".join(map(as_text, value))
        elif isinstance(value, float):
            yield title, f"{value:.7g}" if title in ("mae", "spread") else f"{value:.6f}"
        else:
            yield title, as_text(str(value))


def as_text(cell: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    starts_a_formula = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if starts_a_formula else cell


def draw_reliability(evaluation: Evaluation, path: Path) -> None:
    if not isinstance(evaluation.scorer, ClassScorer):
        raise BranchifyError("The reliability diagram needs one class for each image. Use --report instead.")
    confidence, accuracy, counts = evaluation.scorer.reliability()
    figure = _figure(4.5, 5.5)
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    top.plot([0, 1], [0, 1], "--", color="grey", label="calibrated")
    top.plot(confidence[counts > 0], accuracy[counts > 0], "o-", label="model")
    top.set(ylabel="Accuracy", title=f"ECE {evaluation.scores()['ece']:.3f}")
    top.legend()
    bottom.stairs(counts, torch.linspace(0, 1, len(counts) + 1), fill=True)
    bottom.set(xlabel="Confidence", ylabel="Images")
    _save(figure, path)


def draw_diversity(history: History, path: Path) -> None:
    rows = [row for row in history if "disagreement" in row]
    if not rows:
        raise BranchifyError(
            "Diversity needs the checkpoint of a run with two branches or more and one class for each image."
        )
    figure = _figure(10, 3.2)
    titles = {key: TITLES[key] for key in ("disagreement", "cosine_similarity", "accuracy")}
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], marker=".")
        axes.set(xlabel="Epoch", title=title)
    _save(figure, path)


def _figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise missing_extra("Plotting", "train") from error
    return Figure(figsize=(width, height), layout="constrained")


def _save(figure: "Figure", path: Path) -> None:
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower(), dpi=150)
    write_atomically(path, content.getvalue())
