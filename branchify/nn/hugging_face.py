"""What `transform` makes of an image classifier of transformers, which it does not import."""

from typing import Any

import torch
from torch import Tensor

from branchify._utils.pickling import stored
from branchify.core.outputs import main_output
from branchify.core.records import as_dicts, as_records
from branchify.core.task import TaskKind
from branchify.nn.ensemble import Ensemble
from branchify.nn.loss import SelfDistillationLoss

_PROBLEMS: dict[str | None, TaskKind] = {
    "single_label_classification": "multiclass",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}


@stored
class HuggingFaceClassifier(Ensemble):
    """`Trainer` reads the names of `forward`'s arguments from the class, so they are spelled out here."""

    accepts_loss_kwargs = False
    problem_type: str | None = None  # as in the source's config
    config: Any  # a copy of the source's, which a saved file leaves out

    def forward(  # type: ignore[override]
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        *,
        return_dict: bool | None = None,
        members: bool = False,
        **others: Any,
    ) -> Any:
        """The source's output class. With `labels` it has a loss.

        In eval mode that is the source's loss, of the combined logits. In train mode it is the mean over
        the branches of each one's `SelfDistillationLoss`.
        """
        if labels is None:
            output = super().forward(pixel_values, members, **others)
        else:
            each = super().forward(pixel_values, True, **others)
            combined = self.combine(each, len(pixel_values))
            logits = main_output(each) if self.training else main_output(combined)[None]
            output = self._with_loss(each if members else combined, self._loss(logits, labels))
        return tuple(output.values()) if return_dict is False and isinstance(output, dict) else output

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """`Trainer` writes it with safetensors, which refuses a layer that the branches share."""
        state, seen = super().state_dict(*args, **kwargs), set()
        for name, parameter in self.named_parameters(kwargs.get("prefix", "")[:-1], remove_duplicate=False):
            if parameter in seen and name in state and not kwargs.get("keep_vars"):
                state[name] = state[name].clone()
            seen.add(parameter)
        return state

    def _loss(self, members: Tensor, labels: Tensor) -> Tensor:
        """Without a `problem_type`, transformers goes by the outputs and the labels, and so does this."""
        by_labels: TaskKind = "multiclass" if labels.dtype in (torch.long, torch.int) else "multilabel"
        task = _PROBLEMS.get(self.problem_type, "regression" if members.shape[2] == 1 else by_labels)
        criterion = SelfDistillationLoss(task=task, ignore_index=-100 if task == "multiclass" else None)
        loss: Tensor = criterion(members, labels.to(members.device))
        return loss / len(members)

    def _with_loss(self, output: Any, loss: Tensor) -> Any:
        if isinstance(output, tuple):
            return loss, *output
        return as_records({"loss": loss} | as_dicts(output), self._output_classes)
