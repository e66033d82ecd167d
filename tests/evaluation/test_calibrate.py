import copy
import warnings

import numpy as np
import pytest
import torch
from scipy.stats import binom
from sklearn.metrics import roc_auc_score
from torch import nn

from branchify import BranchifyError, calibrate
from branchify.core.info import ModelInfo
from branchify.decide.acceptance import Evidence
from tests.support import SMALL, Apply, same_weights

CLASSES = 6
# The inputs are the true logits, so every error rate is known exactly. This model is overconfident.
OVERCONFIDENT = Apply(lambda _, x: 2.5 * x)


def draw(count, classes=CLASSES, spread=4.0):
    logits = spread * torch.randn(count, classes)
    return logits, torch.multinomial(logits.softmax(1), 1)[:, 0]


def true_risk(decision, logits):
    chance_of_error = 1 - logits.softmax(1).amax(1)
    return chance_of_error[decision.accept].mean().item() if decision.accept.any() else 0.0


@pytest.fixture(scope="module")
def population():
    return 4.0 * torch.randn(20_000, CLASSES, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("count", [300, 1500])
@pytest.mark.filterwarnings("ignore:No input will be accepted")
def test_both_promises_hold_over_repeated_draws(population, count):
    draws, risks, coverages, accepted = 60, [], [], []
    for _ in range(draws):
        decision = calibrate(OVERCONFIDENT, [draw(count)], risk=0.1, coverage=0.9)(population)
        risks.append(true_risk(decision, population))
        coverages.append((population.softmax(1) * decision.label_set).sum(1).mean().item())
        accepted.append(decision.accept.float().mean().item())
    assert sum(risk > 0.1 for risk in risks) <= binom.ppf(0.99, draws, 0.05)
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.007)
    assert np.mean(accepted) > 0.35


def test_the_risk_holds_where_every_threshold_just_misses_it():
    """Labels are wrong 11% of the time whatever the score, so to accept anything breaks the promise."""
    draws, broken = 300, 0
    for _ in range(draws):
        logits = torch.randn(800, 3)
        labels = (logits.argmax(1) + (torch.rand(800) < 0.11)) % 3
        broken += Evidence(logits, labels, None).acceptance(0.1, 0.05).accept_threshold < torch.inf
    assert broken <= 0.05 * draws


def test_it_accepts_as_much_as_mapie(population):
    from mapie.risk_control import BinaryClassificationController

    def right_or_wrong(logits):
        top = OVERCONFIDENT(torch.as_tensor(logits)).softmax(1).amax(1).numpy()
        return np.stack([1 - top, top], 1)

    ours = theirs = 0
    for _ in range(8):
        logits, labels = draw(2000)
        ours += calibrate(OVERCONFIDENT, [(logits, labels)], risk=0.1)(population).accept.sum()
        controller = BinaryClassificationController(right_or_wrong, "precision", 0.9, confidence_level=0.95)
        with warnings.catch_warnings(action="ignore"):
            controller.calibrate(logits.numpy(), (logits.argmax(1) == labels).long().numpy())
        theirs += controller.predict(population.numpy()).sum()
    assert ours >= theirs > 0


def test_its_sets_are_no_larger_than_mapies(population):
    from mapie.classification import SplitConformalClassifier
    from sklearn.linear_model import LogisticRegression

    logits, labels = draw(1000)
    estimator = LogisticRegression().fit(logits.numpy(), labels.numpy())
    estimator.coef_, estimator.intercept_ = 2.5 * np.eye(CLASSES), np.zeros(CLASSES)
    mapie = SplitConformalClassifier(estimator, confidence_level=0.9)
    theirs = mapie.conformalize(logits.numpy(), labels.numpy()).predict_set(population.numpy())[1][..., 0]
    ours = calibrate(OVERCONFIDENT, [(logits, labels)], risk=None)(population).label_set.numpy()
    assert not (ours & ~theirs).any()
    assert ours.sum() == pytest.approx(theirs.sum(), rel=0.02)


def test_coverage_for_each_class_reaches_one_that_the_model_neglects(population):
    neglectful = Apply(lambda _, x: x - 4 * (torch.arange(CLASSES) == 0))
    data, share_of_class = [draw(6000)], population.softmax(1)[:, 0]

    def coverage_of_class(**options):
        in_set = calibrate(neglectful, data, risk=None, **options)(population).label_set[:, 0]
        return (share_of_class * in_set).sum() / share_of_class.sum()

    assert coverage_of_class() < 0.7
    assert coverage_of_class(per_class=True) == pytest.approx(0.9, abs=0.03)


def test_probabilities_and_confidence_are_the_true_ones(population):
    predictor = calibrate(OVERCONFIDENT, iter([draw(4000), draw(4000)]))
    decision, truth = predictor(population), population.softmax(1)
    assert predictor.temperature == pytest.approx(2.5, rel=0.05)
    assert (decision.probs - truth).abs().max() < 0.03
    assert (decision.confidence - truth.amax(1)).abs().mean() < 0.015
    assert (
        decision.confidence[decision.accept].min()
        >= decision.confidence[decision.known & ~decision.accept].max()
    )
    assert decision.label.equal(population.argmax(1))


@pytest.mark.parametrize("per_class", [False, True])
def test_calibrating_some_rows_at_a_time_changes_no_decision(population, monkeypatch, per_class):
    data = [draw(2000)]
    whole = calibrate(OVERCONFIDENT, data, risk=0.1, per_class=per_class)
    monkeypatch.setattr("branchify._utils.rows._VALUES_AT_A_TIME", 70 * CLASSES)  # the last part is short
    in_parts = calibrate(OVERCONFIDENT, data, risk=0.1, per_class=per_class)
    assert ModelInfo.of(in_parts).calibration == ModelInfo.of(whole).calibration
    torch.testing.assert_close(in_parts(population), whole(population))


def test_the_score_suits_a_model_whose_scale_says_nothing():
    logits, labels = draw(4000, classes=30)
    rescaled = logits * (1.5 * torch.randn(4000, 1)).exp()
    assert calibrate(nn.Identity(), [(rescaled, labels)], risk=0.2).score == "normalised logit"


@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_any_last_layer_gives_the_same_decisions_and_some_novelty(population, last):
    data = [draw(2000)]
    predictor = calibrate(nn.Sequential(OVERCONFIDENT, last), data, risk=0.1)
    expected, found = calibrate(OVERCONFIDENT, data, risk=0.1)(population), predictor(population)
    torch.testing.assert_close(found.probs, expected.probs, atol=1e-3, rtol=0)
    assert (found.label_set == expected.label_set).float().mean() > 0.999
    weak_evidence = predictor(0.1 * population).novelty
    is_novel = torch.arange(2 * len(population)) >= len(population)
    assert roc_auc_score(is_novel, torch.cat([found.novelty, weak_evidence])) > 0.95


@pytest.mark.parametrize("link", [lambda z: z, torch.sigmoid, torch.squeeze])
def test_one_logit_is_two_classes(link):
    logits, labels = draw(3000, classes=2, spread=2.0)
    predictor = calibrate(Apply(lambda _, x: link(x[:, 1:] - x[:, :1])), [(logits, labels[:, None].float())])
    torch.testing.assert_close(predictor(logits[:1]).probs, logits[:1].softmax(1), atol=0.03, rtol=0)


def test_one_output_that_may_be_a_probability_is_refused():
    with pytest.raises(BranchifyError, match="between 0 and 1"):
        calibrate(Apply(lambda _, x: x[:, :1].sin().abs()), [draw(100, classes=2)], risk=None)


def test_an_empty_batch_and_a_label_without_an_axis_change_nothing(population):
    logits, labels = draw(500)
    ragged = [(logits[:0], labels[:0]), (logits[:-1], labels[:-1]), (logits[-1:], labels[-1])]
    found, expected = (calibrate(OVERCONFIDENT, data, risk=None) for data in (ragged, [(logits, labels)]))
    torch.testing.assert_close(found(population).probs, expected(population).probs)
    with pytest.raises(BranchifyError, match="no batches"):
        calibrate(OVERCONFIDENT, ragged[:1])


def test_the_model_is_untouched_and_a_nan_is_never_accepted(ensemble):
    images = torch.randn(30, *SMALL)
    data, before = [(images, ensemble(images).argmax(1))], copy.deepcopy(ensemble)
    predictor = calibrate(ensemble.train(), data, risk=0.1)
    assert ensemble.training and same_weights(ensemble, before)
    images[0, 0, 0, 0] = torch.nan
    assert predictor(images[:3]).accept.tolist() == [False, True, True]


def test_the_number_that_it_asks_for_is_enough():
    logits, _ = draw(59)  # 0.95 ** 59 is the first power under 0.05
    labels = logits.argmax(1)
    with pytest.raises(BranchifyError, match=r"risk=0.05 needs at least 59 .* there are 58"):
        calibrate(OVERCONFIDENT, [(logits[1:], labels[1:])])
    assert calibrate(OVERCONFIDENT, [(logits, labels)])(logits).accept.all()


def test_a_risk_out_of_reach_accepts_nothing_and_says_so():
    logits, labels = draw(500, spread=0.3)
    with pytest.warns(UserWarning, match="No input will be accepted"):
        assert not calibrate(OVERCONFIDENT, [(logits, labels)])(logits).accept.any()


LOGITS, LABELS = torch.randn(100, 3), torch.arange(100) % 2


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "no batches"),
        ([LOGITS], {}, r"\(inputs, labels\)"),
        ([(LOGITS, LABELS + 2)], {}, "from 0 to 2"),
        ([(LOGITS * torch.nan, LABELS)], {}, "NaN"),
        ([(LOGITS, LABELS)], {"risk": 5}, "0.05 is for 5%"),
        ([(LOGITS, LABELS)], {"coverage": 0.995}, "coverage=0.995 needs at least 199"),
        ([(LOGITS, LABELS)], {"risk": None, "per_class": True}, "needs 9 .* class 2 has 0"),
        ([(LOGITS, (LOGITS > 0).float())], {}, "not multi-label"),
        ([(torch.randn(100, 3, 4, 4), torch.zeros(100, 4, 4).long())], {}, "not segmentation"),
    ],
)
def test_bad_input(data, options, message):
    with pytest.raises(BranchifyError, match=message):
        calibrate(OVERCONFIDENT, data, **options)
