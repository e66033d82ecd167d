"""How well a score finds the inputs that a model gets wrong, or has never seen the like of.

`confidence` is (B,), and higher where the model is surer. `errors` is (B,): True for a wrong answer, or any
loss, such as 1 - Dice.
"""

import torch
from torch import Tensor

from branchify._utils.checks import check_number
from branchify.errors import BranchifyError
from branchify.metrics._inputs import Values, as_scores


def risk_coverage(confidence: Values, errors: Values) -> tuple[Tensor, Tensor]:
    """For each threshold from the highest down: the share of inputs accepted, and their mean error."""
    counts, error_sums = _by_threshold(confidence, errors)
    accepted = counts.cumsum(0).double()
    return accepted / accepted[-1], error_sums.cumsum(0) / accepted


def aurc(confidence: Values, errors: Values) -> float:
    """The area under the risk-coverage curve: the mean error of the k surest inputs, averaged over k.

    Inputs of equal confidence share their errors, so their order does not matter.
    """
    counts, error_sums = _by_threshold(confidence, errors)
    in_order = (error_sums / counts).repeat_interleave(counts)
    return (in_order.cumsum(0) / torch.arange(1, len(in_order) + 1)).mean().item()


def accepted_at_risk(confidence: Values, errors: Values, risk: float = 0.05) -> float:
    """The largest share that a threshold accepts with a mean error of at most `risk`.

    The threshold is chosen on these very inputs. `calibrate` gives one that holds on new ones.
    """
    accepted, risks = risk_coverage(confidence, errors)
    return accepted.where(risks <= check_number("risk", risk), 0).max().item()


def novelty_auroc(known: Values, novel: Values) -> float:
    """The chance that a novel input has a higher novelty score than a known one. A coin gives 0.5."""
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(*_novel_as_positive(known, novel)))


def fpr_at_recall(known: Values, novel: Values, recall: float = 0.95) -> float:
    """The share of known inputs flagged by the highest threshold that flags `recall` of the novel ones."""
    from sklearn.metrics import roc_curve

    recall = check_number("recall", recall, most=1, above_zero=True)
    flagged_known, flagged_novel, _ = roc_curve(*_novel_as_positive(known, novel), drop_intermediate=False)
    return float(flagged_known[flagged_novel >= recall][0])


def _by_threshold(confidence: Values, errors: Values) -> tuple[Tensor, Tensor]:
    """The number of inputs and the sum of their errors at each distinct confidence, from the highest."""
    scores, losses = as_scores(confidence, 1), as_scores(errors, 1)
    if len(scores) != len(losses):
        raise BranchifyError(
            f"Expected an error for each confidence; got {len(losses):,} for {len(scores):,}."
        )
    _, level, counts = (-scores).unique(return_inverse=True, return_counts=True)
    return counts, level.bincount(losses)


def _novel_as_positive(known: Values, novel: Values) -> tuple[Tensor, Tensor]:
    known_scores, novel_scores = as_scores(known, 1), as_scores(novel, 1)
    scores = torch.cat([known_scores, novel_scores])
    return torch.arange(len(scores)) >= len(known_scores), scores
