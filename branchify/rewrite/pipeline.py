"""Choose how the branches start, and run the phases in order."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from branchify._utils.checks import InputSize, check_input_size
from branchify._utils.introspect import first_weight
from branchify._utils.randomness import OwnRandomness
from branchify.errors import BranchifyError
from branchify.nn.ensemble import Ensemble
from branchify.rewrite.analyse.learning import looks_trained
from branchify.rewrite.analyse.rules import is_leaf
from branchify.rewrite.build.assembly import Assembler
from branchify.rewrite.fit.inputs import Inputs
from branchify.rewrite.fit.search import SplitSearch
from branchify.rewrite.latency import Timer, match_latency
from branchify.rewrite.options import Options
from branchify.rewrite.solve.planner import Planner
from branchify.rewrite.solve.scheme import Scheme
from branchify.rewrite.trace.graphs import trace
from branchify.zoo.hugging_face import configured_size


def rewrite(
    source: nn.Module,
    options: Options,
    data: Iterable[Any] | None,
    timer_at: Callable[[InputSize], Timer] | None = None,
) -> Ensemble:
    """Only widths="latency" needs `timer_at`, which is called with the input size."""
    options = replace(options, init=options.init or _default_init(source, options, data))
    _require_what_it_needs(source, options, data)
    seeded = nullcontext() if options.seed is None else OwnRandomness(options.seed)
    with torch.inference_mode(False):
        with seeded:
            inputs = None if data is None else Inputs(data, source, options.input_size)
            size = options.input_size or (
                check_input_size(tuple(inputs.example.shape)) if inputs else configured_size(source)
            )
            traced = trace(source, size, is_leaf)
            planner = Planner(traced, options)
            assembler = Assembler(source, traced, planner)
            search = SplitSearch(assembler, inputs) if options.init == "fit" else None
            scheme = search.best(options) if search else planner.default()

        def trial(scheme: Scheme) -> Ensemble:
            """It is only timed. Its branches get fresh weights, which leave the result's draws alone."""
            with OwnRandomness():
                return assembler.assemble(scheme)

        notes = []
        if options.widths == "latency" and timer_at:
            # Seeding slows each operation, so it must not be on while trials are timed.
            scheme, timing = match_latency(planner, scheme, trial, timer_at(size), options.tolerance)
            notes.append(timing)
        with seeded:
            if search:
                ensemble = search.fitted(scheme)
            elif options.init == "inherit":
                # Given an importance, it rescales no layer, so the copy is exact in train mode too.
                is_copy = options.is_source and planner.gives_features
                ensemble = assembler.assemble(scheme, assembler.inherit(scheme, {} if is_copy else None))
            else:
                ensemble = assembler.assemble(scheme)
            assembler.finish(ensemble)
    ensemble.plan = replace(ensemble.plan, deviations=(*ensemble.plan.deviations, *notes))
    return ensemble


def _default_init(source: nn.Module, options: Options, data: object) -> str:
    if data is not None:
        return "fit"
    if options.widths == "legacy" or not looks_trained(source):  # legacy weights are about to be loaded
        return "fresh"
    if options.shared_groups > 1:
        raise BranchifyError(
            "The model is trained, and shared_groups above 1 would discard its trunk's weights. Leave "
            'shared_groups out, or pass init="fresh" to train from scratch.'
        )
    return "inherit" if options.is_source else "fit"


def _require_what_it_needs(source: nn.Module, options: Options, data: object) -> None:
    if options.init != "fit" and data is not None:
        raise BranchifyError(f'init="{options.init}" reads no data. Leave init out to fit on it.')
    if options.init == "fit" and options.shared_groups > 1:
        raise BranchifyError("A fit keeps the trained trunk, so it needs shared_groups=1.")
    if first_weight(source).is_meta and (options.init == "fit" or options.widths == "latency"):
        runs = "A fit runs" if options.init == "fit" else 'widths="latency" times'
        raise BranchifyError(f"{runs} the model, so build it on a real device and not on meta.")
