import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import branchify
from branchify import BranchifyError, metrics, stacking
from branchify.core.info import ModelInfo
from branchify.core.seen import digests_of_inputs
from tests.stacking.support import batches, net, trained, write
from tests.support import Apply


@pytest.fixture
def paths(tmp_path):
    return write(tmp_path, trained())


def joined(data):
    return [torch.cat(parts) for parts in zip(*data, strict=True)]


def test_every_row_is_what_its_module_scores(paths):
    test = batches(seed=1)
    comparison, (x, y) = (
        stacking.compare(net(), paths, batches(), test=test, train=batches(seed=2)),
        joined(test),
    )
    assert len(comparison.candidates) == 12
    for row in comparison.candidates:
        module = comparison.build(row.name)
        with torch.no_grad():
            logits = module(x)
        assert row.nll == pytest.approx(nn.functional.cross_entropy(logits, y).item(), abs=1e-5)
        assert row.accuracy == (logits.argmax(1) == y).sum() / len(y)
        assert row.ece == pytest.approx(metrics.ece(logits.softmax(1), y), abs=1e-5)
        assert row.cost == len(getattr(module, "members", [module]))
    assert comparison.best.on_fit.accuracy == max(row.on_fit.accuracy for row in comparison.candidates)
    assert comparison.best_1x.cost == 1


def test_the_scored_data_has_no_say_in_any_weight_or_choice(paths):
    wrong = [(x, (y + 1) % 3) for x, y in batches(seed=1)]
    first, second = (stacking.compare(net(), paths, batches(), test=t) for t in (batches(seed=1), wrong))
    assert [row.weights for row in first.candidates] == [row.weights for row in second.candidates]
    assert (first.best.name, first.best_1x.name) == (second.best.name, second.best_1x.name)
    assert first.best.accuracy > 0.8 > second.best.accuracy


def test_without_test_data_half_is_kept_back_and_a_generator_will_do(paths):
    comparison = stacking.compare(net(), paths, iter(batches()), budget=2)
    assert (comparison.fitted_on, comparison.scored_on) == (64, 64)
    assert comparison["stack-budget"].cost <= 2
    assert "best overall" in str(comparison)


def test_the_half_that_chose_is_recorded_and_copies_stay_on_one_side(paths):
    x, y = joined(batches())
    comparison = stacking.compare(net(), paths, [(x, y), (x[:50], y[:50])])
    chose = torch.tensor(ModelInfo.of(model := comparison.build()).chosen_by.holds(digests_of_inputs(x)))
    scored = torch.cat([(~chose).nonzero(), (~chose[:50]).nonzero()])[:, 0]
    assert (int(chose.sum()), comparison.scored_on) == (64, len(scored))
    expected = nn.functional.cross_entropy(model(x[scored]), y[scored]).item()
    assert comparison.best.nll == pytest.approx(expected, abs=1e-5)
    assert ModelInfo.of(comparison.build("stack-equal")).chosen_by is None
    with pytest.raises(BranchifyError, match="chose the model's weights"):
        branchify.calibrate(model, [(x[chose], y[chose])])


def test_each_checkpoint_sees_each_batch_once(paths):
    model, calls = net(), []
    model.register_forward_hook(lambda _, x, y: calls.append(len(y)))
    outputs = stacking.run(model, paths, batches())
    outputs.probs(outputs.fit_weights(2))
    assert calls.count(32) == 4 * 4


def test_the_greedy_soup_leaves_out_a_stranger(tmp_path):
    comparison = stacking.compare(net(), write(tmp_path, [*trained(), net(5)]), batches(), by="nll")
    assert comparison["average-greedy"].weights[-1] == 0


@pytest.mark.parametrize("losses", ["recorded", "training", "validation"])
def test_the_rules_weigh_the_losses_that_were_asked_for(losses, tmp_path):
    models, recorded = trained(3), iter([1, 2, 4])
    paths = write(tmp_path, models, lambda state: {"model": state, "loss": next(recorded)})
    data = {"training": batches(seed=2), "validation": batches()}
    comparison = stacking.compare(
        net(), paths, data["validation"], test=batches(seed=1), train=data["training"], losses=losses
    )
    expected = torch.tensor([1.0, 2, 4])
    if losses in data:
        x, y = joined(data[losses])
        expected = torch.stack([nn.functional.cross_entropy(model(x), y) for model in models]).detach()
    assert comparison["stack-inverse-loss"].weights == pytest.approx(1 / expected / (1 / expected).sum())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no batches"),
        ("val/", "Expected batches"),
        ([torch.ones(2, 4)], r"\(inputs, labels\)"),
        ([(torch.ones(2, 9), torch.tensor([0, 1]))], "does not run"),
        ([(torch.ones(2, 4), torch.tensor([0, 3]))], "from 0 to 2"),
        (DataLoader(TensorDataset(*joined(batches())), 32, shuffle=True), "shuffling off"),
    ],
)
def test_bad_data_is_named(data, message, paths):
    with pytest.raises(BranchifyError, match=message):
        stacking.compare(net(), paths, data)


def test_members_with_next_to_no_weight_cost_nothing(tmp_path):
    recorded = iter([20, 2, 1])
    paths = write(tmp_path, trained(3), lambda state: {"model": state, "loss": next(recorded)})
    assert stacking.compare(net(), paths, batches())["stack-likelihood"].cost == 2


def test_checkpoints_at_chance_point_to_the_preprocessing(paths):
    with pytest.warns(UserWarning, match="constant guess"):
        stacking.compare(net(), paths, [(x + 100, y) for x, y in batches()])


def test_a_file_that_changed_since_it_was_scored_is_not_built_from(paths):
    comparison = stacking.compare(net(), paths, batches())
    torch.save({"model": net().state_dict(), "epoch": 99}, paths[-1])
    with pytest.raises(BranchifyError, match=r"epoch3\.pt changed"):
        comparison.build("stack-equal")


def test_logits_are_found_in_a_dict_or_a_tuple(paths):
    def returning(wrap):
        return stacking.run(nn.Sequential(*net(), Apply(lambda _, x: wrap(x))), paths, batches()).log_probs

    assert torch.equal(returning(lambda x: {"logits": x}), returning(lambda x: x))
    assert torch.equal(returning(lambda x: (x, -x)), returning(lambda x: x))


def test_a_trainers_other_files_are_not_checkpoints(paths, tmp_path):
    for name in ("optimizer.pt", "optim_epoch3.pth", "training_args.bin"):
        torch.save({"lr": 0.1}, tmp_path / name)
    assert stacking.run(net(), tmp_path, batches()).paths == tuple(paths)
