"""What the trunk hands to the branches, for a sample of inputs and at any split."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.introspect import first_weight
from branchify.core.outputs import map_outputs
from branchify.core.running import fastest_layout
from branchify.errors import summarise
from branchify.loop import progress_bar
from branchify.rewrite.analyse.split import Split
from branchify.rewrite.build.builder import Builder, copied
from branchify.rewrite.fit.following import altered
from branchify.rewrite.fit.inputs import Sample, in_batches, wrong_shape
from branchify.rewrite.solve.cost_model import Choice
from branchify.rewrite.trace.node_facts import tensors_in

FEATURE_BYTES = 2**30  # for one split. Inputs whose features would take more are left out
_BATCH_VALUES, _LARGEST_BATCH = 2_500_000, 32  # of inputs: 16 images of 224 px
_MANY_VALUES = 10**7  # of inputs; the trunk is quick on fewer in any precision
_ROUNDING = 0.1  # of the differences between inputs: the most that half precision may change features by

FeatureBatch = tuple[Any, int]  # features, and of how many inputs
Run = Callable[[Any], Any]


@dataclass(frozen=True)
class Features:
    split: Split
    fitted: list[FeatureBatch]
    held_out: list[FeatureBatch]
    altered: list[FeatureBatch]  # of the held-out inputs
    is_generated: bool


def inputs_in(batches: Iterable[FeatureBatch]) -> int:
    return sum(count for _, count in batches)


def _bytes_in(batch: FeatureBatch) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(batch[0]))


class Trunks:
    """Runs the trunk once for several splits: a later one goes on from the features of an earlier."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self._kept: Features | None = None

    def keep(self, builder: Builder) -> None:
        """Hold the features at this split for the later ones, if all of them fit in memory."""
        self._kept = None
        trunk = self._trunk(builder)
        example = self.sample.fitted[0][None]
        if _bytes_in((trunk(example), 1)) * len(self.sample.fitted) <= FEATURE_BYTES:
            self._kept = self.at(builder)

    def at(self, builder: Builder) -> Features:
        kept, sample = self._kept, self.sample
        if kept and kept.split.name == builder.split.name:
            return kept
        if kept and _can_go_on(builder.split, kept.split):
            run: Run = _for_branches(builder.trunk_after(kept.split).eval(), builder.split)
            parts: list[Iterable[FeatureBatch]] = [kept.fitted, kept.held_out, kept.altered]
        else:
            self._kept, run = None, self._trunk(builder)
            others = [] if sample.is_generated else list(map(altered, sample.held_out))
            parts = [_stacked(inputs) for inputs in (sample.fitted, sample.held_out, others)]
        runs = [run] * 3  # the report is always measured in full precision
        if sum(map(Tensor.numel, sample.fitted)) > _MANY_VALUES:
            example, _ = self._kept.fitted[0] if self._kept else next(_stacked(sample.fitted[:4]))
            runs[0] = _quicker(run, example)
        inputs = len(sample.fitted) + len(sample.held_out) * (1 if sample.is_generated else 2)
        with progress_bar(f"Running the trunk up to {builder.split.name}", inputs) as count_one:
            fitted, held_out, unfamiliar = (
                list(_within(FEATURE_BYTES // share, way, part, count_one))
                for way, part, share in zip(runs, parts, (1, 8, 8), strict=True)
            )
        return Features(builder.split, fitted, held_out, unfamiliar, sample.is_generated)

    def _trunk(self, builder: Builder) -> Callable[[Tensor], Any]:
        trunk, device = builder.trunk(Choice(), regrouped=False).eval(), first_weight(builder.source).device
        rest, tried = builder.branch(Choice(), copied).eval(), set()
        layout = fastest_layout(nn.Sequential(trunk, rest).eval(), self.sample.fitted[0][None])

        def run(batch: Tensor) -> Any:
            if batch.shape[1:] not in tried:
                tried.add(batch.shape[1:])
                try:
                    rest(trunk(batch[:1].to(device, copy=True)))
                except (RuntimeError, ValueError, AssertionError) as error:
                    raise wrong_shape(batch.shape[1:], summarise(error)) from error
            return trunk(batch.to(device, memory_format=layout, copy=True))

        return _for_branches(run, builder.split)


def _for_branches(trunk: Run, split: Split) -> Run:
    """A pyramid's early maps are large, and the branches only hand them on. One value stands for each."""
    cut = split.eval_cut
    readers = ([user for user in node.users if user in cut.tail] for node in cut.crossing)
    are_handed_on = [[user.op for user in users] == ["output"] for users in readers]
    if not split.gives_features or not any(are_handed_on):
        return trunk
    return lambda batch: tuple(
        value.flatten(1)[:, :1].clone() if is_handed_on and isinstance(value, Tensor) else value
        for value, is_handed_on in zip(trunk(batch), are_handed_on, strict=True)
    )


def _quicker(run: Run, example: Any) -> Run:
    """In bfloat16 on a CPU that has it, if that changes little.

    The source's later layers get the same rounded features as the branches, so the targets stay exact.
    """
    like = tensors_in(example)[0]
    if not (like.is_cpu and like.dtype == torch.float32 and torch.cpu._is_avx512_bf16_supported()):
        return run

    def rounded(values: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            return map_outputs(lambda one: one.float() if one.dtype == torch.bfloat16 else one, run(values))

    with suppress(RuntimeError):  # an operation that has no such kernel
        pairs = zip(tensors_in(run(example)), tensors_in(rounded(example)), strict=True)
        if all(a.equal(b) or (a - b).norm() <= _ROUNDING * (a - a.mean(0)).norm() for a, b in pairs):
            return rounded
    return run


def _within(
    room: int, run: Run, batches: Iterable[FeatureBatch], count_one: Callable[[], None]
) -> Iterator[FeatureBatch]:
    """The results, until they take that many bytes."""
    for values, count in batches:
        yield (batch := (run(values), count))
        for _ in range(count):
            count_one()
        if (room := room - _bytes_in(batch)) <= 0:
            break


def _stacked(inputs: list[Tensor]) -> Iterator[FeatureBatch]:
    return ((batch, len(batch)) for batch in in_batches(inputs, _BATCH_VALUES, _LARGEST_BATCH))


def _can_go_on(later: Split, earlier: Split) -> bool:
    """Whether all that crosses at the later split can be had from what crosses at the earlier."""
    start, stop = earlier.eval_cut, later.eval_cut
    return len(stop.trunk) > len(start.trunk) and set(stop.crossing) & set(start.trunk) <= set(start.crossing)
