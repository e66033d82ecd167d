"""Equations 5 to 11 of Lee and Lee (arXiv 2408.02307)."""

from math import inf

from torch import Tensor, nn
from torch.nn import functional as F

from branchify._utils.checks import check_number
from branchify.errors import BranchifyError


class SelfDistillationLoss(nn.Module):
    """The sum over branches of cross-entropy and `alpha * t^2 * KL(teacher || branch)`, each a batch mean.

    The teacher is the mean of the branches' logits, and gets no gradient.

    Args:
        temperature: Softens the teacher and the branches in the distillation term.
        alpha: That term's weight. It may be changed between steps.
        label_smoothing: As in `cross_entropy`.
        weight: A weight for each class, as in `cross_entropy`. Distillation needs no labels and ignores it.
    """

    weight: Tensor | None

    def __init__(
        self,
        temperature: float = 3.0,
        alpha: float = 1.0,
        *,
        label_smoothing: float = 0.0,
        weight: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.temperature = check_number("temperature", temperature, above_zero=True)
        self.alpha = check_number("alpha", alpha)
        self.label_smoothing = check_number("label_smoothing", label_smoothing, most=1)
        if weight is not None and not (isinstance(weight, Tensor) and weight.ndim == 1):
            raise BranchifyError(f"weight must be a tensor with one entry for each class; got {weight!r}.")
        self.register_buffer("weight", weight)

    def forward(self, members: Tensor, target: Tensor, teacher: Tensor | None = None) -> Tensor:
        """
        Args:
            members: Each branch's logits, (N, B, classes).
            target: Class indices, (B,), or probabilities, (B, classes).
            teacher: Logits to distil from instead of the branches' mean, (B, classes).
        """
        self._check_shapes(members, target, teacher)
        # Half precision overflows in both terms.
        logits = members.float() if members.element_size() < 4 else members
        weight = None if self.weight is None else self.weight.to(logits)
        target = target.to(logits.dtype) if target.ndim == 2 else target.long()
        supervised = sum(
            F.cross_entropy(branch, target, weight, label_smoothing=self.label_smoothing) for branch in logits
        )
        taught = logits.mean(0) if teacher is None else teacher.to(logits)
        goal = F.log_softmax(taught.detach() / self.temperature, dim=-1)
        students = F.log_softmax(logits / self.temperature, dim=-1)
        # A class that the teacher rules out adds nothing, where infinity times zero would add NaN.
        divergence = (goal.exp() * (goal - students).where(goal > -inf, 0)).sum((0, 2)).mean()
        return supervised + self.alpha * self.temperature**2 * divergence

    def _check_shapes(self, members: Tensor, target: Tensor, teacher: Tensor | None) -> None:
        if not isinstance(members, Tensor) or not isinstance(target, Tensor):
            raise BranchifyError("The loss takes two tensors. Stack a list of logits with torch.stack.")
        if members.ndim != 3:
            raise BranchifyError(
                f"The loss needs each branch's logits, (N, B, classes); got shape {tuple(members.shape)}. "
                "Call the ensemble with members=True."
            )
        _, batch, classes = members.shape
        if target.shape != (batch, classes) and (target.shape != (batch,) or target.is_floating_point()):
            raise BranchifyError(
                f"The target must be {batch} integer class indices or a ({batch}, {classes}) tensor of "
                f"probabilities; got {target.dtype} of shape {tuple(target.shape)}."
            )
        if teacher is not None and teacher.shape != (batch, classes):
            raise BranchifyError(
                f"The teacher's logits must be ({batch}, {classes}); got {tuple(teacher.shape)}."
            )
        if self.weight is not None and len(self.weight) != classes:
            raise BranchifyError(f"weight has {len(self.weight)} entries, and the logits {classes} classes.")

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}, alpha={self.alpha}, label_smoothing={self.label_smoothing}"
