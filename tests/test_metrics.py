from itertools import combinations
from math import log

import pytest
import scipy
import sklearn.metrics
import torch
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_calibration_error

from branchify import BranchifyError, metrics


@pytest.fixture
def labels():
    return torch.randint(5, (400,))


@pytest.fixture
def members(labels):
    return (torch.randn(3, 400, 5).double() * 2 + 2 * torch.eye(5)[labels]).softmax(-1)


def test_scores_match_other_libraries(members, labels):
    probs = members.mean(0)
    assert metrics.accuracy(probs, labels) == pytest.approx(
        multiclass_accuracy(probs, labels, 5, "micro").item()
    )
    assert metrics.nll(probs.numpy(), labels.numpy()) == pytest.approx(
        sklearn.metrics.log_loss(labels, probs)
    )
    assert metrics.brier(probs, labels) == pytest.approx(sklearn.metrics.brier_score_loss(labels, probs))
    for bins in (15, 4):
        expected = multiclass_calibration_error(probs, labels, 5, n_bins=bins).item()
        assert metrics.ece(probs, labels, bins=bins) == pytest.approx(expected, abs=1e-6)
    expected = [sklearn.metrics.accuracy_score(labels, member.argmax(1)) for member in members]
    assert metrics.member_accuracy(members, labels) == pytest.approx(expected)


def test_diversity_is_a_mean_over_pairs(members):
    pairs = list(combinations(members, 2))
    differ = [sklearn.metrics.hamming_loss(a.argmax(1), b.argmax(1)) for a, b in pairs]
    cosines = [sklearn.metrics.pairwise.cosine_similarity(a, b).diagonal().mean() for a, b in pairs]
    assert metrics.disagreement(list(members)) == pytest.approx(sum(differ) / 3)
    assert metrics.cosine_similarity(members) == pytest.approx(sum(cosines) / 3)


def test_uncertainty_of_each_sample(members):
    assert metrics.entropy(members).numpy() == pytest.approx(scipy.stats.entropy(members.mean(0), axis=1))
    sure_but_opposed, unsure_together = [[1.0, 0], [0, 1]], [[0.5, 0.5]] * 2
    information = metrics.mutual_information(
        torch.tensor([sure_but_opposed, unsure_together]).transpose(0, 1)
    )
    assert information.tolist() == pytest.approx([log(2), 0])


@pytest.mark.parametrize("values_at_a_time", [1, 35, 2**18])
def test_temperature_is_the_one_that_scipy_finds(members, labels, monkeypatch, values_at_a_time):
    monkeypatch.setattr("branchify._utils.rows._VALUES_AT_A_TIME", values_at_a_time)
    logits = members[0].log() * 4
    best = scipy.optimize.minimize_scalar(
        lambda t: sklearn.metrics.log_loss(labels, (logits / t).softmax(1)), bounds=(2, 50)
    )
    assert metrics.fit_temperature(logits, labels) == pytest.approx(best.x, rel=1e-3)


def test_a_probability_just_above_one_changes_nothing(members, labels):
    probs = members[0].clone()
    probs[0] = torch.tensor([1.0, 0, 0, 0, 0])
    before = metrics.ece(probs, labels)
    probs[0, 0] += 1e-7
    assert metrics.ece(probs, labels) == pytest.approx(before, abs=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, y: metrics.ece(p[0].log(), y), "softmax"),
        (lambda p, y: metrics.nll(p, y), r"\(B, classes\)"),
        (lambda p, y: metrics.accuracy(p[0], y + 1), "from 0 to 4"),
        (lambda p, y: metrics.accuracy(p[0, :0], y[:0]), "are empty"),
        (lambda p, y: metrics.brier(p[0] * float("nan"), y), "NaN"),
        (lambda p, y: metrics.fit_temperature(p[0], y), "takes logits"),
        (lambda p, y: metrics.accuracy(p[0], ["cat"] * 400), "Expected numbers"),
        (lambda p, y: metrics.disagreement(p[:1]), "two members"),
    ],
)
def test_bad_input(call, message, members, labels):
    with pytest.raises(BranchifyError, match=message):
        call(members, labels)
