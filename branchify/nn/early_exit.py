"""The module that `early_exit` returns, and the fixed-shape stages that engines run in its place."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.pickling import stored
from branchify.core.answer import Answer, Answering
from branchify.core.outputs import as_rows, main_output
from branchify.core.task import Task
from branchify.nn.ensemble import Ensemble

# A stage gives its answer. All but the last add which inputs are in doubt, and what the next one needs.
StageCall = Callable[..., tuple[Tensor, ...]]


@stored
class EarlyExit(Answering):
    """Runs an ensemble's branches one by one, each only on the inputs still in doubt. Use `early_exit`.

    Attributes:
        order: The branches, in the order in which they run.
        thresholds: After each but the last, the gap between the top two mean logits that settles an input.
        fitted: On the validation data: both accuracies, the share of inputs that each branch settles, and
            the mean and worst MACs as a multiple of the source's.
    """

    noun = "a model with early exit"

    def __init__(self, model: Ensemble, gives_probabilities: bool, batch_sizes_at: Sequence[int]) -> None:
        """`batch_sizes_at` says which of the trunk's outputs are the batch size, and not a tensor."""
        super().__init__()
        self.model = model
        self.gives_probabilities, self.batch_sizes_at = gives_probabilities, tuple(batch_sizes_at)
        self.order = tuple(range(len(model.branches)))
        self.thresholds = (inf,) * (len(self.order) - 1)
        self.fitted: dict[str, Any] = {}

    def forward(self, x: Tensor) -> Tensor:
        """(B, classes): for each input, the mean output of the branches that it needed."""
        return run_stages(self.stages(), x)[0]

    def answer(self, x: Tensor, task: Task) -> Answer:
        return Answer.of(self(x), task, x.shape[0])

    def wrapped(self) -> nn.Module:
        return self.model

    def first_pass(self) -> nn.Module:
        return self.stages()[0]

    def built_for(self) -> Task:
        return Task.of_classifier(self.model.num_classes, self.gives_probabilities)

    def branches_run(self, x: Tensor) -> Tensor:
        """How many branches each input needs, (B,)."""
        return run_stages(self.stages(), x)[1]

    def stages(self) -> list["ExitStage"]:
        return [ExitStage(self, position) for position in range(len(self.order))]


class ExitStage(nn.Module):
    """One branch, with the trunk if it is the first. Nothing in it depends on a tensor's values."""

    def __init__(self, whole: EarlyExit, position: int) -> None:
        super().__init__()
        ensemble = whole.model
        self.training = whole.training
        self.trunk = None if position else ensemble.trunk
        self.branch = ensemble.branches[whole.order[position]]
        is_last = position == len(whole.thresholds)
        self.head = ensemble.head if is_last else None
        self.threshold = inf if is_last else whole.thresholds[position]
        self.order, self.classes = whole.order, ensemble.num_classes
        self.batch_sizes_at = whole.batch_sizes_at
        self.task = whole.built_for()

    def forward(self, first: Tensor, *features: Tensor) -> tuple[Tensor, ...]:
        """The first stage takes the inputs. The others take the members so far, and the trunk's features."""
        if self.trunk is not None:
            members, crossing = [], self.trunk(first)
            features = tuple(value for value in as_tuple(crossing) if isinstance(value, Tensor))
        else:
            members, crossing = list(first.unbind(1)), self._as_the_trunk_gave(features)
        members.append(as_rows(main_output(self.branch(crossing)), self.classes))

        if self.head is not None:
            by_branch = [members[self.order.index(branch)] for branch in range(len(members))]
            return (self.head(torch.stack(by_branch)),)
        so_far = torch.stack(members, 1)
        answer = so_far.mean(1)
        in_doubt = ~(margin(self.task.logits(answer)) >= self.threshold)
        return answer, in_doubt, so_far, *features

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


def run_stages(stages: Sequence[StageCall], x: Tensor) -> tuple[Tensor, Tensor]:
    """The answers, and how many stages each took."""
    answers, *carried = stages[0](x)
    rows = torch.arange(len(answers), device=answers.device)
    counts = torch.ones_like(rows)
    for stage in stages[1:]:
        in_doubt, *carried = carried
        kept = in_doubt.nonzero()[:, 0]
        if not len(kept):
            break
        if len(kept) < len(rows):
            rows, carried = rows[kept], [tensor[kept] for tensor in carried]
        better, *carried = stage(*carried)
        answers = answers.index_copy(0, rows, better)
        counts[rows] += 1
    return answers, counts
