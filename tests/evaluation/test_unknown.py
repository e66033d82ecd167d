import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.stats import binom
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.nn import functional as F

import branchify
from branchify import BranchifyError, calibrate
from branchify.core.features import answer_with_features, feature_paths
from branchify.core.info import ModelInfo
from branchify.core.task import Task
from branchify.decide.acceptance import Evidence
from branchify.decide.distance_if_new import DistanceIfNew
from branchify.decide.unknown import fit_known_features
from branchify.engines.onnx_files import open_onnx
from branchify.nn.ensemble import Ensemble
from branchify.nn.heads import MeanHead
from branchify.nn.known_features import KnownFeatures
from branchify.report.summary import promises_in_words
from tests.support import SMALL

CLASSES, WIDTH = 4, 24
MEANS = 2.2 * torch.eye(WIDTH)[:CLASSES]


def classifier():
    """Bayes's rule for `draw`. It reads its inputs, and gives no weight to most of them."""
    layer = nn.Linear(WIDTH, CLASSES, bias=False)
    layer.weight.data = MEANS.clone()
    return nn.Sequential(layer).eval()


def draw(count):
    labels = torch.randint(CLASSES, (count,))
    return MEANS[labels] + torch.randn(count, WIDTH) + 3 * (torch.arange(WIDTH) >= WIDTH // 2), labels


def of_another_kind(count):
    """The logits are those of known inputs, so only the features can tell."""
    return draw(count)[0] - 6 * (torch.arange(WIDTH) >= WIDTH - 6)


def test_inputs_that_the_logits_cannot_tell_apart_are_unknown_and_never_accepted():
    data, others = [draw(800)], of_another_kind(500)
    decision = calibrate(classifier(), data, risk=0.1)(others)
    assert decision.known.float().mean() < 0.02 and not (decision.accept & ~decision.known).any()
    without = calibrate(classifier(), data, risk=0.1, turn_away=None)(others)
    assert without.known.all() and without.accept.float().mean() > 0.5
    assert not calibrate(classifier(), data, risk=None)(others).accept[~decision.known].any()


@pytest.mark.parametrize("share", [0.05, 0.2])
def test_the_stated_share_is_turned_away_and_the_risk_holds_for_the_rest(share):
    model, (population, _) = classifier(), draw(5000)
    chance_of_error = 1 - model(population).softmax(1).amax(1)
    draws, turned_away, risks = 30, [], []
    for _ in range(draws):
        decision = calibrate(model, [draw(600)], risk=0.1, turn_away=share)(population)
        turned_away.append(1 - decision.known.float().mean().item())
        risks.append(chance_of_error[decision.accept].mean().item())
    assert np.mean(turned_away) == pytest.approx(share, abs=0.012)
    assert sum(risk > 0.1 for risk in risks) <= binom.ppf(0.99, draws, 0.05)


def test_being_very_sure_does_not_lower_the_novelty():
    features = draw(100)[0]
    known, _ = fit_known_features(features, energy := torch.randn(100), torch.arange(100))
    usual, very_sure = (known(features, energy.mean() - gap) for gap in (0, 10))
    torch.testing.assert_close(very_sure, usual)


def test_the_risk_is_proved_for_the_known_inputs_and_not_for_all():
    """The unknown inputs are all right, and the known ones wrong 11% of the time: 5.5% in all."""
    draws, broken = 100, 0
    for _ in range(draws):
        logits = F.one_hot(torch.randint(3, (800,))) * 2.0 + torch.randn(800, 1)
        is_known = logits.logsumexp(1) > logits.logsumexp(1).median()
        labels = (logits.argmax(1) + (is_known & (torch.rand(800) < 0.11))) % 3
        broken += Evidence(logits, labels, None).acceptance(0.1, 0.55).accept_threshold < torch.inf
    assert broken <= binom.ppf(0.99, draws, 0.05)


def test_the_distance_is_scikit_learns_mahalanobis():
    known, new = draw(100)[0], torch.cat([draw(20)[0], of_another_kind(20)])
    covariance = F.normalize(known).T.cov().double()
    ridge = 0.1 * covariance.trace() / WIDTH
    inverse = ridge * torch.linalg.inv(covariance + ridge * torch.eye(WIDTH))
    search = NearestNeighbors(n_neighbors=1, metric="mahalanobis", metric_params={"VI": inverse.numpy()})
    expected = search.fit(F.normalize(known).numpy()).kneighbors(F.normalize(new).numpy())[0][:, 0]
    fitted = KnownFeatures(known)
    floor = fitted.distance(known).square().mean()
    assert (fitted.distance(new).square() - floor).sqrt().tolist() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("width", "copies"), [(60, 1), (400, 1), (400, 3)])
def test_a_known_input_is_measured_as_if_it_and_its_copies_had_been_left_out(width, copies):
    origins = torch.arange(150).repeat(copies)
    held = 1 + torch.randn(150, width)[origins] + 0.1 * torch.randn(len(origins), width)
    expected = torch.cat([KnownFeatures(held[origins != row]).distance(held[[row]]) for row in range(10)])
    torch.testing.assert_close(
        DistanceIfNew(KnownFeatures(held), held)(held[:10]), expected, rtol=0.01, atol=0
    )


@pytest.mark.parametrize(("photos", "copies", "noise"), [(200, 2, 1e-6), (200, 4, 0.2), (100, 8, 0.1)])
def test_near_copies_among_the_validation_inputs_do_not_make_new_ones_unknown(photos, copies, noise):
    inputs = draw(photos)[0].repeat(copies, 1) + noise * torch.randn(photos * copies, WIDTH)
    predictor = calibrate(classifier(), [inputs], risk=None, coverage=None)
    assert predictor(draw(2000)[0]).known.float().mean() > 0.9
    assert predictor(of_another_kind(200)).known.float().mean() < 0.05


def test_copies_prove_no_risk():
    with pytest.raises(BranchifyError, match="at least 59 validation inputs, and there are 6"):
        calibrate(classifier(), [draw(6)] * 20)


def test_a_thousand_classes_and_wide_features_add_under_four_megabytes():
    model, inputs = nn.Sequential(nn.Linear(2048, 1000)), torch.randn(3000, 2048)
    predictor = calibrate(model, [(inputs, model(inputs).argmax(1))])
    assert 1e6 < len(pickle.dumps(predictor)) - len(pickle.dumps(model)) < 4e6


def test_a_risk_out_of_reach_names_one_that_is_within_it():
    data = [draw(300)]
    with pytest.warns(UserWarning, match=r"No input will be accepted.* pass risk=") as caught:
        predictor = calibrate(classifier(), data, risk=0.01)
    rows = ModelInfo.of(predictor).calibration["accepted_by_risk"]
    first = next(row for row in rows if row["accepted"])
    assert f"risk={first['risk']}," in str(caught[0].message)
    assert f"of {first['risk']:.0%} would accept" in promises_in_words(ModelInfo.of(predictor).calibration)
    for row in rows[rows.index(first) :]:
        predictor = calibrate(classifier(), data, risk=row["risk"])
        assert ModelInfo.of(predictor).calibration["accepted"] == row["accepted"]
        assert predictor(draw(2000)[0]).accept.double().mean() == pytest.approx(row["accepted"], abs=0.08)


def test_a_share_that_is_no_share_is_refused():
    with pytest.raises(BranchifyError, match="turn_away"):
        calibrate(classifier(), [draw(100)], turn_away=5)


def test_features_are_what_each_kind_of_classifier_reads(ensemble):
    images, body = torch.randn(3, *SMALL), nn.Conv2d(3, 5, 3)
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    linear, conv = (
        nn.Sequential(body, *pooling, nn.Linear(5, 2)),
        nn.Sequential(body, nn.Conv2d(5, 2, 1), *pooling),
    )

    def features(model):
        return answer_with_features(model.eval(), images, Task(), feature_paths(model, SMALL)).features

    pooled = body(images).mean((2, 3))
    torch.testing.assert_close(features(linear), pooled)
    torch.testing.assert_close(features(conv), pooled)
    torch.testing.assert_close(
        features(branchify.Stack([linear, conv], torch.ones(2) / 2)), pooled.repeat(1, 2)
    )
    torch.testing.assert_close(
        features(ensemble), ensemble.forward_head(ensemble.forward_features(images), True)
    )


def test_threads_that_share_a_predictor_get_their_own_answers():
    predictor, batches = calibrate(classifier(), [draw(300)], risk=None), [draw(64)[0] for _ in range(400)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: predictor(batch).novelty, batches))
    torch.testing.assert_close(found, [predictor(batch).novelty for batch in batches])
    assert not predictor.model[0]._forward_pre_hooks


def test_known_survives_a_file_a_compiler_and_an_engine(tmp_path):
    model, (rows, labels) = nn.Sequential(nn.Flatten(), classifier()), draw(500)
    data, inputs = [(rows[:, None], labels)], torch.cat([draw(50)[0], of_another_kind(50)])[:, None]
    predictor = calibrate(model, data, risk=0.1)
    expected = predictor(inputs)
    assert roc_auc_score(torch.arange(100) >= 50, expected.novelty.detach()) > 0.95
    branchify.save(predictor, tmp_path / "saved.safetensors")
    branchify.export(predictor, tmp_path / "saved.onnx")
    for twin in (
        branchify.load(tmp_path / "saved.safetensors"),
        open_onnx(tmp_path / "saved.onnx"),
        torch.compile(predictor, backend="eager"),
        calibrate(branchify.optimize(model, inputs, engine="torch"), data, risk=0.1),
    ):
        torch.testing.assert_close(twin(inputs), expected, atol=1e-3, rtol=1e-3)


def test_branches_that_share_a_classifier_are_optimized_calibrated_and_exported(tmp_path):
    layer = nn.Linear(5, 3)
    branches = [
        nn.Sequential(nn.Conv2d(3, 5, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), layer) for _ in range(2)
    ]
    model, images = Ensemble(nn.Identity(), branches, MeanHead(), None, 3).eval(), torch.randn(90, *SMALL)
    fast = branchify.optimize(model, images[:2], engine="torch")
    predictor, twin = (calibrate(each, [images[:80]], risk=None, coverage=None) for each in (model, fast))
    branchify.export(predictor, tmp_path / "model.onnx")
    for other in (twin, open_onnx(tmp_path / "model.onnx")):
        torch.testing.assert_close(other(images[80:]), predictor(images[80:]), atol=1e-2, rtol=1e-2)
