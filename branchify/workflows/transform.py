"""The one call that turns a CNN into an ensemble."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal

from torch import nn

from branchify._utils.checks import check_choice
from branchify._utils.introspect import taking_its_input_first, unwrap
from branchify.core.answer import wrong_kind
from branchify.core.detectors import is_detector
from branchify.engines.accelerate import ENGINES, Engine
from branchify.engines.engine_model import EngineModel
from branchify.engines.stopwatch import Stopwatch
from branchify.errors import BranchifyError
from branchify.nn.early_exit import EarlyExit
from branchify.nn.ensemble import Ensemble
from branchify.nn.plan import Plan
from branchify.nn.predictor import Predictor
from branchify.nn.stack import Stack
from branchify.rewrite.fit.following import is_poor
from branchify.rewrite.options import Options, check_options
from branchify.rewrite.parts import rewrite_detector, rewrite_part
from branchify.rewrite.pipeline import rewrite


def transform(
    model: nn.Module,
    n: int | None = None,
    groups: Sequence[int] | None = None,
    *,
    part: str | None = None,
    split: str | None = None,
    shared_groups: int = 1,
    input_size: Sequence[int] | None = None,
    widths: Literal["parity", "paper", "latency", "legacy"] = "parity",
    engine: Engine = "auto",
    tolerance: float = 0.02,
    init: Literal["fresh", "inherit", "fit"] | None = None,
    data: Iterable[Any] | None = None,
    head: Literal["mean", "linear", "attention"] = "mean",
    seed: int | None = None,
) -> Ensemble | Any:
    """Rewrite a CNN into a shared trunk and `n` narrower branches that together cost what it did.

    Args:
        model: A CNN for images, videos, volumes or signals, with one head, several or none, or one of
            torchvision's detectors. It is left untouched, and the result is called as it is.
        n: The number of branches. Defaults to the length of `groups`, or to 3.
        groups: The group count of each branch. Defaults to 1 to `n`.
        part: The path of a submodule that takes one tensor, such as "backbone". The result is then a copy of
            the model with that part branched. `input_size` and `data` are still the whole model's.
        split: The path of the module where the branches start. With `data` it defaults to the earliest from
            which the ensemble still follows the source, and in a fit without data to a late one. Otherwise
            it defaults to the last two stages; to the last one in a depthwise or densely connected network;
            and in an encoder-decoder, to the encoder's end and the whole decoder.
        shared_groups: Groups in the trunk. With 1 the trunk keeps its weights.
        input_size: (channels, height, width), (channels, length) or (channels, depth, height, width) at
            which MACs are matched. Defaults to the model's own configuration, else a usual size.
        widths: "parity" solves for equal cost. "paper" applies the paper's formula, whatever it costs.
            "latency" times other splits, alignments and groups, and then narrower branches, until after
            `optimize` the ensemble takes the source's time on its device. That takes minutes.
            "legacy" gives the first release's plan, only to load a state_dict that it made.
        engine: For widths="latency": what to time in, as for `optimize`. "auto" is the source's fastest.
        tolerance: The relative gap allowed in parameters and in MACs.
        init: "fit" solves the branches' weights so that the ensemble predicts like the source at once, and
            `plan.fit` says how closely. It is the default with `data`, and for a trained source. "fresh"
            draws them the way the source's were drawn, and is the default for an untrained one. "inherit"
            starts each branch from its own selection of the source's channels.
        data: Batches of inputs, or of (inputs, labels), prepared as the model takes them. It is read once,
            labels are not used, and about 1,000 inputs are enough. Their shape is the default `input_size`.
            Without it a fit uses generated inputs, and keeps less.
        head: How the branches' logits are combined.
        seed: Seeds the new weights and leaves torch's generator alone. Without it they follow
            `torch.manual_seed`.

    Raises:
        BranchifyError: An argument is wrong, the model cannot be traced, the budget cannot be met, or
            the ensemble follows its source from no split.
    """
    source = unwrap(model)
    if isinstance(source, Predictor):
        raise BranchifyError("The model is calibrated. Transform its .model, and calibrate the result.")
    if isinstance(source, Stack):
        raise wrong_kind(
            source, "transform", "Transform one member, or the student that `distil` makes of it."
        )
    if isinstance(source, EarlyExit):
        raise wrong_kind(source, "transform", "Transform its .model, and give the result an early exit.")
    if isinstance(source, EngineModel):
        raise wrong_kind(source, "transform", "Transform the network that it was made from.")
    if isinstance(source, Ensemble) or isinstance(vars(source).get("plan"), Plan):
        raise BranchifyError("The model is already an ensemble. Transform the network it was made from.")
    options = check_options(n, groups, split, shared_groups, input_size, widths, tolerance, init, head, seed)
    if check_choice("engine", engine, ENGINES) != "auto" and widths != "latency":
        raise BranchifyError('engine says where widths="latency" is timed. Add that, or leave engine out.')
    branched = partial(_branched, engine)
    if part is not None:
        return rewrite_part(source, part, options, data, branched)
    if is_detector(source):
        return rewrite_detector(source, options, data, branched)
    return branched(taking_its_input_first(source), options, data)


def _branched(engine: Engine, source: nn.Module, options: Options, data: Iterable[Any] | None) -> Ensemble:
    ensemble = rewrite(source, options, data, partial(Stopwatch, source, engine=engine))
    if (report := ensemble.plan.fit) and is_poor(report):
        warnings.warn(
            f"The ensemble follows its source poorly: {report.summary()}. Give more inputs as data, split "
            "later, use fewer branches or groups, or fine-tune it before use.",
            stacklevel=3,
        )
    return ensemble
