"""What `transform` does by default with a model that has been trained."""

import copy
import pickle
from dataclasses import replace

import pytest
import timm
import torch
from timm.models.resnet import BasicBlock
from torch import nn

import branchify
from branchify import BranchifyError
from branchify.rewrite.analyse.learning import looks_trained
from branchify.rewrite.fit import following, tuning
from tests.rewrite.test_fit import BLOCKS, IMAGES, SIZE, UNSEEN, WIDTH, explained, train, trained
from tests.support import (
    assert_every_parameter_gets_a_gradient,
    assert_parity,
    assert_survives_saving,
    conv_block,
    params_of,
    same_weights,
)

pytestmark = pytest.mark.filterwarnings("error:The ensemble follows its source poorly")


@pytest.fixture(scope="module")
def source():
    return trained(BLOCKS["residual"])


@pytest.fixture(scope="module")
def many_classes(source):
    """Its classifier is a fifth of its parameters, and reads the trunk's channels."""
    model = copy.deepcopy(source)
    torch.manual_seed(0)
    model[-1] = nn.Linear(WIDTH, 250)
    return model.eval()


@pytest.fixture(scope="module")
def shared(many_classes):
    return branchify.transform(many_classes, data=IMAGES, split="1.1", seed=0)


def without_norms():
    layers = nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, WIDTH, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * WIDTH, 4))


def test_training_shows_without_any_norm():
    torch.manual_seed(0)
    model = without_norms()
    assert not looks_trained(model)
    assert looks_trained(train(model, 10))


@pytest.mark.parametrize(
    "initialise",
    [nn.init.orthogonal_, nn.init.dirac_, nn.init.uniform_, nn.init.zeros_, nn.init.kaiming_normal_],
    ids=lambda function: function.__name__,
)
def test_no_initialiser_passes_for_training(initialise):
    model = nn.Sequential(conv_block(3, WIDTH), BasicBlock(WIDTH, WIDTH))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            initialise(layer.weight)
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight, 1, 0.02)
    assert not looks_trained(model)


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_nfnet", "test_efficientnet_gn"])
def test_an_untrained_model_that_has_run_gets_fresh_branches(name):
    model = timm.create_model(name)
    model(torch.randn(2, 3, 32, 32))
    assert branchify.transform(model, tolerance=0.3).plan.init == "fresh"


def test_without_data_a_trained_model_still_predicts_as_it_did(source):
    ensemble = branchify.transform(source, input_size=SIZE, seed=0)
    assert explained(source, ensemble) > 0.95
    assert ensemble.plan.branched_share >= 0.1
    assert "generated inputs" in str(ensemble.plan)
    assert "generated inputs" in str(branchify.audit(source, ensemble))


def test_generated_inputs_take_the_scale_that_the_model_learned_on(source):
    model = copy.deepcopy(source)
    with torch.no_grad():
        model[0][0].weight /= 60
        model[0][1].running_mean += 128 * model[0][0].weight.sum((1, 2, 3))
    ensemble = branchify.transform(model, input_size=SIZE, split="1", seed=0)
    assert explained(model, ensemble, 128 + 60 * UNSEEN) > 0.9


def test_one_plain_branch_is_the_trained_model(source):
    torch.testing.assert_close(branchify.transform(source, n=1)(UNSEEN), source(UNSEEN), atol=1e-4, rtol=0)


def test_a_trained_trunk_is_not_regrouped_by_default(source):
    with pytest.raises(BranchifyError, match=r'trained.*init="fresh"'):
        branchify.transform(source, shared_groups=2)


def test_the_split_is_the_earliest_that_reaches_the_bar(many_classes, shared, monkeypatch):
    chosen = []
    for bar in (0.5, shared.plan.fit.explained_variance - 0.002):
        monkeypatch.setattr(following, "GOOD", following.Agreement(0, bar))
        chosen.append(branchify.transform(many_classes, data=IMAGES, seed=0))
        assert_parity(many_classes, chosen[-1], SIZE)
    assert [ensemble.plan.split for ensemble in chosen] == ["1", "1.1.conv2"]
    assert explained(many_classes, chosen[0]) < explained(many_classes, chosen[1])


def test_a_model_that_no_split_follows_is_refused_with_the_nearest(source, monkeypatch):
    monkeypatch.setattr(following, "GOOD", following.Agreement(0, 1.1))
    monkeypatch.setattr(tuning, "STEPS", 2)
    with pytest.raises(BranchifyError, match=r'from no split.*explains \d\d.*split="1'):
        branchify.transform(source, data=IMAGES[:64])


@pytest.mark.parametrize(("rate", "is_kept"), [(0.003, True), (3.0, False)])
def test_tuning_is_kept_only_where_it_helps(many_classes, shared, monkeypatch, rate, is_kept):
    monkeypatch.setattr(following, "GOOD", following.Agreement(0, 1.1))
    monkeypatch.setattr(tuning, "_RATE", rate)
    monkeypatch.setattr(tuning, "STEPS", 30)
    ensemble = branchify.transform(many_classes, data=IMAGES, split="1.1", seed=0)
    assert same_weights(ensemble, shared) != is_kept
    assert explained(many_classes, ensemble) >= explained(many_classes, shared)


def test_the_mean_is_closer_than_any_branch_and_each_is_useful(many_classes, shared):
    alone = [explained(many_classes, nn.Sequential(shared.trunk, branch)) for branch in shared.branches]
    assert min(alone) > 0.8
    assert 1 - explained(many_classes, shared) < (1 - max(alone)) / 2


def test_a_shared_classifier_is_held_and_run_once(many_classes, shared, tmp_path):
    assert len({branch.get_submodule("4") for branch in shared.branches}) == 1
    assert_parity(many_classes, shared, SIZE)
    torch.testing.assert_close(shared(UNSEEN), shared(UNSEEN, members=True).mean(0))
    assert_survives_saving(shared, UNSEEN[:2], tmp_path)
    for twin in (copy.deepcopy(shared), pickle.loads(pickle.dumps(shared))):
        assert_parity(many_classes, twin, SIZE)
    assert_every_parameter_gets_a_gradient(twin, IMAGES[:4])

    report = branchify.audit(many_classes, shared)
    (tail,) = (row for row in report.rows if row.part == "tail")
    assert tail.cost.params == params_of(many_classes[-1])
    assert sum(row.cost.params for row in report.rows if row.part != "source") == params_of(shared)


def test_a_shared_classifier_compiles_and_exports(shared):
    exported = torch.export.export(shared, (UNSEEN[:2],)).module()
    for model in (exported, torch.compile(shared, fullgraph=True, backend="eager")):
        torch.testing.assert_close(model(UNSEEN[:2]), shared(UNSEEN[:2]))


def test_a_classifier_that_is_replaced_is_used(shared):
    ensemble = copy.deepcopy(shared)
    ensemble.reset_classifier(7)
    assert len({branch.get_submodule("4") for branch in ensemble.branches}) == 1
    ensemble.branches[1].set_submodule("4", nn.Linear(WIDTH, 7))
    torch.testing.assert_close(ensemble(UNSEEN), ensemble(UNSEEN, members=True).mean(0))


def test_branches_divide_a_shortcut_between_them(many_classes, tmp_path):
    ensemble = branchify.transform(many_classes, input_size=SIZE, split="1.1.conv2", seed=0)
    assert [branch.get_submodule("4").in_features for branch in ensemble.branches] == [WIDTH // 3] * 3
    assert explained(many_classes, ensemble) > 0.99
    assert_survives_saving(ensemble, UNSEEN[:2], tmp_path)
    assert_every_parameter_gets_a_gradient(ensemble, IMAGES[:4])


@pytest.mark.parametrize("head", ["linear", "attention"])
def test_a_learned_head_starts_as_the_mean(source, head):
    ensemble = branchify.transform(source, data=IMAGES, split="1", head=head)
    torch.testing.assert_close(ensemble(UNSEEN), ensemble(UNSEEN, members=True).mean(0))


def test_the_error_of_a_stored_state_dict_names_the_step_that_loads_it(source, shared, many_classes):
    stored = branchify.transform(source, init="fresh", input_size=SIZE).state_dict()
    with pytest.raises(RuntimeError) as caught:
        branchify.transform(source, input_size=SIZE).load_state_dict(stored)
    assert 'init="fresh", split="1"' in caught.value.__notes__[0]
    branchify.transform(source, init="fresh", split="1", input_size=SIZE).load_state_dict(stored)

    again = branchify.transform(many_classes, split=shared.plan.split, input_size=SIZE)
    again.load_state_dict(shared.state_dict())
    with pytest.raises(RuntimeError, match="share 4, and the weights have one for each"):
        again.load_state_dict(shared.state_dict() | {"branches.1.4.weight": torch.zeros(250, WIDTH)})


def test_copies_of_an_input_count_once_and_the_report_shows_its_doubt(source):
    report = branchify.transform(source, data=[IMAGES[:64]] * 5, split="1.1.conv2").plan.fit
    assert (report.fitted_inputs, report.held_out_inputs) == (48, 16)
    assert "(likely 79% to 100%)" in replace(report, agreement=1.0).summary()  # 0.025 ** (1 / 16)
