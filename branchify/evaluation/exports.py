"""The files that `branchify evaluate` can write: predictions and two plots."""

import csv
import io
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from branchify import metrics
from branchify._utils.atomic import write_atomically
from branchify.errors import BranchifyError, missing_extra
from branchify.evaluation.scoring import Evaluation
from branchify.serialization.run_files import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def write_predictions(evaluation: Evaluation, path: Path) -> None:
    members, probs = evaluation.member_logits.softmax(-1), evaluation.logits.softmax(-1)
    confidence, predicted = probs.max(1)
    weights = (
        torch.full((len(members),), 1 / len(members)) if evaluation.weights is None else evaluation.weights
    )
    entropy = metrics.entropy(torch.tensordot(weights, members, 1))
    own_entropy = weights.double() @ torch.stack([metrics.entropy(member) for member in members])
    numbers = torch.stack([confidence, entropy, (entropy - own_entropy).clamp(min=0)], 1)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["image", "label", "prediction", "confidence", "entropy", "mutual_information"])
    for name, label, guess, values in zip(
        evaluation.names, evaluation.labels, predicted, numbers, strict=True
    ):
        words = name, evaluation.classes[label], evaluation.classes[guess]
        writer.writerow([*map(as_text, words), *(f"{value:.6f}" for value in values.tolist())])
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def as_text(cell: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def draw_reliability(evaluation: Evaluation, path: Path) -> None:
    probs = evaluation.logits.softmax(-1)
    confidence, accuracy, counts = metrics.reliability(probs, evaluation.labels)
    figure = _figure(4.5, 5.5)
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    top.plot([0, 1], [0, 1], "--", color="grey", label="calibrated")
    top.plot(confidence[counts > 0], accuracy[counts > 0], "o-", label="model")
    top.set(ylabel="Accuracy", title=f"ECE {metrics.ece(probs, evaluation.labels):.3f}")
    top.legend()
    bottom.stairs(counts, torch.linspace(0, 1, len(counts) + 1), fill=True)
    bottom.set(xlabel="Confidence", ylabel="Images")
    _save(figure, path)


def draw_diversity(history: History, path: Path) -> None:
    rows = [row for row in history if "disagreement" in row]
    if not rows:
        raise BranchifyError(
            "Diversity needs the checkpoint of a run with two branches or more, and this has none."
        )
    figure = _figure(10, 3.2)
    titles = {
        "disagreement": "Disagreement",
        "cosine_similarity": "Cosine similarity",
        "accuracy": "Accuracy",
    }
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
