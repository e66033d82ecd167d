"""Turn a model's outputs into classes, decisions, tags or numbers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from branchify import metrics
from branchify.core.answer import Answer
from branchify.workflows.image_model import ImageModel
from branchify.workflows.predict.masks import Masks
from branchify.workflows.predict.results import Estimate

Fields = dict[str, Any]  # of a `Prediction`
ImageSizes = Sequence[tuple[int, int]]


class Interpreter(Protocol):
    def __call__(self, answer: Answer, sizes: ImageSizes, /) -> Iterable[Fields]:
        """For each image of a batch. `sizes` are the images' own."""


def interpreter_for(model: ImageModel, top_k: int) -> Interpreter:
    names, outputs = model.names, model.example.logits
    if model.example.has_pixels:
        return Masks(model)
    if model.task.kind == "regression":
        return _Numbers(names)
    classes = names if len(names) > 1 else (f"not {names[0]}", names[0])
    if model.example.decision is not None:
        return _Decisions(classes, top_k)
    if model.task.kind == "multiclass":
        return _Classes(classes, top_k)
    if model.stated_task == "multiclass" or len(names) > outputs.shape[1]:
        return _ClassesFromSigmoids(classes, top_k)
    return _Tags(names, top_k)


@dataclass(frozen=True)
class _Ranking:
    names: Sequence[str]
    top_k: int

    def top(self, probs: Tensor) -> list[dict[str, float]]:
        values, indices = probs.topk(min(self.top_k, len(self.names)))
        rows = zip(indices.tolist(), values.tolist(), strict=True)
        return [{self.names[index]: value for index, value in zip(*row, strict=True)} for row in rows]

    def chosen(self, probs: Tensor, is_chosen: Tensor) -> list[tuple[str, ...]]:
        """The likeliest first."""
        order = probs.masked_fill(~is_chosen, -1).argsort(dim=1, descending=True, stable=True).cpu()
        rows = zip(order, is_chosen.sum(1).tolist(), strict=True)
        return [tuple(self.names[index] for index in row[:count].tolist()) for row, count in rows]


class _Classes(_Ranking):
    def __call__(self, answer: Answer, _: ImageSizes, /) -> list[Fields]:
        logits = answer.as_classes().logits if answer.logits.shape[1] == 1 else answer.logits
        probs = logits.softmax(1)
        return _by_image(
            prediction=[self.names[index] for index in logits.argmax(1).tolist()],
            confidence=probs.amax(1).tolist(),
            top=self.top(probs),
        )


class _ClassesFromSigmoids(_Classes):
    def __call__(self, answer: Answer, sizes: ImageSizes, /) -> list[Fields]:
        return super().__call__(answer.as_classes(), sizes)


class _Decisions(_Ranking):
    def __call__(self, answer: Answer, _: ImageSizes) -> list[Fields]:
        decision = answer.decision
        assert decision is not None
        return _by_image(
            prediction=[self.names[index] for index in decision.label.tolist()],
            confidence=decision.confidence.tolist(),
            accept=decision.accept.tolist(),
            label_set=self.chosen(decision.probs, decision.label_set),
            novelty=decision.novelty.tolist(),
            known=decision.known.tolist(),
            top=self.top(decision.probs),
        )


class _Tags(_Ranking):
    def __call__(self, answer: Answer, _: ImageSizes) -> list[Fields]:
        probs = answer.logits.sigmoid()
        return _by_image(
            prediction=self.chosen(probs, answer.logits > 0),
            # An image's tags are as sure as the least sure yes or no.
            confidence=answer.logits.abs().amin(1).sigmoid().tolist(),
            top=self.top(probs),
        )


@dataclass(frozen=True)
class _Numbers:
    names: Sequence[str]

    def __call__(self, answer: Answer, _: ImageSizes) -> list[Fields]:
        columns = {"prediction": self._named(answer.logits)}
        if answer.members is not None and len(answer.members) > 1:
            columns["spread"] = self._named(metrics.spread(answer.members))
        return _by_image(**columns)

    def _named(self, values: Tensor) -> list[Estimate]:
        rows = values.tolist()
        return [row[0] if len(row) == 1 else dict(zip(self.names, row, strict=True)) for row in rows]


def _by_image(**columns: Sequence[Any]) -> list[Fields]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
