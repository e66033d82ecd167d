"""From a classifier and validation data to a module that decides."""

import warnings
from collections.abc import Mapping
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.checks import check_fraction
from branchify._utils.introspect import first_weight, private_copy, unwrap
from branchify._utils.rows import by_rows
from branchify.core.answer import Answer, wrong_kind
from branchify.core.batches import Batches, class_indices, first_and_all
from branchify.core.features import feature_paths
from branchify.core.info import ModelInfo
from branchify.core.running import answers, has_weights, run_batch
from branchify.core.seen import without_seen
from branchify.core.task import Task
from branchify.core.task_finding import task_of
from branchify.decide import label_sets as sets
from branchify.decide import risk as risk_control
from branchify.decide.acceptance import Acceptance, Evidence
from branchify.decide.unknown import mean_and_spread
from branchify.errors import BranchifyError
from branchify.metrics.classification import calibrating_temperature
from branchify.nn.predictor import Predictor, class_logits

TURN_AWAY = 0.05
_USUAL_RISKS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5)


def checked_promises(
    risk: float | None, coverage: float | None, turn_away: float | None
) -> tuple[float | None, float | None, float | None]:
    return (
        None if risk is None else check_fraction("risk", risk),
        None if coverage is None else check_fraction("coverage", coverage),
        None if turn_away in (None, 0) else check_fraction("turn_away", turn_away),
    )


def fit_predictor(
    model: nn.Module,
    data: Batches,
    risk: float | None,
    coverage: float | None,
    per_class: bool = False,
    turn_away: float | None = TURN_AWAY,
) -> Predictor:
    """`branchify.calibrate`, for a module."""
    risk, coverage, turn_away = checked_promises(risk, coverage, turn_away)
    source = unwrap(model)
    network, (first, batches) = _network_of(source), first_and_all(data)
    task = task_of(network, first.inputs, assumed="multiclass")
    example = run_batch(network, first.inputs[:2], task)
    require_classifier("calibrate", task, example, None if first.labels is None else first.labels[:2])
    size = tuple(first.inputs.shape[1:])
    info = ModelInfo.of(source).with_changes(task=task, input_size=size if len(size) > 1 else None)
    predictor = Predictor(network, example.logits.shape[1], task.gives_probabilities).eval()
    predictor.feature_paths = feature_paths(network, size)
    predictor.set_thresholds = predictor.set_thresholds.to(device := first_weight(network).device)
    has_labels = first.labels is not None or risk is not None or coverage is not None
    evidence = _evidence(predictor, without_seen(batches, info.chosen_by), task, has_labels)
    logits, labels = evidence.logits, evidence.labels
    require_enough(len(labels), risk, coverage)

    acceptance = evidence.acceptance(risk, turn_away)
    _take_on(predictor, acceptance, evidence.has_energy, device)
    if has_labels:  # without them, `confidence` is the top probability
        predictor.temperature = calibrating_temperature(logits, labels)
        _fit_confidence(predictor, acceptance.sureness.values, ~evidence.is_wrong)
    thresholds = predictor.set_thresholds.cpu()
    if coverage is not None:
        thresholds = sets.fit_set_thresholds(logits, labels, coverage, per_class, info.class_names)
    predictor.set_thresholds = thresholds.to(device)

    set_sizes = by_rows(lambda some: (some.log_softmax(1) >= thresholds).sum(1), logits)
    calibration = {
        "risk": risk,
        "coverage": coverage,
        "per_class": bool(per_class),
        "turn_away": acceptance.turned_away,
        "inputs": len(labels),
        "temperature": predictor.temperature,
        "score": predictor.score,
        "accepted": acceptance.share,
        "accepted_by_risk": _accepted_by_risk(evidence, risk, turn_away) if has_labels else [],
        "set_size": set_sizes.double().mean().item(),
        "novelty": list(mean_and_spread(evidence.novelty_as_predicted())),  # `evaluate` knows this data by it
    }
    if acceptance.accept_threshold == inf:
        errors = evidence.is_wrong.double().mean()
        warnings.warn(
            f"No input will be accepted: {len(labels):,} validation inputs, {errors:.1%} of them wrong, do "
            f"not prove risk={risk} at any confidence. {what_can_be_proved(calibration)}",
            stacklevel=3,
        )
    return info.with_changes(calibration=calibration, calibrated_on=None).attach_to(predictor)


def next_provable_risk(calibration: Mapping[str, Any]) -> Mapping[str, float] | None:
    """The row of the lowest risk above the one asked for at which any input is accepted."""
    higher = (row for row in calibration["accepted_by_risk"] if row["risk"] > calibration["risk"])
    return next((row for row in higher if row["accepted"]), None)


def what_can_be_proved(calibration: Mapping[str, Any]) -> str:
    """The next step, for a predictor that accepts nothing."""
    if row := next_provable_risk(calibration):
        return f"Add validation data, or pass risk={row['risk']}, which accepts {row['accepted']:.0%}."
    return f"Nor do they prove a risk of {_USUAL_RISKS[-1]:.0%}. Check the labels and the preprocessing."


def fewest_inputs(risk: float | None, coverage: float | None) -> dict[str, int]:
    """For each promise."""
    needs = {}
    if risk is not None:
        needs[f"risk={risk}"] = risk_control.fewest_inputs(check_fraction("risk", risk))
    if coverage is not None:
        needs[f"coverage={coverage}"] = sets.fewest_inputs(check_fraction("coverage", coverage))
    return needs


def require_enough(count: int, risk: float | None, coverage: float | None, unit: str = "inputs") -> None:
    needs = fewest_inputs(risk, coverage)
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


def _evidence(predictor: Predictor, batches: Batches, task: Task, has_labels: bool) -> Evidence:
    logits, labels, features, lowest, highest = [], [], [], inf, -inf
    for batch, answer in answers(predictor, batches, task):
        lowest, highest = min(lowest, answer.logits.min().item()), max(highest, answer.logits.max().item())
        logits.append(class_logits(answer.logits).cpu())
        given = batch.required_labels() if has_labels else logits[-1].argmax(1)
        labels.append(class_indices(given, *logits[-1].shape))
        features += [] if answer.features is None else [answer.features.float().cpu()]
    if task == Task("multilabel") and 0 <= lowest < highest <= 1:
        raise BranchifyError(
            "The model's one output always lies between 0 and 1, but nothing in it shows that this is a "
            "probability, and as a logit every answer would be yes. Pass a model that gives the logit."
        )
    # A classifier may read other rows than one for each input, such as several crops of it.
    if sum(map(len, features)) != sum(map(len, labels)):
        predictor.feature_paths, features = (), []
    return Evidence(torch.cat(logits), torch.cat(labels), torch.cat(features) if features else None)


def _take_on(predictor: Predictor, acceptance: Acceptance, has_energy: bool, device: torch.device) -> None:
    sureness, novelty = acceptance.sureness, acceptance.novelty
    predictor.score, predictor.score_temperature = sureness.kind, sureness.temperature
    predictor.accept_threshold = acceptance.accept_threshold
    predictor.known_threshold = acceptance.known_threshold
    predictor.novelty_is_energy, predictor.novelty_temperature = has_energy, 1.0
    predictor.novelty_mean, predictor.novelty_std = novelty.mean, novelty.std
    if novelty.known_features is None:
        predictor.feature_paths = ()
    else:
        predictor.known_features = novelty.known_features.eval().to(device)


def _accepted_by_risk(
    evidence: Evidence, risk: float | None, turn_away: float | None
) -> list[dict[str, float]]:
    """What a call with each risk would accept."""
    risks = sorted({*_USUAL_RISKS, risk or _USUAL_RISKS[0]})
    return [{"risk": each, "accepted": evidence.acceptance(each, turn_away).share} for each in risks]


def _fit_confidence(predictor: Predictor, scores: Tensor, right: Tensor) -> None:
    """Platt's rising curve from the score to the chance of being right. It changes no decision."""
    from scipy.optimize import minimize

    hits, misses = int(right.sum()), int((~right).sum())
    targets = torch.where(right, (hits + 1) / (hits + 2), 1 / (misses + 2)).double()
    mean, spread = mean_and_spread(scores.double())
    standard = (scores.double() - mean) / spread

    def loss(line: list[float]) -> float:
        return nn.functional.binary_cross_entropy_with_logits(line[0] * standard + line[1], targets).item()

    slope, offset = minimize(loss, [1.0, 0.0], bounds=[(0.01, None), (None, None)]).x.tolist()
    predictor.confidence_slope = slope / spread
    predictor.confidence_offset = offset - slope * mean / spread
