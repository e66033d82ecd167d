"""Early exit in an engine. Engines want a fixed graph, so each stage is one, and Python routes the rows."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from branchify._utils.introspect import first_weight, format_size, private_copy
from branchify.engines.accelerate import Settings, accelerate
from branchify.engines.capture import ordinary_modes
from branchify.engines.interface import Tensors
from branchify.engines.served import Deciding, Outputs, WithFeatures, network_of
from branchify.errors import BranchifyError, summarise
from branchify.nn.early_exit import EarlyExit, run_stages
from branchify.nn.predictor import Predictor

ExitStage = tuple[nn.Module, Tensors]  # with an example of its inputs


def exits_early(model: nn.Module) -> bool:
    return isinstance(network_of(model), EarlyExit)


def stages_of(model: nn.Module, example: Tensor) -> tuple[list[ExitStage], ExitStage | None]:
    """A stage for each branch, and the decisions after them if the model is a predictor.

    If they read features, the first stage gives those as its last output.
    """
    own = private_copy(model).eval()
    network = network_of(own)
    assert isinstance(network, EarlyExit)
    stages: list[ExitStage] = []
    inputs: Tensors = (example,)
    with ordinary_modes(first_weight(network).device):
        for stage in network.stages():
            stages.append((stage, inputs))
            answer, *rest = _run(stage, inputs)
            inputs = tuple(rest[1:])  # every row goes on, in doubt or not
    if not isinstance(own, Predictor):
        return stages, None
    if not own.reads_features:
        return stages, (Deciding(own), (answer,))
    stages[0] = WithFeatures(stages[0][0], network, own.feature_paths), (example,)
    with ordinary_modes(answer.device):
        return stages, (Deciding(own), (answer, _run(*stages[0])[-1]))


def _run(stage: nn.Module, inputs: Tensors) -> Tensors:
    try:
        return tuple(stage(*(x.clone() for x in inputs)))
    except Exception as error:
        given = inputs[0]
        found = f"inputs of {format_size(given.shape[1:])}" if isinstance(given, Tensor) else "the example"
        raise BranchifyError(
            f"The model does not run on {found} ({summarise(error)}). Give a batch that it takes."
        ) from error


class AcceleratedStages:
    """Like `Accelerated`. The first stage runs for every input, so it chooses the engine for all."""

    def __init__(self, model: nn.Module, example: Tensor, settings: Settings) -> None:
        (first, *later), deciding = stages_of(model, example)
        lead = accelerate(*first, settings)
        self.engine, self.milliseconds, self.refusals = lead.engine, lead.milliseconds, lead.refusals
        same_engine = replace(settings, engine=lead.engine)
        self._stages = [lead, *(accelerate(*stage, same_engine) for stage in later)]
        self._decide = deciding and accelerate(*deciding, Settings(lead.engine))
        self._has_features = isinstance(first[0], WithFeatures)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Outputs:
        first = list(self._stages[0](x))
        features = [first.pop()] if self._has_features else []
        answers, _ = run_stages([lambda _: tuple(first), *self._stages[1:]], x)
        return Outputs(self._decide(answers, *features) if self._decide else None, answers)
