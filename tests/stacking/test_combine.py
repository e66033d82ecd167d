import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

import branchify
from branchify import BranchifyError, stacking
from tests.stacking.support import batches, net, trained, value_of, write
from tests.support import same_weights


def test_a_stack_is_the_log_of_the_weighted_mean_of_probabilities(tmp_path):
    models, x = [net(), net(), net()], torch.randn(5, 4)
    stack = stacking.stack(net(), write(tmp_path, models), weights=[2, 1, 1])
    expected = sum(w * model(x).softmax(1) for w, model in zip((0.5, 0.25, 0.25), models, strict=True))
    torch.testing.assert_close(stack(x).exp(), expected)
    torch.testing.assert_close(stack(x, members=True)[1], models[1](x))


def test_a_stack_of_predictors_mixes_the_networks_inside():
    models, inputs = [nn.Linear(4, 3) for _ in range(2)], torch.randn(50, 4)
    predictors = [branchify.calibrate(model, [inputs], risk=None, coverage=None) for model in models]
    expected = sum(model(inputs).softmax(1) for model in models) / 2
    torch.testing.assert_close(branchify.Stack(predictors, torch.tensor([0.5, 0.5]))(inputs).exp(), expected)


def test_a_stack_of_ensembles_survives_saving(tmp_path, ensemble, images):
    other = copy.deepcopy(ensemble)
    nn.init.normal_(other.branches[0].fc.weight)
    stack = stacking.stack(ensemble, write(tmp_path, [ensemble, other]), [0.3, 0.7])
    branchify.save(stack, tmp_path / "stack.safetensors")
    assert torch.equal(branchify.load(tmp_path / "stack.safetensors")(images), stack(images))


def test_the_equal_average_is_torchs_own(tmp_path):
    models, theirs = trained(), AveragedModel(net(), use_buffers=True)
    for model in models:
        theirs.update_parameters(model)
    ours, x = stacking.average(net(), write(tmp_path, models)), torch.randn(5, 4)
    torch.testing.assert_close(ours(x), theirs(x))
    assert type(ours) is nn.Sequential and not ours.training


def test_weights_apply_and_nothing_given_is_changed(tmp_path):
    model, paths = net(9), write(tmp_path, [net(0), net(7), net(14)])
    before = [path.read_bytes() for path in paths]
    assert value_of(stacking.average(model, paths, stacking.weights([1, 2, 4], "inverse_loss"))) == 4
    assert value_of(model) == 9 and [path.read_bytes() for path in paths] == before


def test_the_result_does_not_change_with_its_files(tmp_path):
    paths = write(tmp_path, [net(1)])
    stack = stacking.stack(net(), paths)
    paths[0].write_bytes(bytes(paths[0].stat().st_size))
    assert value_of(stack) == 1


def test_half_precision_is_summed_in_float32(tmp_path):
    paths = write(tmp_path, [net(value).half() for value in (40_000, 40_064)])
    assert value_of(stacking.average(net().half(), paths)) == 40_032


def test_tied_weights_stay_tied_and_count_once(tmp_path):
    def tied(value):
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        model[1].weight = nn.init.constant_(model[0].weight, value)
        return model

    result = stacking.average(tied(0), write(tmp_path, [tied(1), tied(3)]))
    assert result[0].weight is result[1].weight and value_of(result) == 2


@pytest.mark.parametrize(("weights", "message"), [([1], "1 weights for 2"), ([0, 0], "All weights are zero")])
def test_weights_must_fit_the_files(weights, message, tmp_path):
    with pytest.raises(BranchifyError, match=message):
        stacking.average(net(), write(tmp_path, [net(), net()]), weights)


def test_refreshed_statistics_are_the_mean_over_batches_and_an_empty_loader_changes_nothing():
    model = nn.Sequential(nn.Dropout(0.9), nn.BatchNorm1d(1, momentum=0.3)).train()
    stacking.refresh_norms(model, [{"image": torch.tensor([[m - 1.0], [m + 1]])} for m in (1, 3)])
    assert (model[1].running_mean.item(), model[1].momentum, model[0].training) == (2, 0.3, True)
    before = copy.deepcopy(model)
    for data in ([], [torch.ones(2, 1), torch.ones(2, 5)]):
        with pytest.raises(BranchifyError):
            stacking.refresh_norms(model, data)
        assert same_weights(model, before)


def test_a_refreshed_average_agrees_with_update_bn(tmp_path):
    paths = write(tmp_path, trained())
    ours, theirs = stacking.average(net(), paths, refresh=batches()), stacking.average(net(), paths)
    update_bn(batches(), theirs)
    torch.testing.assert_close(ours[1].running_var, theirs[1].running_var)


def tuned_with_a_frozen_norm(steps):
    """Its first norm keeps the statistics of other data."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(4).eval(), *net().train())
    model[0].running_mean += torch.tensor([2.0, -2, 0, 0])
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for x, y in batches(steps, 128, seed=1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.eval()


def test_frozen_norms_keep_their_statistics_while_the_others_are_refreshed(tmp_path):
    models, train = [tuned_with_a_frozen_norm(steps) for steps in (60, 80)], batches(size=128, seed=3)
    paths = write(tmp_path, models)
    comparison = stacking.compare(models[0], paths, batches(), train=train)
    for ours in (
        stacking.average(models[0], paths, refresh=train),
        comparison.build("average-equal-refreshed"),
    ):
        torch.testing.assert_close(ours[0].running_mean, models[0][0].running_mean)
        features = ours[:2](torch.cat([x for x, _ in train])).detach()
        torch.testing.assert_close(ours[2].running_mean, features.mean(0))
    assert comparison["average-equal-refreshed"].accuracy > 0.85


def test_a_refresh_that_spoils_the_average_is_undone(tmp_path):
    x, y = (torch.cat(parts) for parts in zip(*batches(8), strict=True))
    one_class = [(x[y == 0], y[y == 0])]
    models = trained()
    with pytest.warns(UserWarning, match="shuffled"):
        kept = stacking.average(net(), write(tmp_path, models), refresh=one_class)
    torch.testing.assert_close(kept[1].running_mean, sum(model[1].running_mean for model in models) / 4)


def test_an_average_of_swapped_hidden_units_warns(tmp_path):
    model = trained()[-1]
    swapped = copy.deepcopy(model)
    for name, tensor in swapped.state_dict().items():
        if name != "3.bias" and tensor.ndim:
            tensor.copy_(tensor.flip(1 if name == "3.weight" else 0))
    x, paths = torch.randn(5, 4), write(tmp_path, [model, swapped])
    torch.testing.assert_close(swapped(x), model(x))
    with pytest.warns(UserWarning, match="worse than its members"):
        stacking.average(net(), paths)
    assert stacking.compare(net(), paths, batches()).best_1x.accuracy > 0.8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_results_follow_the_model_to_the_gpu(tmp_path):
    paths = write(tmp_path, [model.cuda() for model in trained()])
    on_gpu, on_cpu = (stacking.compare(net().to(device), paths, batches()) for device in ("cuda", "cpu"))
    assert on_gpu["stack-equal"].nll == pytest.approx(on_cpu["stack-equal"].nll, abs=1e-3)
    assert on_gpu.build("stack-equal")(torch.randn(2, 4, device="cuda")).is_cuda
