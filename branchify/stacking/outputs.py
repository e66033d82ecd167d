"""Each checkpoint's predictions, made once, and the weights that can be fitted to them."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from branchify._utils.checks import check_count
from branchify.errors import BranchifyError
from branchify.nn.batches import Batches, predict, repeatable
from branchify.stacking.checkpoints import Checkpoints, put
from branchify.stacking.listing import MAX_CHECKPOINTS, Paths, list_files
from branchify.stacking.weighting import Numbers, normalised, pruned
from branchify.stacking.weighting import weights as weights_by_rule

_TAUS: list[float] = torch.logspace(-3, 3, 61, dtype=torch.float64).tolist()
_NLL_TOLERANCE = 1e-4
_MOST_STEPS = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Outputs:
    """`log_probs` is (checkpoints, samples, classes), in the order of `paths`. Make one with `run`."""

    paths: tuple[Path, ...]
    log_probs: Tensor
    labels: Tensor

    def subset(self, samples: Tensor) -> "Outputs":
        """Some of the samples, by their indices or a mask."""
        return replace(self, log_probs=self.log_probs[:, samples], labels=self.labels[samples])

    def losses(self) -> Tensor:
        """Each checkpoint's mean NLL."""
        return -self._of_labels().mean(1)

    def probs(self, weights: Numbers) -> Tensor:
        """What `stack` would predict with these weights, (samples, classes)."""
        shares = normalised(weights).tolist()
        if len(shares) != len(self.paths):
            raise BranchifyError(f"There are {len(shares)} weights for {len(self.paths)} checkpoints.")
        total = torch.zeros(self.log_probs.shape[1:], dtype=torch.float64)
        for share, log_probs in zip(shares, self.log_probs, strict=True):
            total += share * log_probs.double().exp()
        return total

    def fit_tau(self, losses: Numbers) -> float:
        """The tau from 0.001 to 1000 at which the temperature rule on `losses` has the lowest NLL here."""
        if len(weights_by_rule(losses)) != len(self.paths):
            raise BranchifyError(f"Give a loss for each of the {len(self.paths)} checkpoints.")
        right = self._of_labels()
        return min(_TAUS[::-1], key=lambda tau: _nll(right, weights_by_rule(losses, "temperature", tau)))

    def fit_weights(self, budget: int | None = None) -> Tensor:
        """The weights with the lowest NLL here. With `budget`, members are added greedily up to that many."""
        right = self._of_labels()
        if budget is None:
            return _fit(right)
        check_count("budget", budget, MAX_CHECKPOINTS)
        chosen: list[int] = []
        for _ in range(min(budget, len(right))):
            trials = ([*chosen, index] for index in range(len(right)) if index not in chosen)
            chosen = min(trials, key=lambda trial: _nll(right[trial], _fit(right[trial])))
        weights = torch.zeros(len(right), dtype=torch.float64)
        weights[chosen] = _fit(right[chosen])
        return weights

    def _of_labels(self) -> Tensor:
        return self.log_probs[:, torch.arange(len(self.labels)), self.labels].double()


def _nll(right: Tensor, weights: Tensor) -> float:
    return -float((right + weights.log()[:, None]).logsumexp(0).mean())


def _fit(right: Tensor) -> Tensor:
    """Expectation-maximisation. The NLL is convex, and the largest slope bounds the way to its minimum."""
    likelihoods = (right - right.max(0).values).exp()
    weights = torch.full((len(right),), 1 / len(right), dtype=torch.float64)
    for _ in range(_MOST_STEPS):
        slopes = likelihoods @ (weights @ likelihoods).reciprocal() / right.shape[1]
        if slopes.max() < 1 + _NLL_TOLERANCE:
            break
        weights = weights * slopes
    fewer = pruned(weights)
    return fewer if _nll(right, fewer) < _nll(right, weights) + _NLL_TOLERANCE else weights


def run(
    model: nn.Module, paths: Paths, data: Batches, *, ema: bool | None = None, key: str | None = None
) -> Outputs:
    """Run each distinct checkpoint over `data`, which must give (inputs, labels) in the same order each time.

    The other arguments are those of `stack`.
    """
    checkpoints = Checkpoints(model, ema, key)
    return run_checked(checkpoints, [c.path for c in checkpoints.distinct(list_files(paths))], data)


def run_checked(checkpoints: Checkpoints, files: list[Path], data: Batches) -> Outputs:
    data, model, outputs = repeatable(data), checkpoints.blank(), None
    for index, file in enumerate(files):
        log_probs, labels = predict(put(model, checkpoints.read(file).state), data)
        if not log_probs.isfinite().all():
            raise BranchifyError(f"{file} predicts NaN or infinity. Leave it out, or check the data.")
        outputs = outputs or Outputs(tuple(files), log_probs.new_empty(len(files), *log_probs.shape), labels)
        if not torch.equal(labels, outputs.labels):
            raise BranchifyError("The data came in another order on the second pass. Turn shuffling off.")
        outputs.log_probs[index] = log_probs
    assert outputs is not None
    return outputs
