"""How well a model tells images of no known class from those of the data."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from branchify import metrics
from branchify.core.answer import Answer
from branchify.core.running import run_batch
from branchify.data.sources import Sources
from branchify.data.streaming import ImageReader
from branchify.errors import BranchifyError
from branchify.nn.predictor import unfamiliarity
from branchify.workflows.image_model import ImageModel

RECALL = 0.95
_CURVE_POINTS = 100
_LEAST_ENERGY = 0.05  # log-probabilities have none, up to rounding


class NoveltyTest:
    """Give it the answers for the known images, and then ask for its `scores`."""

    def __init__(self, model: ImageModel, novel: Sources, batch_size: int) -> None:
        self.model, self.novel, self.batch_size = model, novel, batch_size
        self.measure = _measure_for(model)
        self._known: list[Tensor] = []

    def add_known(self, answer: Answer) -> None:
        self._known.append(self._novelty(answer))

    def scores(self) -> dict[str, Any]:
        novelties, decisions = [], []
        for batch in ImageReader(self.model.preprocessing).batches(self.novel, self.batch_size):
            if error := next((image.error for image in batch if image.error), None):
                raise BranchifyError(error)
            inputs = self.model.inputs(torch.stack([i.pixels for i in batch if i.pixels is not None]))
            answer = run_batch(self.model.network, inputs, self.model.task)
            novelties.append(self._novelty(answer))
            decisions += [(answer.decision.accept, ~answer.decision.known)] if answer.decision else []
        known, novel = torch.cat(self._known), torch.cat(novelties)
        scores = {
            "images": len(novel),
            "score": self.measure,
            "auroc": metrics.novelty_auroc(known, novel),
            "fpr_at_95_recall": metrics.fpr_at_recall(known, novel, RECALL),
            "roc": _roc(known, novel),
        }
        shares = (int(torch.cat(flags).sum()) / len(novel) for flags in zip(*decisions, strict=True))
        return scores | dict(zip(("accepted", "unknown"), shares, strict=False))

    def _novelty(self, answer: Answer) -> Tensor:
        if answer.decision is not None:
            return answer.decision.novelty.cpu()
        if self.measure == "spread":
            return metrics.spread(answer.member_logits).flatten(1).mean(1)
        if self.measure == "pixel entropy":
            probs = self.model.task.probabilities(answer.member_logits, 2)
            entropies = metrics.uncertainty_map(probs, multilabel=self.model.task.kind == "multilabel")
            return entropies.flatten(1).mean(1)
        logits = answer.logits.cpu().double()
        if self.measure == "joint energy":  # the sum of each tag's own
            return -F.softplus(logits).sum(1)
        if logits.shape[1] == 1:
            logits = torch.cat([-logits / 2, logits / 2], 1)
        return unfamiliarity(logits.clamp_min(torch.finfo().min), 1.0, self.measure == "energy")


def _measure_for(model: ImageModel) -> str:
    example = model.example
    if example.decision is not None:
        return "novelty"
    if model.task.kind == "regression":
        if len(example.member_logits) == 1:
            raise BranchifyError(
                f"{model.title} gives one set of numbers, so nothing shows that an image is novel. "
                "Use an ensemble (for ONNX, export it with its members), or leave out novel."
            )
        return "spread"
    if example.has_pixels:
        return "pixel entropy"
    if model.task.kind == "multilabel" and model.outputs > 1:
        return "joint energy"
    return "energy" if example.logits.logsumexp(1).abs().max() > _LEAST_ENERGY else "entropy"


def _roc(known: Tensor, novel: Tensor) -> dict[str, list[float]]:
    from sklearn.metrics import roc_curve

    is_novel = torch.arange(len(known) + len(novel)) >= len(known)
    flagged_known, flagged_novel, _ = roc_curve(is_novel, torch.cat([known, novel]))
    shown = torch.linspace(0, len(flagged_known) - 1, _CURVE_POINTS).round().long().unique().tolist()
    return {"false_positive_rate": flagged_known[shown].tolist(), "recall": flagged_novel[shown].tolist()}
