"""`branchify.calibrate`: from a classifier and validation data to a module that decides."""

import warnings
from math import inf

import torch
from torch import Tensor, nn

from branchify._utils.checks import check_fraction
from branchify._utils.introspect import first_weight, private_copy, unwrap
from branchify._utils.rows import by_rows
from branchify.core.answer import Answer, wrong_kind
from branchify.core.batches import Batches, class_indices, first_and_all
from branchify.core.info import ModelInfo
from branchify.core.running import answer_to, answers, has_weights
from branchify.core.seen import without_seen
from branchify.core.task import Task
from branchify.core.task_finding import task_of
from branchify.decide import label_sets as sets
from branchify.decide import risk as risk_control
from branchify.errors import BranchifyError
from branchify.metrics.classification import calibrating_temperature
from branchify.nn.predictor import Predictor, class_logits, unfamiliarity


def calibrate(
    model: nn.Module,
    data: Batches,
    risk: float | None = 0.05,
    coverage: float | None = 0.9,
    *,
    per_class: bool = False,
) -> Predictor:
    """A module that gives `label`, `probs`, `confidence`, `accept`, `label_set` and `novelty`.

    The promises hold for new inputs from the same source as `data`, and not under shift.

    Args:
        model: Any classifier: plain, branched, stacked or with early exit. It is left untouched.
        data: Batches of (inputs, labels) that the model was not trained on. They are read once.
        risk: With 95% confidence, at most this share of the accepted inputs is wrong. None accepts all.
        coverage: The share of inputs whose `label_set` holds the true class. None keeps every class in it.
        per_class: Whether `coverage` must hold for each class, and not only on average.

    Raises:
        BranchifyError: The data is too little for a promise, or the model is not a classifier.
    """
    risk = None if risk is None else check_fraction("risk", risk)
    coverage = None if coverage is None else check_fraction("coverage", coverage)
    source = unwrap(model)
    network, (first, batches) = _network_of(source), first_and_all(data)
    task = task_of(network, first.inputs, assumed="multiclass")
    example = answer_to(network, first.inputs[:2], task)
    require_classifier("calibrate", task, example, first.required_labels()[:2])
    info = ModelInfo.of(source).with_changes(task=task)
    logits, labels = _logits_and_labels(network, without_seen(batches, info.chosen_by), task)
    require_enough(len(labels), risk, coverage)

    predictor = Predictor(network, example.logits.shape[1], task.gives_probabilities)
    predictor.temperature = calibrating_temperature(logits, labels)
    _fit_acceptance(predictor, logits, labels, risk)
    _fit_confidence(predictor, logits, labels)
    _fit_novelty(predictor, logits)
    if coverage is not None:
        thresholds = sets.fit_set_thresholds(logits, labels, coverage, per_class, info.class_names)
        predictor.set_thresholds = thresholds

    accepted = by_rows(lambda some: predictor.decide(some).accept, logits)
    set_sizes = by_rows(lambda some: predictor.decide(some).label_set.sum(1), logits)
    calibration = {
        "risk": risk,
        "coverage": coverage,
        "per_class": bool(per_class),
        "inputs": len(labels),
        "temperature": predictor.temperature,
        "score": predictor.score,
        "accepted": accepted.double().mean().item(),
        "set_size": set_sizes.double().mean().item(),
    }
    predictor.set_thresholds = predictor.set_thresholds.to(first_weight(network).device)
    return info.with_changes(calibration=calibration).attach_to(predictor.eval())


def require_enough(count: int, risk: float | None, coverage: float | None, unit: str = "inputs") -> None:
    needs = {}
    if risk is not None:
        needs[f"risk={risk}"] = risk_control.fewest_inputs(check_fraction("risk", risk))
    if coverage is not None:
        needs[f"coverage={coverage}"] = sets.fewest_inputs(check_fraction("coverage", coverage))
    promise = max(needs, key=lambda name: needs[name], default=None)
    if promise and count < needs[promise]:
        raise BranchifyError(
            f"{promise} needs at least {needs[promise]} validation {unit}, and there are {count}. "
            "Add data, or ask for less. Several times that number lets far more inputs be accepted."
        )


def require_classifier(verb: str, task: Task, answer: Answer, labels: Tensor | None = None) -> None:
    has_tags = task.kind == "multilabel" or (labels is not None and labels.shape == answer.logits.shape)
    if task.kind == "regression":
        found = "regression"
    elif answer.has_pixels:
        found = f"segmentation (the outputs have shape {tuple(answer.logits.shape)})"
    elif answer.logits.shape[1] > 1 and has_tags:
        found = "multi-label outputs or labels"
    else:
        return
    raise BranchifyError(
        f"{verb} handles one class for each input, or one logit, and not {found}. "
        "For those, predict gives each image a measure of doubt, and evaluate shows how good it is."
    )


def _network_of(source: nn.Module) -> nn.Module:
    """Our own copy, without an earlier calibration. An engine has no weights that could change."""
    if isinstance(source, Predictor):
        source = source.model
    elif ModelInfo.of(source).calibration is not None:
        raise wrong_kind(
            source, "calibrate", "It is calibrated already: give the model that it was made from."
        )
    return private_copy(source).eval() if has_weights(source) else source


def _logits_and_labels(network: nn.Module, batches: Batches, task: Task) -> tuple[Tensor, Tensor]:
    logits, labels, lowest, highest = [], [], inf, -inf
    for batch, answer in answers(network, batches, task):
        lowest, highest = min(lowest, answer.logits.min().item()), max(highest, answer.logits.max().item())
        logits.append(class_logits(answer.logits).cpu())
        labels.append(class_indices(batch.required_labels(), *logits[-1].shape))
    if task == Task("multilabel") and 0 <= lowest < highest <= 1:
        raise BranchifyError(
            "The model's one output always lies between 0 and 1, but nothing in it shows that this is a "
            "probability, and as a logit every answer would be yes. Pass a model that gives the logit."
        )
    return torch.cat(logits), torch.cat(labels)


def _fit_acceptance(predictor: Predictor, logits: Tensor, labels: Tensor, risk: float | None) -> None:
    if risk is None:
        predictor.score, predictor.score_temperature = risk_control.choose_score(logits, labels)
        return
    acceptance = risk_control.fit_acceptance(logits, labels, risk)
    predictor.score, predictor.score_temperature = acceptance.score, acceptance.temperature
    predictor.accept_threshold = acceptance.threshold
    if acceptance.threshold == inf:
        errors = (logits.argmax(1) != labels).double().mean()
        warnings.warn(
            f"No input will be accepted: {len(labels):,} validation inputs, {errors:.1%} of them wrong, do "
            f"not prove risk={risk} at any confidence. Add validation data, or allow a higher risk.",
            stacklevel=3,
        )


def _fit_confidence(predictor: Predictor, logits: Tensor, labels: Tensor) -> None:
    """Platt's rising curve from the score to the chance of being right. It changes no decision."""
    from scipy.optimize import minimize

    scores = risk_control.scores_of(logits, predictor.score, predictor.score_temperature).double()
    right = logits.argmax(1) == labels
    hits, misses = int(right.sum()), int((~right).sum())
    targets = torch.where(right, (hits + 1) / (hits + 2), 1 / (misses + 2)).double()
    mean, spread = _mean_and_spread(scores)
    standard = (scores - mean) / spread

    def loss(line: list[float]) -> float:
        return nn.functional.binary_cross_entropy_with_logits(line[0] * standard + line[1], targets).item()

    slope, offset = minimize(loss, [1.0, 0.0], bounds=[(0.01, None), (None, None)]).x.tolist()
    predictor.confidence_slope = slope / spread
    predictor.confidence_offset = offset - slope * mean / spread


def _fit_novelty(predictor: Predictor, logits: Tensor) -> None:
    # Log-probabilities all have an energy of 0.
    is_energy = bool(by_rows(lambda some: some.logsumexp(1), logits).abs().max() > 0.05)
    scores = by_rows(lambda some: unfamiliarity(some, predictor.temperature, is_energy), logits)
    predictor.novelty_is_energy = is_energy
    predictor.novelty_mean, predictor.novelty_std = _mean_and_spread(scores)


def _mean_and_spread(values: Tensor) -> tuple[float, float]:
    return values.mean().item(), max(values.std(correction=0).item(), 1e-6)
