"""The module that `early_exit` returns, and the fixed-shape stages that engines run in its place."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from branchify._utils.introspect import format_size
from branchify._utils.pickling import stored
from branchify.core.answer import Answer, Answering
from branchify.core.outputs import as_rows, main_output
from branchify.core.task import Task
from branchify.nn.ensemble import Ensemble
from branchify.nn.stack import Stack

Size = tuple[int, ...]  # a height and a width
# A stage gives its answer. All but the last add the next stage's inputs.
StageCall = Callable[..., tuple[Tensor, ...]]

_LEAST_WEIGHT = 1e-12  # a member without weight still answers while it is the only one that has run


@stored
class EarlyExit(Answering):
    """Runs a model in stages, each only on the inputs that are still in doubt. Use `early_exit`.

    Attributes:
        smaller: The size to which a first stage shrinks the image, if any. A stack runs one member on it.
        order: The branches or members that follow, one in each stage. If empty, the whole model follows.
        thresholds: After each stage but the last, the gap between the top two logits that settles an input.
        fitted: On the validation data: the stages, the share of inputs that each settles, the mean and worst
            MACs, the accuracy and agreement, and whether `max_drop` is a bound.
    """

    noun = "a model with early exit"
    # Files of format 2 have neither.
    smaller: Size | None = None
    outputs: int | None = None

    def __init__(
        self, model: nn.Module, outputs: int, gives_probabilities: bool, batch_sizes_at: Sequence[int] = ()
    ) -> None:
        """`batch_sizes_at` says which outputs of an ensemble's trunk are the batch size, and not a tensor."""
        super().__init__()
        self.model, self.outputs = model, outputs
        self.gives_probabilities, self.batch_sizes_at = gives_probabilities, tuple(batch_sizes_at)
        self.order: tuple[int, ...] = ()
        self.thresholds: tuple[float, ...] = ()
        self.fitted: dict[str, Any] = {}

    def forward(self, x: Tensor) -> Tensor:
        """(B, classes): for each input, the answer of the first stage that was sure enough."""
        return run_stages(self, self.stages(), x)[0]

    def answer(self, x: Tensor, task: Task) -> Answer:
        return Answer.of(self(x), task, x.shape[0])

    def wrapped(self) -> nn.Module:
        return self.model

    def first_pass(self) -> nn.Module:
        return self.stages()[0]

    def built_for(self) -> Task:
        return Task.of_classifier(self.classes, self.gives_probabilities)

    @property
    def classes(self) -> int:
        return self.outputs or int(vars(self.model)["num_classes"])

    def stages_run(self, x: Tensor) -> Tensor:
        """How many stages each input needs, (B,)."""
        return run_stages(self, self.stages(), x)[1]

    branches_run = stages_run

    def stages(self) -> list["ExitStage"]:
        return stages_for(self, self.smaller, self.order)


def stages_for(quick: EarlyExit, smaller: Size | None, order: Sequence[int]) -> list["ExitStage"]:
    first = [SmallerImage(quick, smaller, order)] if smaller else []
    if not order:
        return [*first, WholeModel(quick)]
    kind = NextMember if isinstance(quick.model, Stack) else NextBranch
    return [*first, *(kind(quick, order, position) for position in range(len(order)))]


class ExitStage(nn.Module):
    """Holds only the layers that it runs. Nothing in it depends on a tensor's values."""

    def __init__(self, quick: EarlyExit, title: str, is_last: bool) -> None:
        super().__init__()
        self.training, self.title, self.is_last = quick.training, title, is_last
        self.task, self.classes = quick.built_for(), quick.classes

    def rows(self, output: Any) -> Tensor:
        return as_rows(main_output(output), self.classes)

    def joined(self, members: Tensor) -> Tensor:
        """The answer of a stage before the last, from the branches or members that have run."""
        return members.mean(0)

    def given(self, answer: Tensor, *carried: Tensor) -> tuple[Tensor, ...]:
        return (answer,) if self.is_last else (answer, *carried)


class WholeModel(ExitStage):
    def __init__(self, quick: EarlyExit) -> None:
        super().__init__(quick, "the whole model", is_last=True)
        self.network = quick.model

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.given(self.rows(self.network(x)))


class SmallerImage(ExitStage):
    def __init__(self, quick: EarlyExit, size: Size, order: Sequence[int]) -> None:
        inner = NextMember(quick, order, 0) if order and isinstance(quick.model, Stack) else WholeModel(quick)
        super().__init__(quick, f"{inner.title} at {format_size(size)}", is_last=False)
        self.inner, self.size = inner, size

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        # Antialiasing would cost time, and the blur makes networks less accurate.
        return self.given(self.inner(F.interpolate(x, self.size, mode="bilinear"))[0], x)


class NextMember(ExitStage):
    """Mixes the members that have run as the stack mixes them all."""

    weights: Tensor

    def __init__(self, quick: EarlyExit, order: Sequence[int], position: int) -> None:
        super().__init__(quick, f"member {order[position]}", is_last=position == len(order) - 1)
        stack = quick.model
        assert isinstance(stack, Stack)
        self.member = stack.members[order[position]]
        self.member_task = Task(self.task.kind, gives_probabilities=stack.members_give_probabilities)
        weights = stack.weights[list(order[: position + 1])].float().clamp_min(_LEAST_WEIGHT)
        self.register_buffer("weights", weights / weights.sum())

    def forward(self, x: Tensor, *earlier: Tensor) -> tuple[Tensor, ...]:
        members = *earlier, self.member_task.logits(self.rows(self.member(x)))
        return self.given(self.joined(torch.stack(members)), x, *members)

    def joined(self, members: Tensor) -> Tensor:
        return self.task.mix(members, self.weights.to(members.device))


class NextBranch(ExitStage):
    """One branch, with the trunk if it is the first. Only the last stage has the ensemble's head."""

    def __init__(self, quick: EarlyExit, order: Sequence[int], position: int) -> None:
        super().__init__(quick, f"branch {order[position]}", is_last=position == len(order) - 1)
        ensemble = quick.model
        assert isinstance(ensemble, Ensemble)
        self.trunk = None if position else ensemble.trunk
        self.branch = ensemble.branches[order[position]]
        self.head = ensemble.head if self.is_last else None
        self.order, self.position, self.batch_sizes_at = tuple(order), position, quick.batch_sizes_at

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        """The first stage takes the inputs. The others take the members so far, and the trunk's features."""
        earlier, features = given[: self.position], given[self.position :]
        crossing = self._as_the_trunk_gave(features) if self.trunk is None else self.trunk(*given)
        members = *earlier, self.rows(self.branch(crossing))
        if self.head is not None:
            by_branch = [members[self.order.index(branch)] for branch in range(len(members))]
            return self.given(self.head(torch.stack(by_branch)))
        features = tuple(value for value in as_tuple(crossing) if isinstance(value, Tensor))
        return self.given(self.joined(torch.stack(members)), *members, *features)

    def _as_the_trunk_gave(self, features: tuple[Tensor, ...]) -> Any:
        values: list[Any] = list(features)
        for position in self.batch_sizes_at:
            values.insert(position, features[0].shape[0])
        return tuple(values) if len(values) > 1 else values[0]


def as_tuple(crossing: Any) -> tuple[Any, ...]:
    return crossing if isinstance(crossing, tuple) else (crossing,)


def margin(logits: Tensor) -> Tensor:
    """How far the top logit is above the next, or a single logit from zero."""
    if logits.shape[-1] == 1:
        return logits[..., 0].abs()
    top = logits.topk(2).values
    return top[..., 0] - top[..., 1]


def run_stages(quick: EarlyExit, stages: Sequence[StageCall], x: Tensor) -> tuple[Tensor, Tensor]:
    """The answers, and how many stages each took."""
    answers, *carried = stages[0](x)
    rows = torch.arange(len(answers), device=answers.device)
    counts, latest, task = torch.ones_like(rows), answers, quick.built_for()
    for stage, threshold in zip(stages[1:], quick.thresholds, strict=True):
        kept = (~(margin(task.logits(latest)) >= threshold)).nonzero()[:, 0]  # NaN is in doubt too
        if not len(kept):
            break
        if len(kept) < len(rows):
            rows, carried = rows[kept], [tensor[kept] for tensor in carried]
        latest, *carried = stage(*carried)
        answers = answers.index_copy(0, rows, latest)
        counts[rows] += 1
    return answers, counts
