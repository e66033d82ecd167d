"""`branchify.calibrate`: from a classifier and validation data to a module that decides."""

import warnings
from itertools import chain
from math import inf

import torch
from torch import Tensor, nn

from branchify._utils.checks import check_fraction
from branchify._utils.introspect import private_copy, unwrap
from branchify._utils.rows import by_rows
from branchify.core.batches import Batches, class_indices, first_and_all, forward, inputs_of, labels_of
from branchify.core.endings import within_zero_and_one
from branchify.core.info import ModelInfo, task_of
from branchify.core.task import Task
from branchify.decide import label_sets as sets
from branchify.decide import risk as risk_control
from branchify.errors import BranchifyError
from branchify.metrics.classification import calibrating_temperature
from branchify.nn.predictor import Predictor, unfamiliarity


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
    predictor, logits, labels = _run(source.model if isinstance(source, Predictor) else source, data)
    require_enough(len(labels), risk, coverage)
    info = ModelInfo.of(source)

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
    device = next(chain(source.parameters(), source.buffers()), logits).device
    predictor.set_thresholds = predictor.set_thresholds.to(device)
    return info.with_changes(calibration=calibration).attach_to(predictor.eval())


def require_enough(count: int, risk: float | None, coverage: float | None) -> None:
    needs = {}
    if risk is not None:
        needs[f"risk={risk}"] = risk_control.fewest_inputs(check_fraction("risk", risk))
    if coverage is not None:
        needs[f"coverage={coverage}"] = sets.fewest_inputs(check_fraction("coverage", coverage))
    promise = max(needs, key=lambda name: needs[name], default=None)
    if promise and count < needs[promise]:
        raise BranchifyError(
            f"{promise} needs at least {needs[promise]} validation inputs, and there are {count}. "
            "Add data, or ask for less. Several times that number lets far more inputs be accepted."
        )


def _run(model: nn.Module, data: Batches) -> tuple[Predictor, Tensor, Tensor]:
    """A predictor that is yet to be fitted, and the logits and labels to fit it on."""
    # An engine's module has no parameters that could change, and cannot always be copied.
    own = private_copy(model).eval() if any(True for _ in model.parameters()) else model
    first, batches = first_and_all(data)
    outputs = forward(own, inputs_of(first))
    task = task_of(own, inputs_of(first))
    _require_classifier(task, outputs, labels_of(first))

    predictor = Predictor(own, outputs.shape[1], task.gives_probabilities)
    could_be_probabilities = outputs.shape[1] == 1 and not task.gives_probabilities
    logits, labels = [], []
    for batch in batches:
        outputs = forward(own, inputs_of(batch))
        could_be_probabilities = could_be_probabilities and within_zero_and_one(outputs)
        logits.append(predictor.logits_from(outputs).cpu())
        if not logits[-1].isfinite().all():
            raise BranchifyError("The model gives NaN or infinity on the validation data. Check its inputs.")
        labels.append(class_indices(labels_of(batch), *logits[-1].shape))
    if could_be_probabilities:
        warnings.warn(
            "The model's one output always lies between 0 and 1, but no final sigmoid was found. It is taken "
            "for a logit, so every answer is yes. If it is a probability, pass a model that gives the logit.",
            stacklevel=3,
        )
    return predictor, torch.cat(logits), torch.cat(labels)


def _require_classifier(task: Task, outputs: Tensor, labels: Tensor) -> None:
    if task.kind == "regression":
        found = "regression"
    elif outputs.ndim > 2:
        found = f"segmentation (the outputs have shape {tuple(outputs.shape)})"
    elif outputs.shape[1] > 1 and (task.kind == "multilabel" or labels.shape == outputs.shape):
        found = "multi-label outputs or labels"
    else:
        return
    raise BranchifyError(
        f"calibrate handles one class for each input, or one logit, and not {found}. "
        "branchify.metrics scores the uncertainty of the other tasks from the members' outputs."
    )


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
