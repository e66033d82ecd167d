"""What `early_exit` takes, and what its result answers."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import branchify
from branchify import BranchifyError, early_exit
from branchify.core.info import ModelInfo, input_size_of
from branchify.core.seen import SeenImages, digests_of_inputs
from branchify.decide.exit_thresholds import describe_exits, fit_exits
from tests.early_exit.support import (
    ROUTES,
    SIZE,
    SMALLER,
    answers_of_each_stage,
    branched,
    draw,
    gap,
    model_of,
    of_one_size,
    on_route,
    source,
    trained,
    wrong_when_small,
)
from tests.support import SIGNAL, Apply, macs_of, same_weights, signal_net


@pytest.mark.parametrize("kind", ROUTES)
def test_each_input_gets_the_answer_of_the_first_stage_that_is_sure(kind):
    model, (images, _) = model_of(kind), draw(200)
    quick, stages = on_route(model, *ROUTES[kind]), answers_of_each_stage(model, images, *ROUTES[kind])
    expected, counts = [], []
    for answers in torch.stack(stages, 1):
        is_sure = [
            gap(answer) >= least for answer, least in zip(answers, [*quick.thresholds, -1], strict=True)
        ]
        counts.append(is_sure.index(True) + 1)
        expected.append(answers[counts[-1] - 1])
    torch.testing.assert_close(quick(images), torch.stack(expected), atol=1e-4, rtol=1e-4)
    assert quick.stages_run(images).tolist() == quick.branches_run(images).tolist() == counts
    assert len(set(counts)) == len(stages)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("kind", ROUTES)
def test_what_it_reports_is_what_it_does(kind, labelled):
    model, (images, labels) = model_of(kind), draw(400)
    batches = zip(images.split(150), labels.split(150), strict=True) if labelled else iter(images.split(150))
    quick = early_exit(model, batches, max_drop=0.01)
    with FlopCounterMode(display=False) as counter:
        predicted = quick(images).argmax(1)
    macs = (
        counter.get_total_flops() / 2 / len(images) / macs_of(source() if kind == "ensemble" else model, SIZE)
    )
    fitted, own = quick.fitted, model(images).argmax(1)
    assert fitted["macs"] == pytest.approx(macs, abs=0.01) and macs < 0.8
    assert fitted["agreement"] == pytest.approx((predicted == own).double().mean().item())
    assert fitted["exits"] == pytest.approx(
        [(quick.stages_run(images) == n + 1).double().mean().item() for n in range(len(fitted["stages"]))]
    )
    if labelled:
        assert fitted["accuracy"] == pytest.approx((predicted == labels).double().mean().item())
        assert fitted["accuracy"] >= (own == labels).double().mean() - 0.01 - 1e-9
    else:
        assert fitted["accuracy"] is None and fitted["agreement"] >= 0.99
    assert not fitted["is_bound"] and "is an estimate" in describe_exits(fitted)
    assert input_size_of(quick) == SIZE


@pytest.mark.parametrize("kind", ROUTES)
def test_with_enough_inputs_the_drop_is_a_bound_and_more_slack_saves_more(kind):
    model, data, (images, _) = model_of(kind), [draw(800)[0]], draw(2000)
    careful, bold = (fit_exits(model, data, max_drop) for max_drop in (0.02, 0.1))
    assert careful.fitted["is_bound"] and "95% confidence" in describe_exits(careful.fitted)
    assert (careful(images).argmax(1) != model(images).argmax(1)).double().mean() <= 0.02
    assert bold.fitted["macs"] < careful.fitted["macs"] < 0.9


def test_copies_of_an_input_prove_nothing():
    images, _ = draw(50)
    fitted = early_exit(model_of("plain"), [images] * 20, max_drop=0.05).fitted
    assert fitted["inputs"] == 50 and not fitted["is_bound"]


@pytest.mark.parametrize(
    ("build", "size"),
    [
        (of_one_size, SIZE),
        (
            lambda: Apply(
                lambda m, x: m.fc(m.conv(x).view(-1, 16)), conv=nn.Conv2d(3, 1, 2, 2), fc=nn.Linear(16, 4)
            ),
            SIZE,
        ),
        (wrong_when_small, SIZE),
        (signal_net, SIGNAL),
    ],
    ids=["one size", "rows that merge at another size", "wrong when small", "no image"],
)
def test_where_no_stage_pays_it_takes_the_models_own_path_and_says_so(build, size):
    model, inputs = build().eval(), torch.randn(100, *size)
    with pytest.warns(UserWarning, match="takes the model's own path"):
        quick = early_exit(model, [inputs])
    assert quick.fitted["stages"] == ["the whole model"] and not quick.fitted["pays"]
    assert quick(inputs).equal(model(inputs)) and same_weights(quick.model, model)


def test_the_cheaper_member_goes_first_even_without_weight():
    large, small, _ = model_of("stack").members
    stack, (images, _) = branchify.Stack([large, small], torch.tensor([1.0, 0])), draw(300)
    quick = early_exit(stack, [images], max_drop=0.05)
    assert quick.order == (1, 0) and (quick(images).argmax(1) == large(images).argmax(1)).sum() >= 285


def test_a_learned_head_settles_what_reaches_the_last_branch():
    ensemble, (images, _) = trained(branched(source(), head="linear"), steps=1), draw(20)
    quick = fit_exits(ensemble, [images])
    quick.smaller, quick.order, quick.thresholds = None, (2, 0, 1), (torch.inf, torch.inf)
    torch.testing.assert_close(quick(images), ensemble(images))


@pytest.mark.parametrize("kind", ["ensemble", "stack"])
def test_one_logit_under_a_sigmoid_from_a_model_that_keeps_its_batch_size(kind):
    def forward(self, x):
        batch = x.shape[0]
        return self.fc(self.body(x).view(batch, -1)).sigmoid()

    models = [Apply(forward, body=source()[:-2], fc=nn.Linear(36, 1)).eval() for _ in range(2)]
    model = branched(models[0], n=2) if kind == "ensemble" else branchify.Stack(models, torch.ones(2) / 2)
    images, _ = draw(50)
    quick = fit_exits(model.eval(), [(images, torch.rand(50, 1).round())], max_drop=0)
    first = model(images, members=True)[1]
    sureness = first.logit().abs() if kind == "ensemble" else first.abs()
    quick.smaller, quick.order, quick.thresholds = None, (1, 0), (sureness.quantile(0.5).item(),)
    torch.testing.assert_close(quick(images), first.where(sureness >= quick.thresholds[0], model(images)))


def test_inputs_that_chose_the_model_confirm_no_bound():
    model, data = model_of("plain"), [draw(300)]
    assert early_exit(model, data, max_drop=0.05).fitted["is_bound"]
    ModelInfo(chosen_by=SeenImages.of(digests_of_inputs(data[0][0]))).attach_to(model := deepcopy(model))
    assert not early_exit(model, data, max_drop=0.05).fitted["is_bound"]


def test_it_is_calibrated_only_on_inputs_that_did_not_choose_its_exits():
    data, (images, labels) = [draw(300)], draw(200)
    quick = early_exit(model_of("plain"), data, max_drop=0.01)
    with pytest.warns(UserWarning, match="300 inputs chose"):
        predictor = branchify.calibrate(quick, [*data, (images, labels)], risk=None)
    assert ModelInfo.of(predictor).calibration["inputs"] == 200
    assert predictor(images).label.equal(quick(images).argmax(1))
    with pytest.raises(BranchifyError, match="chose the model's weights or exits"):
        branchify.calibrate(quick, data)


@pytest.mark.parametrize("kind", ROUTES)
def test_it_is_saved_and_loaded(kind, tmp_path):
    quick, (images, _) = on_route(model_of(kind), *ROUTES[kind]), draw(50)
    branchify.save(quick, tmp_path / "quick.safetensors")
    loaded = branchify.load(tmp_path / "quick.safetensors").eval()
    assert loaded(images).equal(quick(images)) and loaded.fitted == quick.fitted


def test_a_users_own_network_is_loaded_with_its_source(tmp_path):
    model, (images, _) = Apply(lambda m, x: m.net(x) * 2, net=model_of("plain")).eval(), draw(50)
    branchify.save(quick := on_route(model, SMALLER, ()), tmp_path / "quick.safetensors")
    blank = Apply(model.function, net=source())
    assert branchify.load(tmp_path / "quick.safetensors", model=blank).eval()(images).equal(quick(images))


def test_a_model_that_changes_its_input_in_place_sees_each_input_once():
    model, (images, labels) = trained(Apply(lambda m, x: m.net(x.mul_(-3)), net=source())), draw(200)
    before = images.clone()
    quick = early_exit(model, [(images, labels)], max_drop=0.02)
    assert images.equal(before)
    for name, network in (("ensemble_accuracy", model), ("accuracy", quick)):
        assert quick.fitted[name] == (network(images.clone()).argmax(1) == labels).double().mean()


def test_a_classifier_that_ends_in_a_map_of_one_pixel():
    model = nn.Sequential(source()[:-3], nn.AvgPool2d(2), nn.Conv2d(36, 4, 1))
    ensemble, (images, labels) = trained(branched(model), sides=[8]), draw(100)
    predictor = branchify.calibrate(early_exit(ensemble, [(images, labels)], 0.02), [draw(100)], risk=None)
    assert (predictor(images).label == ensemble(images).argmax(1).flatten()).sum() > 80
    with pytest.raises(BranchifyError, match=r"gives a map of shape \(1, 4, 2, 2\)"):
        on_route(ensemble, None, ())(torch.randn(1, 3, 16, 16))


def test_it_is_fitted_under_inference_mode():
    with torch.inference_mode():
        assert early_exit(model_of("stack"), [draw(200)], max_drop=0.02).fitted["macs"] < 0.8


def test_bad_input():
    model, (images, labels) = model_of("plain"), draw(100)
    for data, message in [
        ([], "no batches"),
        ([(images, labels), images], "Some batches have labels"),
        ([(images, labels + 1)], "class indices from 0 to 3"),
        ([(images, torch.rand(100, 4).round())], "multi-label"),
        ([images, torch.randn(5, 2, 8, 8)], r"does not run on a batch of shape \(5, 2, 8, 8\)"),
    ]:
        with pytest.raises(BranchifyError, match=message):
            early_exit(model, data)
    with pytest.raises(BranchifyError, match="max_drop"):
        early_exit(model, [images], max_drop=2)
    with pytest.raises(BranchifyError, match=r"calibrated predictor.*Fit the exits first"):
        early_exit(branchify.calibrate(model, [(images, labels)], risk=None), [images])
    with pytest.raises(BranchifyError, match="segmentation"):
        early_exit(nn.Conv2d(3, 4, 1), [images])


def test_its_result_is_not_transformed():
    quick = on_route(model_of("ensemble"), *ROUTES["ensemble"])
    with pytest.raises(BranchifyError, match=r"already an ensemble|early exit"):
        branchify.transform(quick)
    with pytest.raises(BranchifyError, match="is calibrated"):
        branchify.transform(branchify.calibrate(quick, [draw(100)], risk=None))
