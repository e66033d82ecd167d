"""Branch the part of a model that is a tensor program, and leave the rest to the model's own code."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.ssd import SSD

from branchify._utils.checks import InputSize
from branchify._utils.dry_run import RunFailed, dry_run
from branchify._utils.introspect import eager_copy, first_weight, format_size, private_copy
from branchify.core.batches import read_inputs
from branchify.core.detectors import is_two_stage
from branchify.core.info import ModelInfo, input_size_of
from branchify.cost.detectors import run_all_layers
from branchify.errors import BranchifyError, did_you_mean, summarise
from branchify.nn.backbone import Backbone
from branchify.nn.detector import MAP_SIZES, Detector
from branchify.rewrite.options import Options

Rewrite = Callable[[nn.Module, Options, Iterable[Any] | None], Any]


class BackboneAndHead(nn.Module):
    """All the layers of a dense detector. Its maps have the channels first, as any other scores do."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.backbone, self.head, self.training = detector.backbone, detector.head, detector.training

    def forward(self, batch: Tensor) -> dict[str, Any]:
        features = self.backbone(batch)
        levels = list(features.values()) if isinstance(features, dict) else [features]
        maps = {name: values.transpose(1, 2) for name, values in self.head(levels).items()}
        return maps | {MAP_SIZES: [(level.size(2), level.size(3)) for level in levels]}


def rewrite_detector(
    source: Any, options: Options, data: Iterable[Any] | None, rewrite: Rewrite
) -> nn.Module:
    if is_two_stage(source):
        # The pyramid has few weights and the largest maps, so it is better shared.
        path = "backbone.body" if hasattr(source.backbone, "fpn") else "backbone"
        return rewrite_part(source, path, options, data, rewrite)
    if not isinstance(source, RetinaNet | FCOS | SSD):
        raise BranchifyError(f"{type(source).__name__} is no detector that we know. Pass part='backbone'.")
    size, ensemble = _branched(source, "backbone", BackboneAndHead(source), options, data, rewrite)
    return _described(Detector(private_copy(source), ensemble), source, ensemble, size)


def rewrite_part(
    source: nn.Module, path: str, options: Options, data: Iterable[Any] | None, rewrite: Rewrite
) -> nn.Module:
    """A copy of the model, with a backbone in place of the submodule at `path`."""
    parts = dict(source.named_modules(remove_duplicate=False))
    if not isinstance(path, str) or not path or path not in parts:
        raise BranchifyError(
            f"part must be the path of a submodule, such as {next(iter(source._modules), 'backbone')!r}; "
            f"got {path!r}.{did_you_mean(str(path), parts)}"
        )
    options = replace(options, split=options.split and options.split.removeprefix(f"{path}."))
    size, ensemble = _branched(source, path, parts[path], options, data, rewrite)
    result = private_copy(source)
    for place in (place for place, module in parts.items() if module is parts[path]):
        result.set_submodule(place, ensemble)
    _require_only_calls(result, source, path, size)
    return _described(result, source, ensemble, size)


def _branched(
    source: nn.Module,
    path: str,
    network: nn.Module,
    options: Options,
    data: Iterable[Any] | None,
    rewrite: Rewrite,
) -> tuple[InputSize, Backbone]:
    """`network` takes what the module at `path` does. The size is that of the whole model's input."""
    size, inputs = options.input_size or input_size_of(source), None
    if data is not None:
        batches = read_inputs(data)
        if (first := next(batches, None)) is not None:
            size = options.input_size or tuple(first[0].shape)
        inputs = _reaching(source, path, first, batches)
    try:
        inner = dry_run(source, size, partial(_input_of, path)).shape[1:]
    except RunFailed as failure:
        raise BranchifyError(
            f"With one input of size {format_size(size)} the model does not get as far as {path}: {failure}. "
            f"Check input_size. If it needs other arguments too, transform {path} by itself and put that in."
        ) from failure.__cause__
    return size, rewrite(network, replace(options, input_size=tuple(inner), is_part=True), inputs)


class _Reached(BaseException):
    """Ends a forward early. The model's own `except Exception` must not stop it."""


def _input_of(path: str, model: nn.Module, inputs: Any) -> Tensor:
    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Reached(*args, *kwargs.values())

    try:
        with model.get_submodule(path).register_forward_pre_hook(stop, with_kwargs=True):
            model(inputs)
    except _Reached as reached:
        if len(reached.args) == 1 and isinstance(batch := reached.args[0], Tensor):
            return batch
        raise ValueError("a part must be called with one tensor, and nothing else") from None
    raise ValueError("the part is never called as a whole")


def _reaching(source: nn.Module, path: str, first: Any, rest: Iterator[Any]) -> Iterator[Tensor]:
    """What the part is given for each input. They go in one at a time, so that none is padded to another."""
    probe, weight = eager_copy(source).eval(), first_weight(source)
    for batch in chain([] if first is None else [first], rest):
        for index in range(len(batch)):
            one = batch[index : index + 1]
            try:
                with torch.no_grad():
                    given = _input_of(
                        path, probe, [one[0].to(weight)] if isinstance(one, list) else one.to(weight)
                    )
            except Exception as error:
                raise BranchifyError(
                    f"The model does not run on an input of shape {tuple(one[0].shape)} from data "
                    f"({summarise(error)}). Give the inputs as its forward takes them."
                ) from error
            yield given


def _require_only_calls(result: nn.Module, source: nn.Module, path: str, size: InputSize) -> None:
    try:
        dry_run(result, size, run_all_layers)
    except RunFailed as failure:
        with suppress(RunFailed):  # if the source needs more than a blank input too, there is no telling
            dry_run(source, size, run_all_layers)
            raise BranchifyError(
                f"The model does not run once {path} is branched: {failure}. It must only call that part, "
                "and not reach into it. Choose a part around that code, or inside it."
            ) from failure.__cause__


def _described(result: nn.Module, source: nn.Module, ensemble: Backbone, size: InputSize) -> nn.Module:
    if not hasattr(result, "plan"):
        vars(result)["plan"] = ensemble.plan
    return (
        ModelInfo.of(source).with_changes(input_size=size, calibration=None, libraries=None).attach_to(result)
    )
