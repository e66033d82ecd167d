"""Score models on some images: by their labels, or without any by agreement with one model."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from branchify.core.running import answers
from branchify.core.task import Task
from branchify.core.task_finding import task_of
from branchify.data.images import ImageBatches
from branchify.engines.int8_change import agreement_in, as_labels
from branchify.metrics.evaluation import Evaluation, evaluation_of, headline

AGREEMENT = "agreement"


@dataclass(frozen=True)
class Judge:
    batches: ImageBatches
    task: Task
    stand_ins: list[Tensor] | None = None  # for labels

    def following(self, model: nn.Module) -> "Judge":
        """For images without labels."""
        task = self.task_of(model)
        labels = (as_labels(answer, task).cpu() for _, answer in answers(model, self.batches, task))
        return replace(self, stand_ins=[each if each.is_floating_point() else each.int() for each in labels])

    def evaluation(self, model: nn.Module) -> Evaluation:
        labelled = (
            self.batches
            if self.stand_ins is None
            else zip(self.batches.inputs(), self.stand_ins, strict=True)
        )
        return evaluation_of(model, labelled, self.task_of(model))

    def scores(self, evaluation: Evaluation) -> dict[str, float]:
        """The main one comes first."""
        scores = evaluation.scores()
        if self.stand_ins is not None:
            return {AGREEMENT: agreement_in(scores)}
        return {headline(scores): scores[headline(scores)]} | scores

    def task_of(self, model: nn.Module) -> Task:
        """A stack gives logits, even of members that end in a softmax."""
        own = task_of(model, next(self.batches.inputs())[:2], assumed=self.task.kind)
        return replace(own, ignore_index=self.task.ignore_index)
