"""The routes through a model's stages that `early_exit` chooses from: what each costs, and answers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from branchify.core.answer import Answer
from branchify.core.running import as_input_of, run_batch, running_on
from branchify.errors import BranchifyError
from branchify.nn.early_exit import EarlyExit, Size, SmallerImage, StageCall, as_tuple, stages_for
from branchify.nn.ensemble import Ensemble
from branchify.nn.stack import Stack

_SCALES = (0.45, 0.58, 0.72)  # of an image's sides: 96, 128 and 160 pixels of 224

# By what gave them: the whole model, its members (B, N, classes), or a first stage on a smaller image.
Outputs = dict[str, Tensor]


class Route(NamedTuple):
    """As the attributes of `EarlyExit`. With neither, it is the model's own path."""

    smaller: Size | None = None
    order: tuple[int, ...] = ()


class Routes:
    """`macs` has each route, with what is spent by the end of each stage as a share of the whole model."""

    def __init__(self, quick: EarlyExit, inputs: Tensor) -> None:
        self._quick, example = quick, as_input_of(quick, inputs[:1])
        self._smaller: dict[str, SmallerImage] = {}
        stage_macs = {
            Route(None, order): macs_of(stages_for(quick, None, order), example)
            for order in [(), *_orders(quick, example)]
        }
        for route, later in list(stage_macs.items()):
            if not route.order and len(stage_macs) > 1 and isinstance(quick.model, Stack):
                continue  # all the members at once would only cost more than one by one
            for size in _smaller_sizes(example):
                if first := self._offered(SmallerImage(quick, size, route.order), example):
                    stage_macs[Route(size, route.order)] = [first, *later]
        whole = stage_macs[Route()][0]
        if not whole:
            raise BranchifyError("The model has no conv or linear layer, so early_exit has nothing to skip.")
        self.macs = {
            route: [total / whole for total in accumulate(each)] for route, each in stage_macs.items()
        }

    def _offered(self, stage: SmallerImage, example: Tensor) -> int | None:
        """Its MACs, unless the model takes one size alone, as where it flattens a map."""
        with suppress(BranchifyError, IndexError):
            answer = run_batch(stage, torch.cat([example, example])).logits
            if len(answer) == 2 and not answer.isnan().any():
                self._smaller[stage.title] = stage
                return macs_of([stage], example)[0]
        return None

    def outputs(self, inputs: Tensor, whole: Answer) -> Outputs:
        """All that any route would answer. `whole` holds the model's outputs as it gives them."""
        found = {title: run_batch(stage, inputs).logits for title, stage in self._smaller.items()}
        found |= {"whole": whole.logits, "members": whole.member_logits.transpose(0, 1)}
        return {name: output.cpu() for name, output in found.items()}

    def answers(self, route: Route, outputs: Outputs) -> Iterator[Tensor]:
        """Each stage's, as if no input left."""
        *early, _ = stages_for(self._quick, *route)
        if route.smaller:
            yield outputs[early.pop(0).title]
        for count, stage in enumerate(early, 1):
            yield stage.joined(outputs["members"][:, route.order[:count]].transpose(0, 1))
        yield outputs["whole"]


def macs_of(stages: Sequence[StageCall], example: Tensor) -> list[int]:
    macs, given = [], [example]
    # Under inference mode, operations reach the counter undecomposed and it sees no conv.
    with torch.inference_mode(False), torch.no_grad(), running_on(example):
        for stage in stages:
            with FlopCounterMode(display=False) as counter:
                given = list(stage(*(tensor.clone() for tensor in given))[1:])
            macs.append(counter.get_total_flops() // 2)
    return macs


def _smaller_sizes(example: Tensor) -> list[Size]:
    """Each side is a multiple of a power of two, so that the strides divide it as evenly as can be."""
    if example.ndim != 4 or not example.is_floating_point():
        return []

    def scaled(side: int, scale: float) -> int:
        step = 1 << max((side // 7).bit_length() - 1, 0)
        return max(round(side * scale / step), 1) * step

    sizes = (tuple(scaled(side, scale) for side in example.shape[2:]) for scale in _SCALES)
    return [size for size in dict.fromkeys(sizes) if size != example.shape[2:]]


def _orders(quick: EarlyExit, example: Tensor) -> list[tuple[int, ...]]:
    """Each branch or member first, then the others from the cheapest up, and from the heaviest down."""
    model = quick.model
    if isinstance(model, Stack):
        macs = [
            macs_of(stages_for(quick, None, [member]), example)[0] for member in range(len(model.members))
        ]
        ranked = sorted(range(len(macs)), key=lambda member: (macs[member], -model.weights[member].item()))
    elif isinstance(model, Ensemble) and batch_sizes_at(model, example) is not None:
        ranked = sorted(range(model.plan.n), key=lambda branch: model.plan.branches[branch].cost.macs)
    else:
        return []
    return [(first, *(other for other in ranked if other != first)) for first in ranked if len(ranked) > 1]


@torch.no_grad()
def batch_sizes_at(model: nn.Module, inputs: Tensor) -> list[int] | None:
    """Branches can be skipped only if all that a trunk hands on has a row for each input, or counts them."""
    if not isinstance(model, Ensemble):
        return None
    example = as_input_of(model, inputs[:1])
    for batch in (2, 3):
        values = as_tuple(model.trunk(example.repeat_interleave(batch, 0)))
        if not all(v.shape[:1] == (batch,) if isinstance(v, Tensor) else v == batch for v in values):
            return None
    return [position for position, value in enumerate(values) if not isinstance(value, Tensor)]
