"""Early exit in an engine. Engines want a fixed graph, so each stage is one, and Python routes the rows."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat

import torch
from torch import Tensor, nn

from branchify._utils.introspect import first_weight, format_size, private_copy
from branchify.core.features import feature_paths
from branchify.decide.exit_thresholds import describe_exits, refit_exits
from branchify.engines.accelerate import Accelerated, Settings, accelerate
from branchify.engines.capture import ordinary_modes
from branchify.engines.int8 import Quantizer
from branchify.engines.interface import Tensors
from branchify.engines.served import Deciding, Outputs, WithFeatures, network_of
from branchify.errors import BranchifyError, summarise
from branchify.nn.early_exit import EarlyExit, StageCall, run_stages
from branchify.nn.predictor import Predictor

Part = tuple[nn.Module, Tensors]  # with an example of its inputs

_ROWS_AT_A_TIME = 16


def exits_early(model: nn.Module) -> bool:
    return isinstance(network_of(model), EarlyExit)


class Stages:
    """Our own copy of a model with early exit, in the parts that an engine runs.

    With `has_features` the first stage gives them as its last output. A predictor's `deciding` follows the
    last stage, and a model without one gives features only if `with_features` asks.
    """

    def __init__(self, model: nn.Module, example: Tensor, with_features: bool = False) -> None:
        own = private_copy(model).eval()
        quick = network_of(own)
        assert isinstance(quick, EarlyExit)
        self.quick = quick
        if isinstance(own, Predictor):
            paths = own.feature_paths if own.reads_features else None
        else:
            paths = (feature_paths(quick, example.shape[1:]) or None) if with_features else None
        self.has_features = paths is not None
        self.parts: list[Part] = []
        with ordinary_modes(first_weight(quick).device):
            inputs: Tensors = (example,)
            for stage in quick.stages():
                self.parts.append((stage, inputs))
                answer, *rest = _run(stage, inputs)
                inputs = tuple(rest)  # every row goes on, in doubt or not
            if paths is not None:
                self.parts[0] = WithFeatures(self.parts[0][0], quick, paths), (example,)
            features = _run(*self.parts[0])[-1:] if self.has_features else ()
        self.deciding: Part | None = (
            (Deciding(own), (answer, *features)) if isinstance(own, Predictor) else None
        )

    def quantizers(self, quantizer: Quantizer) -> Iterator[Callable[[bytes], bytes]]:
        """One for each stage, whose ranges are set by what the stage before hands on."""
        inputs: Tensors = (quantizer.for_ranges,)
        for stage in self.quick.stages():
            yield partial(quantizer.quantized, inputs=inputs)
            if not stage.is_last:
                chunks = zip(*(tensor.split(_ROWS_AT_A_TIME) for tensor in inputs), strict=True)
                with torch.no_grad():
                    inputs = tuple(
                        map(torch.cat, zip(*(_run(stage, rows)[1:] for rows in chunks), strict=True))
                    )

    def refit(self, quantized: Sequence[StageCall], quantizer: Quantizer) -> bool:
        """Fits the thresholds to the stages that will be served. False if those no longer pay."""
        first, *later = quantized
        without_features = (lambda x: first(x)[:-1]) if self.has_features else first
        refit_exits(self.quick, [without_features, *later], quantizer.held_out())
        if has_changed := len(self.quick.stages()) != len(quantized):
            warnings.warn(f"With INT8: {describe_exits(self.quick.fitted)}", stacklevel=2)
        return not has_changed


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

    def __init__(
        self, model: nn.Module, example: Tensor, settings: Settings, quantizer: Quantizer | None
    ) -> None:
        stages = Stages(model, example, with_features=True)
        self._accelerate(stages, settings, quantizer)
        if quantizer and not stages.refit(self._stages, quantizer):
            stages = Stages(stages.quick, example, with_features=True)
            self._accelerate(stages, settings, quantizer)
        lead, self.quick, self._has_features = self._stages[0], stages.quick, stages.has_features
        self.engine, self.milliseconds, self.refusals = lead.engine, lead.milliseconds, lead.refusals
        self._decide = stages.deciding and accelerate(*stages.deciding, Settings(lead.engine))

    def _accelerate(self, stages: Stages, settings: Settings, quantizer: Quantizer | None) -> None:
        self._stages: list[Accelerated] = []
        quantizers = stages.quantizers(quantizer) if quantizer else repeat(None)
        for part, quantize in zip(stages.parts, quantizers, strict=False):
            self._stages.append(accelerate(*part, replace(settings, quantize=quantize)))
            settings = replace(settings, engine=self._stages[0].engine)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Outputs:
        first = list(self._stages[0](x))
        features = [first.pop()] if self._has_features else []
        answers, _ = run_stages(self.quick, [lambda _: tuple(first), *self._stages[1:]], x)
        if self._decide:
            return Outputs(self._decide(answers, *features), answers)
        return Outputs(None, answers, None, *features)
