"""`init="fit"`, on small networks that have learnt a task."""

import copy
import io
import warnings
from dataclasses import astuple
from functools import partial
from itertools import count

import pytest
import torch
from rich.console import Console
from sklearn.metrics import r2_score
from timm.layers import Conv2dSame, LayerNorm2d, ScaledStdConv2d, SqueezeExcite, StdConv2dSame
from timm.models.convnext import ConvNeXtBlock
from timm.models.resnet import BasicBlock
from torch import nn
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import DataLoader, TensorDataset

import branchify
from branchify import BranchifyError, loop, metrics
from branchify.core.task import Task
from branchify.metrics.agreement import agreement_of
from branchify.rewrite.fit import features, fitter
from branchify.rewrite.fit import inputs as fit_inputs
from branchify.rewrite.fit.linear_maps import linear_map
from branchify.rewrite.fit.regression import Regression
from tests.support import Apply, assert_survives_saving, conv_block, same_weights

SIZE, WIDTH, CLASSES = (3, 8, 8), 48, 4
pytestmark = pytest.mark.filterwarnings("error:The ensemble follows its source poorly")


def labelled(count, seed):
    """Smooth images. The class is the brightest quarter."""
    coarse = torch.randn(count, 3, 2, 2, generator=torch.Generator().manual_seed(seed))
    return interpolate(coarse, SIZE[1:], mode="bilinear"), coarse.mean(1).flatten(1).argmax(1)


IMAGES, LABELS = labelled(300, seed=0)
UNSEEN, UNSEEN_LABELS = labelled(300, seed=1)


def conv(inputs=WIDTH, outputs=WIDTH, kind=nn.Conv2d, **options):
    return kind(inputs, outputs, 3, padding=1, **options)


class Activated(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).relu()


def dense_block():
    grow = nn.Sequential(nn.BatchNorm2d(WIDTH), nn.ReLU(), conv(WIDTH, 24))
    return Apply(
        lambda block, x: block.join(torch.cat([x, block.grow(x)], 1)),
        grow=grow,
        join=nn.Conv2d(WIDTH + 24, WIDTH, 1),
    )


BLOCKS = {
    "residual": lambda: BasicBlock(WIDTH, WIDTH),
    "depthwise": lambda: nn.Sequential(
        conv(groups=WIDTH), nn.BatchNorm2d(WIDTH), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 1)
    ),
    "gate": lambda: nn.Sequential(conv_block(WIDTH, WIDTH), SqueezeExcite(WIDTH, 0.25)),
    "concatenation": dense_block,
    "LayerNorm, channels last": lambda: ConvNeXtBlock(WIDTH, kernel_size=3, ls_init_value=0.5),
    "LayerNorm, channels first": lambda: nn.Sequential(conv(), LayerNorm2d(WIDTH), nn.GELU()),
    "GroupNorm": lambda: nn.Sequential(conv(), nn.GroupNorm(4, WIDTH), nn.ReLU()),
    "no norm": lambda: nn.Sequential(conv(), nn.ReLU(inplace=True), conv(bias=False), nn.ReLU()),
    "standardised": lambda: nn.Sequential(
        ScaledStdConv2d(WIDTH, WIDTH, 1), nn.ReLU(), conv(kind=ScaledStdConv2d)
    ),
    "standardised, no gain": lambda: nn.Sequential(
        StdConv2dSame(WIDTH, WIDTH, 3), nn.GroupNorm(4, WIDTH), nn.ReLU()
    ),
    "transposed": lambda: nn.Sequential(nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2), nn.ReLU(), nn.AvgPool2d(2)),
}


def train(model, steps, rate=3e-3):
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    for _ in range(steps):
        batch = torch.randperm(len(IMAGES))[:32]
        optimizer.zero_grad()
        cross_entropy(model(IMAGES[batch]), LABELS[batch]).backward()
        optimizer.step()
    return model.eval()


def trained(block, steps=30):
    torch.manual_seed(0)
    stage = nn.Sequential(conv_block(16, WIDTH, 2), block())
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, CLASSES)
    return train(nn.Sequential(conv_block(3, 16, 2), stage, *head), steps)


def fit(source, data=IMAGES, **options):
    return branchify.transform(source, data=data, **{"seed": 0, "split": "1"} | options)


@torch.no_grad()
def explained(source, ensemble, images=UNSEEN):
    theirs, ours = (model.eval()(images).float().log_softmax(1) for model in (source, ensemble))
    theirs, ours = (logits - logits.mean(1, keepdim=True) for logits in (theirs, ours))
    return r2_score(theirs, ours, multioutput="variance_weighted")


def unfitted(ensemble):
    return {one.place: one.reason for one in ensemble.plan.deviations if "not fitted" in one.reason}


@pytest.fixture(scope="module")
def source():
    return trained(BLOCKS["residual"])


@pytest.fixture(scope="module")
def fitted(source):
    return fit(source)


@pytest.mark.parametrize("kind", BLOCKS)
def test_every_kind_of_layer_is_fitted(kind):
    source = trained(BLOCKS[kind])
    ensemble = fit(source)
    inherited = branchify.transform(source, init="inherit", input_size=SIZE, seed=0)
    assert unfitted(ensemble) == {}
    assert 1 - explained(source, ensemble) < min(0.03, (1 - explained(source, inherited)) / 3)


def test_a_layer_that_is_called_twice_is_fitted():
    source = trained(lambda: Apply(lambda b, x: b.conv(b.conv(x).relu()), conv=conv()))
    ensemble = fit(source, tolerance=0.1)
    assert unfitted(ensemble) == {}
    assert explained(source, ensemble) > 0.97


def test_one_branch_stays_the_source(source):
    assert explained(source, fit(source, n=1)) > 0.9999


@pytest.mark.parametrize(
    ("block", "place", "reason"),
    [
        (lambda: conv(kind=Activated), "1.1", "does more than a conv"),
        (
            lambda: Apply(lambda b, x: b.conv(x) * b.conv.weight.norm(), conv=conv()),
            "1.1.conv",
            "also used outside",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The ensemble follows its source poorly")
def test_a_layer_that_cannot_be_fitted_inherits_and_the_plan_says_so(block, place, reason):
    ensemble = fit(trained(block, steps=5), n=1)
    assert list(unfitted(ensemble)) == [place]
    assert reason in unfitted(ensemble)[place]
    assert f"{place}: inherited and not fitted" in str(ensemble.plan)


@pytest.mark.parametrize("training", [False, True])
def test_the_source_and_the_data_are_untouched(source, training):
    model, images = copy.deepcopy(source).train(training), IMAGES.clone()
    model.zero_grad()
    generator = torch.get_rng_state()
    ensemble = fit(model, images)
    assert same_weights(model, source)
    assert torch.equal(images, IMAGES)
    assert torch.equal(torch.get_rng_state(), generator)
    assert {module.training for module in (*model.modules(), *ensemble.modules())} == {training}
    assert all(p.grad is None and p.requires_grad for p in (*model.parameters(), *ensemble.parameters()))
    assert not {p.data_ptr() for p in model.parameters()} & {p.data_ptr() for p in ensemble.parameters()}
    assert all(torch.equal(t, source.state_dict()[name]) for name, t in ensemble.trunk.state_dict().items())


def test_branches_differ_even_with_equal_groups(source):
    with torch.no_grad():
        first, second, third = fit(source, groups=(1, 1, 1))(UNSEEN, members=True)
    assert min((first - second).std(), (first - third).std(), (second - third).std()) > 0.02 * first.std()


def test_train_mode_predicts_as_eval_mode_does(fitted):
    with torch.no_grad():
        before, after = fitted(IMAGES), copy.deepcopy(fitted).train()(IMAGES)
    assert (before - after).std() < 0.05 * before.std()


def test_every_branch_goes_on_learning():
    ensemble = fit(trained(BLOCKS["residual"], steps=6))
    ensemble.trunk.requires_grad_(False)

    @torch.no_grad()
    def losses():
        return torch.stack([cross_entropy(one, UNSEEN_LABELS) for one in ensemble(UNSEEN, members=True)])

    before = losses()
    train(ensemble, 20)
    assert (losses() < 0.8 * before).all()


def test_large_trained_weights_are_brought_to_a_fresh_size(source, fitted):
    model = copy.deepcopy(source)
    with torch.no_grad():
        model[1][1].conv1.weight *= 30
        model[1][1].bn1.running_mean *= 30
        model[1][1].bn1.running_var *= 900
    ensemble = fit(model)
    assert ensemble.branches[0].get_submodule("1.1.conv1").weight.std() < 2 * source[1][1].conv1.weight.std()
    assert explained(model, ensemble) == pytest.approx(explained(source, fitted), abs=0.01)


def test_the_report_is_of_inputs_that_were_not_fitted(source, fitted, tmp_path):
    inputs = fit_inputs.Inputs(IMAGES, source, None)
    used, held_out = (torch.stack(part) for part in astuple(inputs.sample())[:2])
    assert len(torch.cat([used, held_out]).unique(dim=0)) == len(used) + len(held_out) == len(IMAGES)

    report = fitted.plan.fit
    assert (report.fitted_inputs, report.held_out_inputs) == (270, 30)
    assert report.explained_variance == pytest.approx(explained(source, fitted, held_out), abs=1e-4)
    assert 0.8 < report.agreement <= metrics.accuracy(fitted(held_out).softmax(1), source(held_out).argmax(1))
    assert report.summary() in str(fitted.plan)
    assert_survives_saving(fitted, UNSEEN[:2], tmp_path)


@pytest.mark.parametrize(
    ("kind", "agreement"), [("multiclass", 1 / 2), ("multilabel", 3 / 4), ("regression", None)]
)
def test_agreement_suits_the_task(kind, agreement):
    theirs, ours = torch.tensor([[2.0, -1], [1, 3]]), torch.tensor([[1.0, -2], [1, -1]])
    assert agreement_of([(theirs, ours)], Task(kind))[0] == agreement


def test_a_second_head_that_is_fitted_poorly_warns(source):
    """No narrower network can follow so fast a wave."""
    model = Apply(lambda net, x: (logits := net.body(x), (1000 * logits[:, 0]).sin()), body=source)
    with pytest.warns(UserWarning, match="follows its source poorly"):
        report = fit(model, split="body.1").plan.fit
    assert report.agreement > 0.8
    assert report.explained_variance < 0.3


def test_a_poor_fit_warns():
    with pytest.warns(UserWarning, match="follows its source poorly.*Give more inputs") as caught:
        fit(trained(BLOCKS["no norm"], steps=0), torch.randn(8, *SIZE), n=4)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "batches",
    [
        lambda: DataLoader(TensorDataset(IMAGES, LABELS), 32, generator=torch.Generator()),
        lambda: iter(IMAGES.split(7)),
        lambda: ({"image": batch.double(), "label": None} for batch in IMAGES.split(100)),
    ],
    ids=["loader", "read once", "dicts of doubles"],
)
def test_any_form_of_the_same_inputs_gives_the_same_ensemble(source, batches, fitted):
    assert explained(fitted, fit(source, batches())) == pytest.approx(1, abs=1e-6)


def test_inputs_may_differ_in_size(source):
    assert explained(source, fit(source, [IMAGES[:150], interpolate(IMAGES[150:], (7, 9))])) > 0.95


def test_a_loader_without_an_end_is_cut_off(source, monkeypatch):
    monkeypatch.setattr(fit_inputs, "MOST_INPUTS", 400)
    report = fit(source, (IMAGES + 0.01 * turn for turn in count())).plan.fit
    assert report.fitted_inputs + report.held_out_inputs == 400


def test_activations_beyond_the_memory_bound_are_fitted_in_rounds_with_progress(source, fitted, monkeypatch):
    screen, rounds, start = io.StringIO(), [], fitter.LayerFit.add
    monkeypatch.setattr(fitter, "ROUND_BYTES", 2**19)
    monkeypatch.setattr(fitter.LayerFit, "add", lambda fit, step: (rounds.append(step), start(fit, step)))
    monkeypatch.setattr(loop, "Console", lambda **_: Console(file=screen, force_terminal=True))
    assert explained(source, fit(source)) == pytest.approx(explained(source, fitted), abs=0.01)
    assert rounds.count(rounds[0]) > 2
    assert "Fitting the branches" in screen.getvalue()


def test_of_more_inputs_than_fit_in_memory_an_even_sample_is_kept(source, monkeypatch):
    monkeypatch.setattr(fit_inputs, "MOST_KEPT", 100)
    numbered = torch.arange(1000.0).view(-1, 1, 1, 1).expand(-1, *SIZE)
    kept = torch.stack(fit_inputs.Inputs(numbered, source, None).sample().fitted)
    assert len(kept) == 84
    assert kept.mean() == pytest.approx(500, abs=100)


@pytest.mark.parametrize("offset", [0, 1000])
def test_half_precision_is_used_only_where_it_keeps_the_inputs_apart(source, monkeypatch, offset):
    model = copy.deepcopy(source)
    model[0][0].padding_mode = "replicate"
    model[0][1].running_mean += offset * model[0][0].weight.detach().sum((1, 2, 3))
    monkeypatch.setattr(features, "_MANY_VALUES", 0)
    assert explained(model, fit(model, IMAGES / 4 + offset), UNSEEN / 4 + offset) > 0.97


def test_inputs_whose_features_do_not_fit_in_memory_are_left_out(source, monkeypatch):
    monkeypatch.setattr(features, "FEATURE_BYTES", 128 * 16 * 4 * 4 * 4)
    assert fit(source).plan.fit.fitted_inputs == 128


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_ensemble_has_the_dtype_of_the_source(source, dtype):
    model = copy.deepcopy(source).to(dtype)
    ensemble = fit(model)
    assert {parameter.dtype for parameter in ensemble.parameters()} == {dtype}
    assert explained(model, ensemble, UNSEEN.to(dtype)) > 0.95


@pytest.mark.parametrize("context", [torch.inference_mode, partial(torch.autocast, "cpu")])
def test_the_callers_mode_changes_nothing(source, fitted, context):
    with context():
        ensemble = fit(source)
    assert same_weights(ensemble, fitted)


def test_inputs_that_are_all_alike_give_finite_weights(source):
    with warnings.catch_warnings(action="ignore"):
        ensemble = fit(source, IMAGES[:1] + 1e-6 * torch.randn(20, *SIZE))
    assert ensemble(UNSEEN).isfinite().all()
    torch.testing.assert_close(ensemble(IMAGES[:1]), source(IMAGES[:1]), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "at least 8 different inputs, and data gave 0"),
        (iter([]), "A generator is empty once it has been read"),
        (IMAGES[:5], "data gave 5"),
        ([IMAGES, IMAGES[:4].log()], "Batch 1 holds NaN"),
        ([IMAGES * 1e38], "NaN or infinity"),
        (IMAGES.byte(), "uint8 values"),
        (list(IMAGES), r"shape \(3, 8, 8\).*DataLoader"),
        (IMAGES.permute(0, 2, 3, 1), r"\(8, 8, 3\) from data.*channels first"),
        ([IMAGES, IMAGES[:, :2]], r"\(2, 8, 8\)"),
        (TensorDataset(IMAGES), "Put it in a DataLoader"),
        ("photos", "Expected batches"),
        (["cat.png"], "Batch 0 is a str"),
    ],
)
def test_bad_data_is_named(source, data, message):
    with pytest.raises(BranchifyError, match=message):
        fit(source, data)


def test_bad_options_and_sources_are_named(source):
    with pytest.raises(BranchifyError, match="reads no data"):
        branchify.transform(source, init="inherit", data=IMAGES)
    with pytest.raises(BranchifyError, match="shared_groups=1"):
        fit(source, shared_groups=2)
    with pytest.raises(BranchifyError, match="real device"):
        fit(copy.deepcopy(source).to("meta"))
    for path in ("1.1.bn2", "4"):
        broken = copy.deepcopy(source)
        broken.get_submodule(path).weight.data[0] = torch.nan
        with pytest.raises(BranchifyError, match="the model has NaN or infinity at"):
            fit(broken)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 5, 2, 3, dilation=2), (4, 17)),
        (nn.Conv2d(4, 6, (3, 2), padding=1, groups=2, padding_mode="reflect"), (4, 5, 6)),
        (Conv2dSame(4, 6, 3, 2), (4, 6, 6)),
        (nn.Conv3d(4, 4, 3, (1, 2, 2), 1, groups=4), (4, 3, 5, 5)),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), (4, 3, 4)),
        (nn.Linear(4, 6), (3, 5, 4)),
    ],
    ids=lambda value: type(value).__name__,
)
@torch.no_grad()
def test_a_regression_recovers_the_layer_that_made_its_targets(layer, shape):
    student = copy.deepcopy(layer)
    student.reset_parameters()
    view, regression = linear_map(student), None
    for batch in (torch.randn(400, *shape) + 1).split(100):
        goal = view.by_position(layer(batch))
        rows = view.features(batch, torch.arange(goal.shape[1])), view.in_groups(goal)
        regression = regression or Regression(*rows, intercept=True)
        regression.add(*rows)
    matrices = regression.solve(view.matrices())
    view.set_matrices(matrices)
    torch.testing.assert_close(student.weight, layer.weight, atol=0.02, rtol=0)
    torch.testing.assert_close(regression.offsets(matrices), layer.bias, atol=0.03, rtol=0)


def test_a_model_may_overwrite_what_a_backward_pass_would_need():
    layers = conv_block(3, WIDTH), conv_block(WIDTH, WIDTH, 2), nn.Flatten(), nn.Linear(16 * WIDTH, CLASSES)
    source = Apply(lambda m, x: m.net(x).exp().add_(1), net=nn.Sequential(*layers)).eval()
    fitted = branchify.transform(source, n=1, init="fit", data=IMAGES)
    torch.testing.assert_close(fitted(UNSEEN), source(UNSEEN), atol=0.01, rtol=0)


def test_one_number_for_the_whole_batch_is_left_out_of_the_report(source):
    with_penalty = Apply(lambda m, x: (logits := m.net(x), logits.abs().mean()), net=source).eval()
    assert fit(with_penalty, split="net.1").plan.fit.explained_variance > 0.9
