"""Build each way to serve the models as an ONNX file, and score it."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch import nn

from branchify._utils.text import visible
from branchify.core.info import ModelInfo, input_size_of
from branchify.core.seen import SeenImages, all_of
from branchify.decide.exit_thresholds import fit_exits
from branchify.engines.export import EXITS_KEY, exported, noted_in
from branchify.engines.int8 import Quantizer
from branchify.engines.onnx_files import open_onnx
from branchify.errors import BranchifyError
from branchify.metrics.wording import in_a_sentence, number
from branchify.workflows.deploy.given_models import Source
from branchify.workflows.deploy.judge import Judge

_RANGE_IMAGES = 64
# Exits are fitted without the labels, which then judge them fairly. Of the answers that change, at most about
# half turn wrong.
_CHANGES_FOR_A_LOSS = 2


@dataclass(frozen=True)
class Built:
    source: Source
    int8: bool
    exits: dict[str, Any] | None  # what `early_exit` fitted
    file: Path
    scores: dict[str, float]

    @property
    def name(self) -> str:
        return _name(self.source, self.exits is not None, self.int8)


@dataclass
class Builder:
    judge: Judge
    folder: Path
    spent: SeenImages  # the images that choose or calibrate, which each file records
    max_drop: float
    may_exit_early: bool
    built: list[Built] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why a candidate does not apply

    def build(self, sources: Sequence[Source]) -> None:
        for position, source in enumerate(sources, 1):
            say(f"Model {position} of {len(sources)}: {source.name}")
            self._attempt(source.name, partial(self._build_from, source))

    def _build_from(self, source: Source) -> None:
        if (network := source.build()) is None:
            raise BranchifyError("The models differ in their architecture, or did not start from one model.")
        info, inputs = ModelInfo.of(network), self.judge.batches.inputs
        task = self.judge.task_of(network)
        info.with_changes(task=task, chosen_by=all_of([info.chosen_by, self.spent])).attach_to(network)
        content = self._add(source, False, _as_onnx(network))

        def in_int8() -> None:
            quantizer = self._quantizer(network, inputs(2 * _RANGE_IMAGES))
            self._add(source, True, quantizer.quantized(content))

        self._attempt(_name(source, False, True), in_int8)
        if self.may_exit_early:
            self._attempt(_name(source, True, False), partial(self._with_exits, source, network))

    def _with_exits(self, source: Source, network: nn.Module) -> None:
        inputs = self.judge.batches.inputs
        changes = self.max_drop * (_CHANGES_FOR_A_LOSS if self.judge.batches.has_labels else 1)
        quick = fit_exits(network, inputs(), min(changes, 0.5))
        if not quick.fitted["pays"]:
            raise BranchifyError("No first stage is both cheap and sure enough to pay.")
        self._add(source, False, _as_onnx(quick))

        def in_int8() -> None:
            quantizer = self._quantizer(quick, chain(inputs(_RANGE_IMAGES), inputs()))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "With INT8")
                self._add(source, True, _as_onnx(quick, quantizer))

        self._attempt(_name(source, True, True), in_int8)

    def _quantizer(self, model: nn.Module, inputs: Iterator[Any]) -> Quantizer:
        return Quantizer(model, inputs, input_size_of(model), range_inputs=_RANGE_IMAGES)

    def _add(self, source: Source, int8: bool, content: bytes) -> bytes:
        file = self.folder / f"candidate{len(self.built)}.onnx"
        file.write_bytes(content)
        exits = noted_in(file, EXITS_KEY)
        if exits and not exits["pays"]:
            raise BranchifyError("In INT8, no first stage is both cheap and sure enough to pay.")
        scores = self.judge.scores(self.judge.evaluation(open_onnx(file)))
        self.built.append(built := Built(source, int8, exits, file, scores))
        main, value = next(iter(scores.items()))
        say(f"  {built.name}: {in_a_sentence(main)} {number(value)}")
        return content

    def _attempt(self, name: str, step: Callable[[], None]) -> None:
        """Only the user's own model must work."""
        try:
            step()
        except BranchifyError as error:
            if not self.built:
                raise
            self.skipped[name] = str(error)
            say(f"  {name}: left out. {error}")


def say(progress: str) -> None:
    print(visible(progress), file=sys.stderr, flush=True)


def _as_onnx(model: nn.Module, quantizer: Quantizer | None = None) -> bytes:
    return exported(model, ".onnx", input_size_of(model), quantizer=quantizer)[0]


def _name(source: Source, exits_early: bool, int8: bool) -> str:
    return source.name + ", early exit" * exits_early + ", INT8" * int8
