import copy
import json
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import branchify
from branchify import BranchifyError, early_exit
from branchify.core.info import ModelInfo
from tests.support import Apply, macs_of, small_net

SIZE = (3, 8, 8)


def source(classes=4):
    return small_net(classes=classes, widths=(8, 24, 36))


def draw(count, classes=4):
    """A class is a colour, under noise that leaves some images in doubt."""
    labels = torch.randint(classes, (count,))
    colours = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]])
    return (colours[labels] + 0.3 * torch.randn(count, 3))[..., None, None] + torch.randn(
        count, *SIZE
    ), labels


def trained(model, classes=4, steps=25, **options):
    ensemble = branchify.transform(model, input_size=SIZE, tolerance=0.1, **options)
    optimizer = torch.optim.Adam(ensemble.parameters(), 0.01)
    for _ in range(steps):
        images, labels = draw(32, classes)
        optimizer.zero_grad()
        branchify.SelfDistillationLoss(alpha=0)(ensemble(images, members=True), labels).backward()
        optimizer.step()
    return ensemble.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def ensemble():
    torch.manual_seed(0)
    return trained(source())


@pytest.fixture(scope="module")
def data():
    torch.manual_seed(1)
    return [draw(300), draw(300)]


@pytest.fixture(scope="module")
def quick(ensemble, data):
    quick = early_exit(ensemble, iter(data), max_drop=0.004)
    assert 0.3 < quick.fitted["exits"][0] < 1
    return quick


def test_each_input_gets_the_mean_of_the_branches_that_it_needs(ensemble, quick):
    images, _ = draw(200)
    expected, counts = [], []
    for members in ensemble(images, members=True)[list(quick.order)].unbind(1):
        for count, threshold in enumerate([*quick.thresholds, -1], 1):
            best, second, *_ = members[:count].mean(0).sort(descending=True).values
            if best - second >= threshold:
                break
        expected.append(members[:count].mean(0))
        counts.append(count)
    torch.testing.assert_close(quick(images), torch.stack(expected))
    assert quick.branches_run(images).tolist() == counts and len(set(counts)) > 1


def test_what_it_reports_is_what_it_does(ensemble, quick, data):
    images, labels = (torch.cat(part) for part in zip(*data, strict=True))
    with FlopCounterMode(display=False) as counter:
        accuracy = (quick(images).argmax(1) == labels).double().mean().item()
    macs = counter.get_total_flops() / 2 / len(images) / macs_of(source(), SIZE)
    assert quick.fitted["macs"] == pytest.approx(macs, abs=0.005) and macs < 0.8
    assert quick.fitted["accuracy"] == pytest.approx(accuracy, abs=0.002)
    assert quick.fitted["accuracy"] >= (ensemble(images).argmax(1) == labels).double().mean() - 0.004


def test_the_drop_holds_on_new_data_and_more_slack_saves_more(ensemble, quick, data):
    images, labels = draw(3000)
    full, early = ((model(images).argmax(1) == labels).double().mean() for model in (ensemble, quick))
    assert full - early < 0.012
    assert early_exit(ensemble, data, 0).fitted["macs"] > quick.fitted["macs"]


def test_a_learned_head_settles_what_reaches_the_last_branch(data):
    ensemble = trained(source(), steps=1, head="linear")
    quick, (images, _) = early_exit(ensemble, data[:1]), data[0]
    quick.order, quick.thresholds = (2, 0, 1), (torch.inf, torch.inf)
    torch.testing.assert_close(quick(images), ensemble(images))


def test_one_logit_under_a_sigmoid_from_a_model_that_keeps_its_batch_size():
    def forward(self, x):
        batch = x.shape[0]
        return self.fc(self.body(x).view(batch, -1)).sigmoid()

    model = Apply(forward, body=source()[:-2], fc=nn.Linear(36, 1))
    ensemble = branchify.transform(model, input_size=SIZE, tolerance=0.1).eval()
    images, _ = draw(50)
    quick = early_exit(ensemble, [(images, (ensemble(images) > 0.5).float())], max_drop=0)
    first = ensemble(images, members=True)[quick.order[0]]
    quick.thresholds = (first.logit().abs().quantile(0.51).item(), torch.inf)
    settled = first.logit().abs() >= quick.thresholds[0]
    torch.testing.assert_close(quick(images), first.where(settled, ensemble(images)))


def test_it_is_calibrated_only_on_inputs_that_did_not_choose_its_exits(quick, data):
    images, labels = draw(200)
    with pytest.warns(UserWarning, match=f"{sum(len(x) for x, _ in data):,} inputs chose"):
        predictor = branchify.calibrate(quick, [*data, (images, labels)], risk=0.2)
    assert ModelInfo.of(predictor).calibration["inputs"] == 200
    assert predictor(images).label.equal(quick(images).argmax(1))
    with pytest.raises(BranchifyError, match="chose the model's weights or exits"):
        branchify.calibrate(quick, data)


def test_bad_input(ensemble, data):
    with pytest.raises(BranchifyError, match="a plain network.*Give the ensemble"):
        early_exit(source(), data)
    with pytest.raises(BranchifyError, match="none to skip"):
        early_exit(branchify.transform(source(), n=1, input_size=SIZE), data)
    with pytest.raises(BranchifyError, match="max_drop"):
        early_exit(ensemble, data, max_drop=2)
    with pytest.raises(BranchifyError, match="no batches"):
        early_exit(ensemble, [])


@pytest.fixture(scope="module")
def three_exits(quick):
    """The fitted thresholds may never need the last branch. These send a fair share to each."""
    changed = copy.deepcopy(quick)
    top = quick.model(draw(200)[0]).topk(2).values
    changed.thresholds = tuple((top[:, 0] - top[:, 1]).quantile(torch.tensor([0.7, 0.3])).tolist())
    return changed


def by_branches_needed(quick):
    """Images that leave after one, two and three branches."""
    images, _ = draw(200)
    counts = quick.branches_run(images)
    groups = [images[counts == count][:3] for count in (1, 2, 3)]
    assert all(len(group) == 3 for group in groups)
    return groups


@pytest.mark.parametrize("engine", ["torch", "onnxruntime"])
def test_an_engine_gives_the_same_answers_whichever_way_the_inputs_leave(three_exits, engine):
    quick = three_exits
    easy, middling, hard = by_branches_needed(quick)
    fast = branchify.optimize(quick, easy, engine=engine)
    assert fast.engine == engine
    for images in (easy, hard[:1], torch.cat([hard, easy, middling])):
        torch.testing.assert_close(fast(images), quick(images), atol=1e-4, rtol=1e-4)


def test_a_calibrated_onnx_file_decides_the_same_and_skips_the_work(three_exits, data, tmp_path):
    import onnxruntime

    quick = three_exits
    predictor = branchify.calibrate(quick, [draw(600)], risk=0.1)
    branchify.save(predictor, tmp_path / "quick.safetensors")
    branchify.export(branchify.load(tmp_path / "quick.safetensors"), tmp_path / "quick.onnx")

    def convolutions(images):
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        session = onnxruntime.InferenceSession(tmp_path / "quick.onnx", options)
        expected = predictor(images)
        found = session.run(expected._fields, {"images": images.numpy()})
        torch.testing.assert_close([*map(torch.tensor, found)], [*expected], atol=1e-4, rtol=1e-4)
        events = json.loads(Path(session.end_profiling()).read_bytes())
        return sum("Conv" in event.get("args", {}).get("op_name", "") for event in events)

    easy, middling, hard = by_branches_needed(quick)
    parts = [quick.model.trunk, *(quick.model.branches[branch] for branch in quick.order)]
    so_far = [*accumulate(sum(isinstance(m, nn.Conv2d) for m in part.modules()) for part in parts)]
    assert [
        convolutions(images) for images in (easy, middling[:1], torch.cat([easy, hard, middling]))
    ] == so_far[1:]


def test_a_pt2_file_is_refused(quick, tmp_path):
    with pytest.raises(BranchifyError, match="cannot skip branches"):
        branchify.export(quick, tmp_path / "quick.pt2")


def test_a_model_that_changes_its_input_in_place_sees_each_input_once():
    model = Apply(lambda m, x: m.net(x.mul_(-3)), net=source())
    ensemble, (images, labels) = trained(model, steps=10), draw(200)
    before = images.clone()
    right = (ensemble(images.clone()).argmax(1) == labels).double().mean().item()
    assert early_exit(ensemble, [(images, labels)]).fitted["ensemble_accuracy"] == pytest.approx(right)
    branchify.calibrate(ensemble, [draw(100)], risk=None)
    assert torch.equal(images, before)


def test_a_classifier_that_ends_in_a_map_of_one_pixel():
    model = nn.Sequential(source()[:-3], nn.AvgPool2d(2), nn.Conv2d(36, 4, 1))
    ensemble, (images, labels) = trained(model, steps=10), draw(100)
    predictor = branchify.calibrate(early_exit(ensemble, [(images, labels)]), [draw(100)], risk=None)
    went_through = predictor.model.branches_run(images) == 3
    assert torch.equal(
        predictor(images).label[went_through], ensemble(images).argmax(1).flatten()[went_through]
    )
    with pytest.raises(BranchifyError, match=r"gives a map of shape \(1, 4, 2, 2\)"):
        predictor(torch.randn(1, 3, 16, 16))


def test_a_later_batch_that_does_not_fit_is_named(ensemble, data):
    with pytest.raises(BranchifyError, match=r"does not run on a batch of shape \(5, 2, 8, 8\)"):
        early_exit(ensemble, [data[0], (torch.randn(5, 2, 8, 8), torch.zeros(5))])


def test_what_was_made_from_an_ensemble_is_not_transformed_again(quick, data):
    with pytest.raises(BranchifyError, match="already an ensemble"):
        branchify.transform(quick)
    with pytest.raises(BranchifyError, match="is calibrated"):
        branchify.transform(branchify.calibrate(quick, [draw(600)]))
