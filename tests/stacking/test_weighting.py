from math import exp, inf, nan

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from branchify import BranchifyError, stacking


@pytest.mark.parametrize(
    ("rule", "tau", "unscaled"),
    [
        ("equal", 1, [1, 1, 1]),
        ("inverse_loss", 1, [4, 2, 1]),
        ("likelihood", 7, [exp(-1), exp(-2), exp(-4)]),
        ("temperature", 2, [exp(-0.5), exp(-1), exp(-2)]),
        ("temperature", 1e-300, [1, 0, 0]),
        ("temperature", inf, [1, 1, 1]),
    ],
)
def test_each_rule_follows_its_equation(rule, tau, unscaled):
    assert stacking.weights([1, 2, 4], rule, tau).tolist() == pytest.approx(
        np.divide(unscaled, sum(unscaled))
    )


def test_extreme_losses_do_not_underflow():
    assert stacking.weights([5000, 5001], "likelihood")[0] == pytest.approx(1 / (1 + exp(-1)))
    assert stacking.weights([0, 1], "inverse_loss").tolist() == pytest.approx([1, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, nan],), r"losses\[1\] is nan"),
        (([-1, 1],), "not negative"),
        (([],), "a list of numbers"),
        ((["a"],), "a list of numbers"),
        (([1], "best"), "rule must be"),
        (([1], "temperature", 0), "tau must be"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(BranchifyError, match=message):
        stacking.weights(*arguments)


@pytest.fixture
def outputs():
    labels = torch.randint(4, (300,))
    skill = torch.tensor([1.5, 1.4, 1.3, 0.2, 0])[:, None, None]
    logits = 2 * torch.randn(5, 300, 4) + 2 * skill * torch.eye(4)[labels]
    return stacking.Outputs(tuple("abcde"), logits.log_softmax(-1), labels)


def nll(outputs, weights):
    right = outputs.log_probs[:, range(300), outputs.labels].double().exp().numpy()
    return -np.log(np.asarray(weights) @ right).mean()


def test_fitted_weights_reach_the_minimum_that_scipy_finds(outputs):
    on_simplex = {"bounds": [(0, 1)] * 5, "constraints": {"type": "eq", "fun": lambda w: w.sum() - 1}}
    best = minimize(lambda w: nll(outputs, w), np.full(5, 0.2), **on_simplex)
    fitted = outputs.fit_weights()
    assert fitted.sum() == pytest.approx(1)
    assert nll(outputs, fitted) == pytest.approx(best.fun, abs=3e-4)
    assert best.fun < nll(outputs, [0.2] * 5) - 0.05


def test_a_budget_keeps_the_members_with_skill(outputs):
    assert outputs.fit_weights(3).nonzero().flatten().tolist() == [0, 1, 2]


def test_the_fitted_tau_beats_its_neighbours(outputs):
    losses = outputs.losses()
    tau = outputs.fit_tau(losses)
    at = [nll(outputs, stacking.weights(losses, tau=tau * factor)) for factor in (0.5, 1, 2)]
    assert at[1] < min(at[0], at[2])
