"""The one call: check the arguments, run the phases in order, and check the result."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
from torch import nn

from branchify._utils.dry_run import RunFailed, dry_run
from branchify._utils.introspect import default_input_size, first_weight, unwrap
from branchify.errors import BranchifyError
from branchify.nn.ensemble import Ensemble
from branchify.nn.heads import head_cost, make_head
from branchify.nn.info import ModelInfo
from branchify.rewrite.analyse.channels import Channels, analyse
from branchify.rewrite.analyse.rules import is_leaf
from branchify.rewrite.analyse.split import Split
from branchify.rewrite.analyse.split import split as split_trace
from branchify.rewrite.build.builder import Builder
from branchify.rewrite.build.inherit import Inheritance
from branchify.rewrite.build.initialise import FreshWeights
from branchify.rewrite.latency import match_latency, require_real_weights
from branchify.rewrite.options import Options, check_options
from branchify.rewrite.solve.decide import decide
from branchify.rewrite.trace.graphs import Trace, trace


def transform(
    model: nn.Module,
    n: int | None = None,
    groups: Sequence[int] | None = None,
    *,
    split: str | None = None,
    shared_groups: int = 1,
    input_size: Sequence[int] | None = None,
    widths: Literal["parity", "paper", "latency"] = "parity",
    tolerance: float = 0.02,
    init: Literal["fresh", "inherit"] = "fresh",
    head: Literal["mean", "linear", "attention"] = "mean",
    seed: int | None = None,
) -> Ensemble:
    """Rewrite a CNN into a shared trunk and `n` narrower branches that together cost what it did.

    Args:
        model: An image classifier. It is left untouched.
        n: The number of branches. Defaults to the length of `groups`, or to 3.
        groups: The group count of each branch. Defaults to 1 to `n`.
        split: The path of the module where the branches start. Defaults to the last two stages.
        shared_groups: Groups in the trunk. With 1 the trunk keeps its weights.
        input_size: (channels, height, width) at which MACs are matched. Defaults to the model's own
            configuration, else its first conv's channels at 224x224.
        widths: "parity" solves for equal cost. "paper" applies the paper's formula, whatever it costs.
            "latency" narrows the branches until, after `optimize`, they take the source's time on its
            device. That takes a minute or more of measuring.
        tolerance: The relative gap allowed in parameters and in MACs.
        init: "fresh" draws the branches' weights the way the source's were drawn. "inherit" starts each
            branch from its own selection of a trained source's channels.
        head: How the branches' logits are combined.
        seed: Seeds the new weights and leaves torch's generator alone. Without it they follow
            `torch.manual_seed`.

    Raises:
        BranchifyError: An argument is wrong, the model cannot be traced, or the budget cannot be met.
    """
    source = unwrap(model)
    if isinstance(source, Ensemble):
        raise BranchifyError("The model is already an ensemble. Transform the network it was made from.")
    options = check_options(n, groups, split, shared_groups, input_size, widths, tolerance, init, head, seed)
    with torch.inference_mode(False), torch.random.fork_rng(devices=[], enabled=seed is not None):
        if options.seed is not None:
            torch.default_generator.manual_seed(options.seed)
        if options.widths == "latency":
            require_real_weights(source)
        build = _analysed(source, options)
        return match_latency(source, build, options.tolerance) if options.widths == "latency" else build(1)


def _analysed(source: nn.Module, options: Options) -> Callable[[float], Ensemble]:
    """Makes the ensemble whose branches spend a given share of their budget."""
    traced = trace(source, options.input_size or default_input_size(source), is_leaf)
    split = split_trace(traced, options.split)
    return partial(_build, source, options, traced, split, analyse(traced, split))


def _build(
    source: nn.Module, options: Options, traced: Trace, split: Split, channels: Channels, share: float
) -> Ensemble:
    n, weight = len(options.groups), first_weight(source)
    decision = decide(traced, channels, split, options, head_cost(options.head, n, traced.classes), share)

    solution, fresh = decision.solution, FreshWeights(source)
    draws = [fresh.draw] * n
    if options.init == "inherit":
        inheritance = Inheritance(source, channels, split, fresh)
        draws = [inheritance.branch(choice, solution.trunk).draw for choice in solution.branches]
    builder = Builder(source, traced, channels, split, fresh)
    ensemble = Ensemble(
        builder.trunk(solution.trunk, regrouped=options.shared_groups > 1),
        map(builder.branch, solution.branches, draws),
        make_head(options.head, n, traced.classes).to(weight.device, weight.dtype).train(source.training),
        decision.plan,
        traced.classes,
    )
    ensemble.training = ensemble.branches.training = source.training
    info = ModelInfo.of(source).with_changes(
        num_classes=traced.classes, input_size=decision.plan.input_size, calibration=None, libraries=None
    )
    info.attach_to(ensemble)
    _require_that_it_runs(ensemble)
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
