"""That `max_drop` holds as often as it is said to."""

import numpy as np
import pytest
import torch
from scipy import stats

from branchify.decide.exit_choice import choose_exits, drop_bound
from branchify.decide.exit_routes import Route


def test_with_no_answer_won_the_bound_is_clopper_and_pearsons():
    lost = torch.tensor([0.0, 1, 7, 300], dtype=torch.float64)
    expected = [stats.binomtest(int(k), 300, alternative="less").proportion_ci(0.95).high for k in lost]
    assert drop_bound(lost, torch.zeros(4).double(), 300).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("count", [30, 150])
def test_the_bound_fails_at_most_once_in_twenty_whatever_the_true_shares(count):
    lost, won = np.array([(a, b) for a in range(count + 1) for b in range(count + 1 - a)], float).T
    bounds = drop_bound(torch.tensor(lost), torch.tensor(won), count).numpy()
    outcomes, failures = np.stack([lost, won, count - lost - won], 1), []
    for drop in (0.01, 0.02, 0.05, 0.1, 0.3):
        for gain in (0, 0.002, 0.01, 0.03, 0.1, 0.3):
            chances = stats.multinomial.pmf(outcomes, count, [gain + drop, gain, 1 - 2 * gain - drop])
            failures.append(chances[bounds < drop].sum())
    assert 0.03 < max(failures) <= 0.05


@pytest.mark.parametrize("labelled", [True, False])
def test_the_drop_holds_on_new_data_even_where_the_probabilities_mislead(labelled):
    """The first stage is now and then sure and wrong, which no margin shows."""

    def draw(count):
        truth = torch.randn(count, 3) * 3
        early = (truth + torch.randn(count, 3)) * torch.where(torch.rand(count, 1) < 0.03, -1, 1)
        return early, truth, truth.softmax(1).multinomial(1)[:, 0] if labelled else truth.argmax(1)

    macs, (early, whole, labels) = {Route(): [1.0], Route((1, 1)): [0.1, 1.1]}, draw(100_000)
    top = early.topk(2).values
    lost = (whole.argmax(1) == labels).double() - (early.argmax(1) == labels).double()
    drops = []
    for _ in range(100):
        *logits, given = draw(900)
        choice = choose_exits(
            macs,
            lambda route, logits=logits: logits[-len(macs[route]) :],
            given if labelled else None,
            torch.arange(900) >= 300,
            max_drop=0.04,
        )
        assert choice.figures["is_bound"]
        leaves = top[:, 0] - top[:, 1] >= (*choice.thresholds, torch.inf)[0]
        drops.append((lost * leaves).mean().item())
    assert sum(drop > 0.04 for drop in drops) <= stats.binom.ppf(0.99, 100, 0.05)
    assert np.median(drops) > 0.015  # it does use the slack
