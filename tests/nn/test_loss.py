import pytest
import torch
import torch.nn.functional as F

from branchify import BranchifyError, SelfDistillationLoss


def by_the_equations(members, one_hot, t, alpha):
    """Equations 4 to 11, term by term."""
    teacher = (members.detach().mean(0) / t).softmax(-1)
    total = 0
    for logits in members:
        total += -(one_hot * logits.softmax(-1).log()).sum(-1).mean()
        total += alpha * t**2 * (teacher * (teacher / (logits / t).softmax(-1)).log()).sum(-1).mean()
    return total


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("t", "alpha", "smoothing"), [(3, 1, 0), (1.5, 0.1, 0.2)])
def test_value_and_gradient_follow_the_equations(soft, t, alpha, smoothing):
    members = torch.randn(3, 5, 4, dtype=torch.float64, requires_grad=True)
    target = torch.randn(5, 4).double().softmax(1) if soft else torch.randint(4, (5,))
    one_hot = (target if soft else F.one_hot(target, 4).double()) * (1 - smoothing) + smoothing / 4
    ours = SelfDistillationLoss(t, alpha, label_smoothing=smoothing)(members, target)
    expected = by_the_equations(members, one_hot, t, alpha)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, members)[0] for loss in (ours, expected)))


def test_class_weights_are_those_of_cross_entropy():
    members, labels, weight = torch.randn(2, 6, 3), torch.randint(3, (6,)), torch.tensor([1.0, 5, 0.5])
    expected = sum(F.cross_entropy(logits, labels, weight) for logits in members)
    torch.testing.assert_close(SelfDistillationLoss(alpha=0, weight=weight)(members, labels), expected)


def test_another_teacher():
    members, labels, teacher = torch.randn(1, 6, 3), torch.randint(3, (6,)), torch.randn(6, 3)
    divergence = F.kl_div((members[0] / 2).log_softmax(1), (teacher / 2).softmax(1), reduction="batchmean")
    expected = F.cross_entropy(members[0], labels) + 4 * divergence
    torch.testing.assert_close(SelfDistillationLoss(2)(members, labels, teacher), expected)


def test_a_masked_class_is_as_good_as_absent():
    members, labels = torch.randn(2, 6, 3), torch.randint(3, (6,))
    masked = F.pad(members, (0, 1), value=-torch.inf).requires_grad_()
    loss = SelfDistillationLoss()(masked, labels)
    torch.testing.assert_close(loss, SelfDistillationLoss()(members, labels))
    assert torch.autograd.grad(loss, masked)[0].isfinite().all()


def test_extreme_half_precision_logits():
    members = torch.tensor([[[1000, -1000]], [[-1000, 1000]]], dtype=torch.float16, requires_grad=True)
    loss = SelfDistillationLoss(temperature=3, alpha=1)(members, torch.tensor([0]))
    loss.backward()
    assert loss.item() == pytest.approx(2000 + 5987.52, abs=0.01)
    assert members.grad.isfinite().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SelfDistillationLoss()(torch.zeros(4, 3), torch.zeros(4).long()), "members=True"),
        (lambda: SelfDistillationLoss()(torch.zeros(2, 4, 3), torch.zeros(4)), "integer class indices"),
        (
            lambda: SelfDistillationLoss(weight=torch.ones(2))(torch.zeros(2, 4, 3), torch.zeros(4).long()),
            "2 entries",
        ),
        (lambda: SelfDistillationLoss(temperature=0), "above 0"),
        (lambda: SelfDistillationLoss(alpha=float("nan")), "alpha"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(BranchifyError, match=message):
        call()
