"""`branchify.early_exit`: choose a model's stages, and when an input may leave."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.checks import check_number
from branchify._utils.introspect import private_copy, unwrap
from branchify.core.answer import Answering, wrong_kind
from branchify.core.batches import Batch, Batches, class_indices, first_and_all
from branchify.core.info import ModelInfo
from branchify.core.running import AS_GIVEN, answers, run_batch
from branchify.core.seen import SeenImages, digests_of_inputs
from branchify.core.task_finding import task_of
from branchify.decide.calibrate import require_classifier
from branchify.decide.exit_choice import choose_exits
from branchify.decide.exit_routes import Outputs, Route, Routes, batch_sizes_at
from branchify.errors import BranchifyError
from branchify.nn.early_exit import EarlyExit, StageCall
from branchify.nn.ensemble import Ensemble
from branchify.nn.predictor import class_logits
from branchify.nn.stack import Stack

MAX_DROP = 0.002
Seen = tuple[Outputs, Tensor | None, list[int]]  # a batch's outputs, its labels, and its inputs' digests


def early_exit(model: nn.Module, data: Batches, max_drop: float = MAX_DROP) -> EarlyExit:
    """A module that answers easy inputs from a cheap first stage, and does the rest only for those in doubt.

    The stages are those that pay, of: the same weights on a smaller image, the branches of an ensemble, and
    the members of a stack. If none does, the result takes the model's own path, and a warning says so.

    Args:
        model: A trained classifier: plain, branched or stacked. It is left untouched.
        data: Batches of inputs that it was not trained on, with or without labels. They are read once.
        max_drop: The accuracy that may be lost, as a fraction: 0.002 is 0.2 points. Without labels, every
            answer that changes counts as lost. From about 4.5 / max_drop inputs on it is a bound with 95%
            confidence, and with fewer an estimate. The result's `fitted["is_bound"]` says which.
    """
    quick = fit_exits(model, data, max_drop)
    if not quick.fitted["pays"]:
        warnings.warn(describe_exits(quick.fitted), stacklevel=2)
    return quick


def fit_exits(model: nn.Module, data: Batches, max_drop: float = MAX_DROP) -> EarlyExit:
    """`early_exit`, for a caller that reads `fitted["pays"]` itself."""
    max_drop = check_number("max_drop", max_drop, most=0.5)
    first, batches = first_and_all(data)
    quick = without_exits(model, first)
    routes = Routes(quick, first.inputs)
    return fit_to_outputs(quick, routes, outputs_on(batches, quick, routes), max_drop)


def without_exits(model: nn.Module, first: Batch) -> EarlyExit:
    """Our own copy of the model, on its own path."""
    source = unwrap(model)
    network = private_copy(_checked(source.model if isinstance(source, EarlyExit) else source)).eval()
    if isinstance(network, Stack) and network.kind is None:
        network.settle(task_of(network.members[0], first.inputs, assumed="multiclass"))
    task = task_of(network, first.inputs, assumed="multiclass")
    example = run_batch(network, first.inputs[:2], task)
    require_classifier("early_exit", task, example, None if first.labels is None else first.labels[:2])
    counts_at = batch_sizes_at(network, first.inputs) or ()
    quick = EarlyExit(network, example.logits.shape[1], task.gives_probabilities, counts_at)
    info, size = ModelInfo.of(source), tuple(first.inputs.shape[1:])
    preprocessing = info.preprocessing and replace(info.preprocessing, input_size=size)
    return info.with_changes(task=task, input_size=size, preprocessing=preprocessing).attach_to(quick.eval())


def outputs_on(data: Batches, quick: EarlyExit, routes: Routes) -> Iterator[Seen]:
    for batch, whole in answers(quick.model, data, AS_GIVEN):  # stages join the branches' own outputs
        yield routes.outputs(batch.inputs, whole), batch.labels, digests_of_inputs(batch.inputs)


def fit_to_outputs(quick: EarlyExit, routes: Routes, seen: Iterable[Seen], max_drop: float) -> EarlyExit:
    outputs, labels, digests = _gathered(quick, seen)
    answers_of, spent = partial(routes.answers, outputs=outputs), ModelInfo.of(quick).chosen_by
    return _fit(quick, routes.macs, answers_of, labels, digests, max_drop, spent)


@torch.no_grad()
def refit_exits(quick: EarlyExit, stages: Sequence[StageCall], data: Batches) -> EarlyExit:
    """In place: thresholds for `stages`, which stand for the model's own, such as in INT8."""

    def seen(batch: Batch) -> Seen:
        outputs, given = {}, [batch.inputs]
        for position, stage in enumerate(stages):
            outputs[str(position)], *given = stage(*given)  # every row goes on, in doubt or not
        return outputs, batch.labels, digests_of_inputs(batch.inputs)

    first, batches = first_and_all(data)
    outputs, labels, digests = _gathered(quick, map(seen, batches))
    own, each = Route(quick.smaller, quick.order), list(outputs.values())
    macs = Routes(quick, first.inputs).macs
    macs = {route: macs[route] for route in (Route(), own)}
    # An estimate chose its route on all of its inputs, so none of those can confirm a bound.
    spent = None if quick.fitted.get("is_bound") else ModelInfo.of(quick).chosen_by
    max_drop = quick.fitted.get("max_drop", MAX_DROP)
    return _fit(quick, macs, lambda route: each[-len(macs[route]) :], labels, digests, max_drop, spent)


def describe_exits(fitted: Mapping[str, Any]) -> str:
    inputs, allowed = f"{fitted['inputs']:,} inputs", f"max_drop={fitted['max_drop']:g}"
    has_labels = fitted["accuracy"] is not None
    if not fitted["pays"]:
        return (
            f"On {inputs}, no early exit saves a tenth of the work within {allowed}, so every input takes "
            f"the model's own path. A larger max_drop may help{'' if has_labels else ', or labels'}."
        )
    shares = zip(fitted["stages"], fitted["exits"], strict=True)
    sentences = [
        f"On {inputs}, {', '.join(f'{share:.0%} leave after {stage}' for stage, share in shares)}.",
        f"MACs average {fitted['macs']:.2f}x, and {fitted['worst_macs']:.2f}x at worst.",
        f"{fitted['agreement']:.1%} of the answers stay the same.",
    ]
    if has_labels:
        sentences.append(f"Accuracy goes from {fitted['ensemble_accuracy']:.1%} to {fitted['accuracy']:.1%}.")
    promise = (
        "holds with 95% confidence" if fitted["is_bound"] else "is an estimate: a bound needs more inputs"
    )
    return " ".join([*sentences, f"{allowed} {promise}."])


def _gathered(quick: EarlyExit, seen: Iterable[Seen]) -> tuple[Outputs, Tensor | None, list[int]]:
    outputs, labels, digests = zip(*seen, strict=True)
    given = [some for some in labels if some is not None]
    if 0 < len(given) < len(labels):
        raise BranchifyError("Some batches have labels, and others none. Give early_exit one kind of batch.")
    every = [digest for some in digests for digest in some]
    rows = list({digest: row for row, digest in enumerate(every)}.values())  # copies are no further evidence
    joined = {name: torch.cat([each[name] for each in outputs])[rows] for name in outputs[0]}
    classes = class_indices(torch.cat(given), len(every), max(quick.classes, 2))[rows] if given else None
    return joined, classes, [every[row] for row in rows]


def _fit(
    quick: EarlyExit,
    macs: Mapping[Route, Sequence[float]],
    answers_of: Callable[[Route], Iterable[Tensor]],
    labels: Tensor | None,
    digests: list[int],
    max_drop: float,
    spent: SeenImages | None = None,
) -> EarlyExit:
    def logits_of(route: Route) -> Iterator[Tensor]:
        return (class_logits(quick.built_for().logits(answer)) for answer in answers_of(route))

    choice = choose_exits(macs, logits_of, labels, _may_test(digests, spent), max_drop)
    (quick.smaller, quick.order), quick.thresholds = choice.route, choice.thresholds
    quick.fitted = {
        "max_drop": max_drop,
        "stages": [stage.title for stage in quick.stages()],
    } | choice.figures
    if isinstance(quick.model, Ensemble):  # its costs are all stated against its source's
        plan = quick.model.plan
        for name in ("macs", "worst_macs"):
            quick.fitted[name] = choice.figures[name] * plan.ensemble.macs / plan.source.macs
    return ModelInfo.of(quick).having_seen(ModelInfo(chosen_by=SeenImages.of(digests))).attach_to(quick)


def _may_test(digests: list[int], spent: SeenImages | None) -> Tensor:
    """Two thirds, by content, so that an input is on the same side in every fit."""
    may_test = torch.tensor([digest % 3 > 0 for digest in digests])
    return may_test & ~torch.tensor(spent.holds(digests)) if spent else may_test


def _checked(model: nn.Module) -> nn.Module:
    if isinstance(model, Answering) and not isinstance(model, Ensemble | Stack):
        advice = "Give the model that it was made from. Fit the exits first, then calibrate or optimize."
        raise wrong_kind(model, "early_exit", advice)
    if isinstance(model, Ensemble) and not model.num_classes:
        raise BranchifyError(
            "The ensemble has no classifier. Give it one with reset_classifier, and train it."
        )
    return model
