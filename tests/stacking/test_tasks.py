"""Models whose outputs are not (B, classes) logits."""

import pytest
import torch
from scipy.optimize import minimize
from sklearn.metrics import accuracy_score, average_precision_score, f1_score
from torch import nn
from torch.nn import functional as F

import branchify
from branchify import BranchifyError, metrics, stacking
from branchify.core.info import ModelInfo
from branchify.stacking import outputs
from tests.stacking.support import batches, net, trained, write
from tests.support import Apply

pytestmark = pytest.mark.filterwarnings("ignore:.*constant guess")
WEIGHTS = (0.25, 0.75)


def weighted(values):
    return sum(weight * value for weight, value in zip(WEIGHTS, values, strict=True))


def ending_in(function, model):
    return nn.Sequential(*model, Apply(lambda _, x: function(x))).eval()


@pytest.mark.parametrize(
    ("ending", "task", "classes", "link"),
    [
        (lambda x: x.softmax(1), None, 3, lambda x: x.softmax(1)),
        (lambda x: x.log_softmax(1), None, 3, lambda x: x.softmax(1)),
        (torch.squeeze, None, 3, lambda x: x.softmax(1)),
        (torch.sigmoid, None, 3, torch.sigmoid),
        (torch.sigmoid, None, 1, torch.sigmoid),
        (torch.squeeze, "multilabel", 1, torch.sigmoid),
        (torch.clone, "multilabel", 3, torch.sigmoid),
        (torch.clone, "regression", 1, torch.clone),
        (lambda x: x.softmax(1), "regression", 3, None),
    ],
)
def test_a_stack_mixes_what_the_members_mean(ending, task, classes, link, tmp_path):
    models = [net(classes=classes) for _ in range(2)]
    stack = stacking.stack(ending_in(ending, models[0]), write(tmp_path, models), WEIGHTS, task=task)
    for x in (torch.randn(5, 4), torch.randn(1, 4)):
        with torch.no_grad():
            mixed = stack(x) if link is None else link(stack(x))
        torch.testing.assert_close(mixed, weighted([(link or ending)(model(x)) for model in models]))


def test_one_output_is_asked_about(tmp_path):
    with pytest.raises(BranchifyError, match="task='regression'"):
        stacking.stack(net(classes=1), write(tmp_path, [net(classes=1)]))


def test_a_softmax_is_found_in_a_network_of_one_input_size(tmp_path):
    def fixed_size():
        return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(18, 3), nn.Softmax(1))

    models, x = [fixed_size(), fixed_size()], torch.randn(2, 1, 5, 5)
    branchify.save(stacking.stack(fixed_size(), write(tmp_path, models), WEIGHTS), tmp_path / "s.safetensors")
    with torch.inference_mode():
        mixed = branchify.load(tmp_path / "s.safetensors")(x).exp()
    torch.testing.assert_close(mixed, weighted([model(x) for model in models]).detach())


def test_a_network_whose_inputs_cannot_be_made_up_needs_an_example(tmp_path):
    models = [nn.Sequential(nn.EmbeddingBag(9, 3), nn.Softmax(1)) for _ in range(2)]
    paths, x = write(tmp_path, models), torch.randint(9, (4, 5))
    with pytest.raises(BranchifyError, match="example="):
        stacking.stack(models[0], paths)
    stack = stacking.stack(models[0], paths, WEIGHTS, example=x)
    torch.testing.assert_close(stack(x).exp(), weighted([model(x) for model in models]))


def test_a_stack_finds_its_task_when_it_is_made_and_no_call_changes_it():
    models, x = [net().append(nn.Sigmoid()) for _ in range(2)], torch.randn(5, 4)
    stack = branchify.Stack(models, torch.tensor(WEIGHTS)).eval()
    exported = torch.export.export(stack, (x,)).module()
    torch.testing.assert_close(exported(x).sigmoid(), weighted([model(x) for model in models]))
    stack.kind, stack.members_give_probabilities = None, False  # as a release could store it
    before = dict(vars(stack))
    torch.testing.assert_close(stack(x).sigmoid(), weighted([model(x) for model in models]))
    assert vars(stack) == before and stack.kind is None


def test_a_saved_stack_keeps_its_task_and_exports(tmp_path):
    models = [net().append(nn.Sigmoid()) for _ in range(2)]
    branchify.save(stacking.stack(models[0], write(tmp_path, models), WEIGHTS), tmp_path / "s.safetensors")
    stack, x = branchify.load(tmp_path / "s.safetensors"), torch.randn(5, 4)
    assert (ModelInfo.of(stack).task.kind, ModelInfo.of(stack).task.gives_probabilities) == (
        "multilabel",
        False,
    )
    exported = torch.export.export(stack, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},)).module()
    torch.testing.assert_close(exported(x[:3]).sigmoid(), weighted([model(x[:3]) for model in models]))


def test_further_outputs_keep_their_structure_and_are_averaged(tmp_path):
    models, x = [net(), net()], torch.randn(5, 4)
    several = ending_in(lambda x: {"size": (2 * x[:, :1],), "out": x}, net())
    stack = stacking.stack(several, write(tmp_path, models), WEIGHTS)
    torch.testing.assert_close(stack(x)["out"].exp(), weighted([model(x).softmax(1) for model in models]))
    torch.testing.assert_close(stack(x)["size"], (weighted([2 * model(x)[:, :1] for model in models]),))
    assert stack(x, members=True)["size"][0].shape == (2, 5, 1)


def masks(classes, side=6):
    """The class of a pixel is its brightest channel, and the first row has no labels."""
    x = torch.randn(8, 3, side, side)
    labels = x.argmax(1) if classes > 1 else (x[:, 0] > 0).long()
    labels[:, 0] = 255
    return x, labels


def segmenters(classes):
    models = [nn.Conv2d(3, classes, 1) for _ in range(2)]
    for model in models:
        model.weight.data += torch.eye(3)[:classes, :, None, None]
    return models


@pytest.mark.parametrize("classes", [3, 1])
def test_masks_are_scored_on_their_labelled_pixels(classes, tmp_path):
    models, (x, labels) = segmenters(classes), masks(classes)
    test = [(x[:5], labels[:5].byte()), (x[5:], labels[5:].byte())]
    comparison = stacking.compare(
        models[0], write(tmp_path, models), [masks(classes)], test=test, ignore_index=255
    )
    for name in ("stack-equal", "average-equal"):
        logits = comparison.build(name)(x).detach()[:, :, 1:]
        logits = logits if classes > 1 else torch.cat([torch.zeros_like(logits), logits], 1)
        said, true = logits.argmax(1).flatten(), labels[:, 1:].flatten()
        row = comparison[name]
        assert row.nll == pytest.approx(F.cross_entropy(logits, labels[:, 1:]).item(), abs=1e-5)
        assert row.accuracy == pytest.approx((said == true).double().mean().item())
        assert row.ece == pytest.approx(
            metrics.ece(logits.softmax(1).movedim(1, -1).flatten(0, 2), true), abs=1e-5
        )
        assert row.dice == pytest.approx(f1_score(true, said, average="macro" if classes > 1 else "binary"))
    assert comparison.best.on_fit.dice == max(row.on_fit.dice for row in comparison.candidates)
    with pytest.raises(BranchifyError, match="ignore_index" if classes > 1 else "0 or 1"):
        stacking.compare(models[0], tmp_path, test)


def test_large_masks_of_any_size_are_sampled(tmp_path):
    models, data = segmenters(3), [masks(3, 64), masks(3, 48)]
    found = stacking.run(models[0], write(tmp_path, models), data, ignore_index=255)
    exact = [sum(F.cross_entropy(m(x), y, ignore_index=255).item() for x, y in data) / 2 for m in models]
    assert found.log_probs.shape == (2, 16, 3, 1024)
    assert found.losses().tolist() == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_tags_and_numbers_are_scored_and_fitted_by_their_own_loss(task, tmp_path):
    models, x = trained(3), torch.randn(64, 4)
    y = (x[:, :3] > 0).float() if task == "multilabel" else 3 * x[:, :3]
    link, loss = (
        (torch.sigmoid, F.binary_cross_entropy) if task == "multilabel" else (torch.clone, F.mse_loss)
    )
    answers = torch.stack([link(model(x).detach().double()) for model in models])

    def loss_at(weights):
        return loss(torch.tensordot(torch.tensor(weights) / sum(weights), answers, 1), y.double()).item()

    comparison = stacking.compare(net(), write(tmp_path, models), [(x, y)], test=[(x, y)], task=task)
    least = minimize(loss_at, [1 / 3] * 3, bounds=[(1e-9, 1)] * 3).fun
    assert comparison["stack-fitted"].loss == pytest.approx(least, abs=3e-4)
    for row in comparison.candidates:
        module = comparison.build(row.name)
        assert row.loss == pytest.approx(loss(link(module(x)), y).item(), rel=1e-4)
        assert ModelInfo.of(module).task.kind == task
    assert (
        ("rmse" in comparison.to_dict()["candidates"][0])
        == ("RMSE" in str(comparison))
        == (task == "regression")
    )
    with pytest.raises(BranchifyError, match="pass task="):
        stacking.compare(net(), tmp_path, [(x, y)])


def test_the_scores_of_tags_are_scikit_learns(tmp_path):
    val, test = ([(x, x[:, :3] > 0)] for x in torch.randn(2, 64, 4))
    comparison = stacking.compare(net(), write(tmp_path, trained(2)), val, test=test, task="multilabel")
    ((x, y),), row = test, comparison["stack-equal"]
    probs = comparison.build("stack-equal")(x).detach().sigmoid()
    assert row.accuracy == pytest.approx(accuracy_score(y, probs > 0.5))
    assert row.tag_accuracy == pytest.approx(accuracy_score(y.flatten(), probs.flatten() > 0.5))
    assert row.mean_average_precision == pytest.approx(average_precision_score(y, probs))
    no_and_yes = torch.stack([1 - probs.flatten(), probs.flatten()], 1)
    assert row.ece == pytest.approx(metrics.ece(no_and_yes, y.flatten().long()), abs=1e-5)


def test_a_final_softmax_does_not_change_the_scores(tmp_path):
    paths = write(tmp_path, trained(2))
    plain, ended = (stacking.compare(m, paths, batches()) for m in (net(), net().append(nn.Softmax(1))))
    assert [row.nll for row in ended.candidates] == pytest.approx(
        [row.nll for row in plain.candidates], abs=1e-4
    )


def test_outputs_in_a_file_and_in_parts_score_as_those_in_memory(tmp_path, monkeypatch):
    paths = write(tmp_path, trained(3))
    whole = stacking.compare(net(), paths, batches())
    monkeypatch.setattr(outputs, "_MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr("branchify._utils.rows._VALUES_AT_A_TIME", 100)
    for row, same in zip(whole.candidates, stacking.compare(net(), paths, batches()).candidates, strict=True):
        assert same.measured() == pytest.approx(row.measured())
