"""An evaluation's plots, as coordinates that the page draws in SVG."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10
from typing import Literal

from branchify._utils.text import visible
from branchify.errors import BranchifyError
from branchify.files.run_files import History
from branchify.metrics.classification import binned
from branchify.metrics.evaluation import Evaluation
from branchify.metrics.scorers.base import Tally
from branchify.metrics.scorers.classes import ClassScorer
from branchify.metrics.wording import TITLES
from branchify.report.tables import OTHER, THIS, Columns, Document

_MOST_TICKS = 5
_THIRD_COLOUR = 3  # the second stands for the other model
_MOST_DOTS = 1000
_MOST_SCATTER_PLOTS = 6


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: Sequence[float]  # the first and the last are its ends
    in_percent: bool

    @classmethod
    def around(cls, label: str, values: Iterable[float], in_percent: bool = False) -> "Axis":
        """With round ticks."""
        low, *_, high = sorted([*values] * 2)
        least_step = ((high - low) or abs(high) or 1) / _MOST_TICKS
        power = 10.0 ** floor(log10(least_step))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_step)
        first = floor(low / step + 1e-9)
        last = max(ceil(high / step - 1e-9), first + 1)
        return cls(label, [index * step for index in range(first, last + 1)], in_percent)

    @classmethod
    def of_shares(cls, label: str) -> "Axis":
        return cls.around(label, (0, 1), in_percent=True)

    def share(self, value: float) -> float:
        """How far along the axis the value lies, from 0 to 1."""
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])

    def text(self, value: float) -> str:
        return f"{100 * value:g}%" if self.in_percent else f"{value:g}"


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float]
    y: Sequence[float]
    style: Literal["line", "marked", "dots", "guide", "points", "ring", "wide ring"] = "line"
    colour: int = 0  # by default its position, which is also its model's
    titles: Sequence[str] = ()  # of its points

    @property
    def points(self) -> list[tuple[float, float]]:
        return list(zip(self.x, self.y, strict=True))


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x: Axis
    y: Axis
    series: Sequence[Series]


def charts_of(evaluation: Evaluation, columns: Columns) -> Iterator[Chart]:
    named = {title or THIS: document for title, document in columns.items()}
    if any("risk_coverage" in document for document in named.values()):
        yield _risk_coverage(named)
    if isinstance(evaluation.scorer, ClassScorer):
        yield _reliability(evaluation)
    if evaluation.novelty:
        yield _novelty(named)
    if evaluation.task.kind == "regression":
        yield from (
            _scatter(evaluation, index) for index in range(len(evaluation.classes))[:_MOST_SCATTER_PLOTS]
        )


def reliability_charts(evaluation: Evaluation) -> list[Chart]:
    """The diagram, and how many images stand behind each of its points."""
    if not isinstance(evaluation.scorer, ClassScorer):
        raise BranchifyError("The reliability diagram needs one class for each image. Use report= instead.")
    counts = evaluation.scorer.reliability()[2].tolist()
    images = Series(THIS, [(index + 0.5) / len(counts) for index in range(len(counts))], counts, "marked")
    diagram, title = _reliability(evaluation), f"ECE {evaluation.scores()['ece']:.3f}"
    return [diagram, Chart(title, "", diagram.x, Axis.around("Images", [0, *counts]), [images])]


def diversity_charts(history: History) -> list[Chart]:
    if not (rows := [row for row in history if "disagreement" in row]):
        raise BranchifyError(
            "Diversity needs the checkpoint of a run with two branches or more and one class for each image."
        )

    def over_training(score: str) -> Chart:
        epochs, values = ([row[key] or 0 for row in rows] for key in ("epoch", score))
        series = [Series(THIS, epochs, values, "marked")]
        return Chart(TITLES[score], "", Axis.around("Epoch", epochs), Axis.around("", values), series)

    return list(map(over_training, ("disagreement", "cosine_similarity", "accuracy")))


def _risk_coverage(columns: Columns) -> Chart:
    curves = {title: each["risk_coverage"] for title, each in columns.items() if "risk_coverage" in each}
    series = [Series(title, curve["accepted"], curve["risk"]) for title, curve in curves.items()]
    first = columns[next(iter(curves))]
    if "risk" in first:
        series.append(Series(f"{100 * first['risk']:g}% risk", (0, 1), (first["risk"],) * 2, "guide"))
    y = Axis.around(_error_of(first), [0, *(risk for each in series for risk in each.y)], "risk" in first)
    caption = (
        "Accept the surest images first: the further left, the fewer pass, and the fewer should be wrong."
    )
    return Chart("Risk and coverage", caption, Axis.of_shares("Images accepted"), y, series)


def _error_of(document: Document) -> str:
    if document["task"] == "regression":
        return "MAE of the accepted"
    return "1 - Dice of the accepted" if "dice" in document else "Errors among the accepted"


def _reliability(evaluation: Evaluation) -> Chart:
    def curve(title: str, tally: Tally, colour: int = 0) -> Series:
        confidence, accuracy, counts = binned(tally["confidence"], tally["accuracy"])
        return Series(title, confidence[counts > 0].tolist(), accuracy[counts > 0].tolist(), "marked", colour)

    series = [curve(THIS, evaluation.scorer.tally)]
    if evaluation.against:
        series.append(curve(OTHER, evaluation.against.scorer.tally))
    if evaluation.decisions:
        series.append(curve("This model, after scaling", evaluation.decisions, _THIRD_COLOUR))
    series.append(Series("Ideal", (0, 1), (0, 1), "guide"))
    caption = "Images grouped by their top probability. Below the diagonal, the model is too sure."
    return Chart(
        "Reliability", caption, Axis.of_shares("Top probability"), Axis.of_shares("Accuracy"), series
    )


def _novelty(columns: Columns) -> Chart:
    curves = {title: each["novelty"]["roc"] for title, each in columns.items()}
    series = [Series(title, roc["false_positive_rate"], roc["recall"]) for title, roc in curves.items()]
    series.append(Series("Chance", (0, 1), (0, 1), "guide"))
    x, y = Axis.of_shares("Known images flagged"), Axis.of_shares("Novel images flagged")
    return Chart(
        "Novel images", "The nearer the top left corner, the better they are told apart.", x, y, series
    )


def _scatter(evaluation: Evaluation, output: int) -> Chart:
    stride = ceil(len(evaluation.labels) / _MOST_DOTS)
    labels, values = (
        evaluation.scorer.tally[key][::stride, output].tolist() for key in ("label", "prediction")
    )
    x, y = (Axis.around(title, labels + values) for title in ("Label", "Prediction"))
    ends = x.ticks[0], x.ticks[-1]
    series = [Series(THIS, labels, values, "dots"), Series("Ideal", ends, ends, "guide")]
    caption = "A dot for each image." if stride == 1 else f"A dot for one image in {stride}."
    return Chart(visible(evaluation.classes[output]), caption, x, y, series)
