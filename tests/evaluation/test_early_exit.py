import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import branchify
from branchify import BranchifyError, early_exit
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


def test_it_can_be_calibrated(quick, data):
    images, _ = draw(20)
    assert branchify.calibrate(quick, data, risk=0.2)(images).label.equal(quick(images).argmax(1))


def test_bad_input(ensemble, data):
    with pytest.raises(BranchifyError, match="needs the ensemble"):
        early_exit(source(), data)
    with pytest.raises(BranchifyError, match="none to skip"):
        early_exit(branchify.transform(source(), n=1, input_size=SIZE), data)
    with pytest.raises(BranchifyError, match="max_drop"):
        early_exit(ensemble, data, max_drop=2)
    with pytest.raises(BranchifyError, match="no batches"):
        early_exit(ensemble, [])
