"""The one call: check the arguments, run the phases in order, and check the result."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn

from branchify._utils.checks import check_input_size
from branchify._utils.dry_run import RunFailed, dry_run
from branchify._utils.introspect import default_input_size, first_weight, unwrap
from branchify._utils.randomness import OwnRandomness
from branchify.core.info import ModelInfo
from branchify.engines.accelerate import Engine
from branchify.errors import BranchifyError
from branchify.nn.early_exit import EarlyExit
from branchify.nn.ensemble import Ensemble
from branchify.nn.heads import make_head
from branchify.nn.predictor import Predictor
from branchify.rewrite.analyse.predictions import task_in_trace
from branchify.rewrite.analyse.rules import is_leaf
from branchify.rewrite.build.behaviour import keep_behaviour
from branchify.rewrite.build.builder import Builder
from branchify.rewrite.build.inherit import Inheritance
from branchify.rewrite.build.initialise import FreshWeights
from branchify.rewrite.fit.fitter import Fitter
from branchify.rewrite.fit.inputs import Inputs
from branchify.rewrite.latency import Stopwatch, match_latency, require_real_weights
from branchify.rewrite.options import Options, check_options
from branchify.rewrite.solve.planner import Planner
from branchify.rewrite.solve.scheme import Scheme
from branchify.rewrite.trace.graphs import trace


def transform(
    model: nn.Module,
    n: int | None = None,
    groups: Sequence[int] | None = None,
    *,
    split: str | None = None,
    shared_groups: int = 1,
    input_size: Sequence[int] | None = None,
    widths: Literal["parity", "paper", "latency", "legacy"] = "parity",
    engine: Engine = "auto",
    tolerance: float = 0.02,
    init: Literal["fresh", "inherit", "fit"] = "fresh",
    data: Iterable[Any] | None = None,
    head: Literal["mean", "linear", "attention"] = "mean",
    seed: int | None = None,
) -> Ensemble:
    """Rewrite a CNN into a shared trunk and `n` narrower branches that together cost what it did.

    Args:
        model: A CNN for images, videos, volumes or signals, with one head or several. It is left untouched.
        n: The number of branches. Defaults to the length of `groups`, or to 3.
        groups: The group count of each branch. Defaults to 1 to `n`.
        split: The path of the module where the branches start. Defaults to the last two stages; to the last
            one in a depthwise or densely connected network, or with init="fit"; and in an encoder-decoder,
            to the encoder's end and the whole decoder.
        shared_groups: Groups in the trunk. With 1 the trunk keeps its weights.
        input_size: (channels, height, width), (channels, length) or (channels, depth, height, width) at
            which MACs are matched. Defaults to the model's own configuration, else a usual size.
        widths: "parity" solves for equal cost. "paper" applies the paper's formula, whatever it costs.
            "latency" times other splits, alignments and groups, and then narrower branches, until after
            `optimize` the ensemble takes the source's time on its device. That takes minutes.
            "legacy" gives the first release's plan at parity, to load a state_dict that it made.
        engine: For widths="latency": what to time in, as for `optimize`. "auto" is the source's fastest.
        tolerance: The relative gap allowed in parameters and in MACs.
        init: "fresh" draws the branches' weights the way the source's were drawn. "inherit" starts each
            branch from its own selection of a trained source's channels. "fit" then solves the branches'
            weights from `data`, so that the ensemble predicts like the source at once; `plan.fit` says
            how closely.
        data: For init="fit": batches of inputs, or of (inputs, labels), prepared as the model takes them.
            It is read once, labels are not used, and about 1,000 inputs are enough. Their shape is the
            default `input_size`.
        head: How the branches' logits are combined.
        seed: Seeds the new weights and leaves torch's generator alone. Without it they follow
            `torch.manual_seed`.

    Raises:
        BranchifyError: An argument is wrong, the model cannot be traced, or the budget cannot be met.
    """
    source = unwrap(model)
    if isinstance(source, Predictor):
        raise BranchifyError("The model is calibrated. Transform its .model, and calibrate the result.")
    if isinstance(source, Ensemble | EarlyExit):
        raise BranchifyError("The model is already an ensemble. Transform the network it was made from.")
    options = check_options(
        n, groups, split, shared_groups, input_size, widths, tolerance, init, head, seed, engine
    )
    _check_data(source, options, data)
    seeded = nullcontext() if options.seed is None else OwnRandomness(options.seed)
    with torch.inference_mode(False):
        if options.widths == "latency":
            require_real_weights(source)
        with seeded:
            inputs = None if data is None else Inputs(data, source, options.input_size)
            rewrite = _Rewrite(source, options, inputs)
            if options.widths != "latency":
                return rewrite.build(rewrite.planner.default())
        # Seeding slows each operation, so it must not be on while trials are timed.
        stopwatch = Stopwatch(source, rewrite.traced.input_size, options.engine)
        scheme, timing = match_latency(rewrite.planner, rewrite.build_trial, stopwatch, options.tolerance)
        with seeded:
            ensemble = rewrite.build(scheme)
        ensemble.plan = replace(ensemble.plan, deviations=(*ensemble.plan.deviations, timing))
        return ensemble


def _check_data(source: nn.Module, options: Options, data: object) -> None:
    if options.init != "fit":
        if data is not None:
            raise BranchifyError(f'init="{options.init}" reads no data. Pass init="fit" to use it.')
    elif data is None:
        raise BranchifyError(
            'init="fit" needs data: pass data=loader, with about 1,000 inputs like those that the model '
            'was trained on. Labels are not needed. Without any inputs, use init="inherit".'
        )
    elif options.shared_groups > 1:
        raise BranchifyError('init="fit" keeps the trained trunk, so it needs shared_groups=1.')
    elif first_weight(source).is_meta:
        raise BranchifyError('init="fit" runs the model, so build it on a real device and not on meta.')


class _Rewrite:
    """A source, traced and analysed, from which ensembles of any plan can be built."""

    def __init__(self, source: nn.Module, options: Options, inputs: Inputs | None) -> None:
        self.source, self.options, self.inputs = source, options, inputs
        size = options.input_size or (
            check_input_size(tuple(inputs.example.shape)) if inputs else default_input_size(source)
        )
        self.traced = trace(source, size, is_leaf)
        self.planner = Planner(self.traced, options)
        self.fresh = FreshWeights(source)

    def build_trial(self, scheme: Scheme) -> Ensemble:
        """A trial is only timed. Its branches get fresh weights, which leave the result's draws alone."""
        with OwnRandomness():
            return self.build(scheme, is_trial=True)

    def build(self, scheme: Scheme, is_trial: bool = False) -> Ensemble:
        source, options, classes = self.source, self.options, self.traced.classes
        decision, (split, channels) = self.planner.decide(scheme), self.planner.analysed(scheme.split)
        solution, n, weight = decision.solution, len(options.groups), first_weight(source)
        builder = Builder(source, self.traced, channels, split, self.fresh)
        fitter = Fitter(builder, self.inputs, n) if self.inputs and not is_trial else None

        inherited = []
        if options.init != "fresh" and not is_trial:
            measured = fitter.importance if fitter else None
            inheritance = Inheritance(source, channels, split, builder.fresh, measured)
            inherited = [inheritance.branch(choice, solution.trunk) for choice in solution.branches]
        draws = [weights.draw for weights in inherited] or [builder.fresh.draw] * n
        ensemble = Ensemble(
            builder.trunk(solution.trunk, regrouped=options.shared_groups > 1),
            map(builder.branch, solution.branches, draws),
            make_head(options.head, n, classes).to(weight.device, weight.dtype).train(source.training),
            decision.plan,
            classes,
        )
        ensemble.training = ensemble.branches.training = source.training
        info = ModelInfo.of(source).with_changes(
            num_classes=classes, input_size=decision.plan.input_size, calibration=None, libraries=None
        )
        info.with_changes(task=info.task or task_in_trace(self.traced)).attach_to(ensemble)
        keep_behaviour(ensemble, source, self.traced, is_fresh=options.init == "fresh")
        _require_that_it_runs(ensemble)
        if fitter:
            fitter.fit(ensemble, inherited)
        return ensemble


def _require_that_it_runs(ensemble: Ensemble) -> None:
    """A subclass of a known layer can hold a width where its rule does not look."""
    try:
        dry_run(ensemble, ensemble.plan.input_size, lambda model, image: model(image))
    except RunFailed as failure:
        if isinstance(failure.__cause__, BranchifyError):
            # A guard objects, and only the batch size differs from the trace's.
            raise BranchifyError(
                "The model's path depends on its batch size, as with int(len(x)) or a loop over the images. "
                "Treat the batch as one tensor, or move that code into a small module."
            ) from failure.__cause__
        raise BranchifyError(
            f"The ensemble does not run once resized: {failure}. That layer probably ignores its groups, or "
            "holds a channel count in an attribute of its own: describe it with branchify.register_rule, or "
            "split after it."
        ) from failure.__cause__
