"""The module that `calibrate` returns."""

from math import inf

import torch
from torch import Tensor, nn

from branchify._utils.pickling import stored
from branchify.core.answer import Answer, Answering, Decision
from branchify.core.features import answer_with_features
from branchify.core.outputs import as_rows
from branchify.core.task import Task

SCORES = ("top probability", "normalised logit")
_NORM = 4
# A class that is masked with -inf would turn every score into NaN.
_LOWEST_LOGIT = -1e4


@stored
class Predictor(Answering):
    """A classifier, `model`, and the thresholds that turn its logits into decisions. Use `calibrate`."""

    noun = "a calibrated predictor"
    set_thresholds: Tensor
    # Predictors from before `known` have none of these, and take every input for known.
    feature_paths: tuple[str, ...] = ()  # of the classifiers in `model`
    known_threshold = inf
    novelty_temperature: float | None = None

    def __init__(self, model: nn.Module, outputs: int, gives_probabilities: bool) -> None:
        super().__init__()
        self.model, self.outputs = model, outputs
        self.gives_probabilities = gives_probabilities
        self.temperature = 1.0
        # The score that ranks inputs, and the logistic curve from it to `confidence`.
        self.score, self.score_temperature = SCORES[0], 1.0
        self.confidence_slope, self.confidence_offset = 1.0, 0.0
        self.accept_threshold = -inf
        self.register_buffer("set_thresholds", torch.full((max(outputs, 2),), -inf))
        self.novelty_is_energy, self.novelty_mean, self.novelty_std = True, 0.0, 1.0

    def forward(self, x: Tensor) -> Decision:
        decision = self.answer(x, self.built_for()).decision
        assert decision is not None
        return decision

    def answer(self, x: Tensor, task: Task) -> Answer:
        answer = answer_with_features(self.model, x, task, self.feature_paths)
        logits = class_logits(as_rows(answer.logits, self.outputs))
        return answer._replace(decision=self.decide(logits, answer.features))

    def wrapped(self) -> nn.Module:
        return self.model

    def built_for(self) -> Task:
        return Task.of_classifier(self.outputs, self.gives_probabilities)

    @property
    def reads_features(self) -> bool:
        return hasattr(self, "known_features")

    def logits_from(self, outputs: Tensor) -> Tensor:
        return class_logits(self.built_for().logits(as_rows(outputs.float(), self.outputs)))

    def decide(self, logits: Tensor, features: Tensor | None) -> Decision:
        score = ranking_score(logits / self.score_temperature, self.score)
        novelty = unfamiliarity(logits, self.novelty_temperature or self.temperature, self.novelty_is_energy)
        if self.reads_features:
            novelty = self.get_submodule("known_features")(features, novelty)
        novelty = (novelty - self.novelty_mean) / self.novelty_std
        known = novelty <= self.known_threshold
        return Decision(
            label=logits.argmax(1),
            probs=(logits / self.temperature).softmax(1),
            confidence=torch.sigmoid(self.confidence_slope * score + self.confidence_offset),
            accept=known & (score >= self.accept_threshold),
            label_set=logits.log_softmax(1) >= self.set_thresholds,
            novelty=novelty,
            known=known,
        )


def class_logits(logits: Tensor) -> Tensor:
    """(..., classes) in single precision. One logit becomes two, for no and yes."""
    logits = logits.float()
    return (
        torch.cat([-logits / 2, logits / 2], -1) if logits.shape[-1] == 1 else logits.clamp_min(_LOWEST_LOGIT)
    )


def ranking_score(logits: Tensor, kind: str) -> Tensor:
    """Higher where the label is likelier to be right."""
    if kind == "normalised logit":  # Cattelan and Silva, arXiv 2305.15508
        centred = logits - logits.mean(1, keepdim=True)
        return centred.amax(1) / (centred.pow(_NORM).sum(1) + 1e-20).pow(1 / _NORM)
    # As log-odds, since the probability itself rounds to 1 for most inputs.
    is_top = torch.arange(logits.shape[1], device=logits.device) == logits.argmax(1, keepdim=True)
    return logits.amax(1) - logits.masked_fill(is_top, -inf).logsumexp(1)


def unfamiliarity(logits: Tensor, temperature: float, is_energy: bool) -> Tensor:
    """The energy. Log-probabilities all have the same, so for them it is the entropy."""
    if is_energy:
        return -logits.logsumexp(1)
    log_probs = (logits / temperature).log_softmax(1)
    return -(log_probs.exp() * log_probs).sum(1)
