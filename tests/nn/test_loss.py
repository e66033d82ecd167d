import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Bernoulli, kl_divergence

from branchify import BranchifyError, SelfDistillationLoss
from branchify.core.task import Task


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


def test_pixels_count_like_images_and_ignored_ones_not_at_all():
    members = torch.randn(3, 2, 4, 5, 6, requires_grad=True)
    masks = torch.randint(4, (2, 5, 6), dtype=torch.uint8)
    masks[:, :2] = 255
    weight = torch.tensor([1.0, 2, 3, 4])
    loss = SelfDistillationLoss(ignore_index=255, weight=weight)(members, masks)
    labelled = masks != 255
    expected = SelfDistillationLoss(weight=weight)(members.movedim(2, -1)[:, labelled], masks[labelled])
    torch.testing.assert_close(loss, expected)
    assert not torch.autograd.grad(loss, members)[0][..., :2, :].any()
    assert SelfDistillationLoss(ignore_index=255)(members, torch.full_like(masks, 255)) == 0


def test_tags_follow_bernoulli_distributions():
    members, tags = torch.randn(3, 5, 4, 2), torch.randint(2, (5, 4, 2))
    teacher = Bernoulli(logits=members.mean(0) / 2)
    expected = sum(
        -Bernoulli(logits=branch).log_prob(tags.float()).mean()
        + 0.5 * 4 * kl_divergence(teacher, Bernoulli(logits=branch / 2)).mean()
        for branch in members
    )
    torch.testing.assert_close(SelfDistillationLoss(2, 0.5, task="multilabel")(members, tags), expected)


@pytest.mark.parametrize("shape", [(5,), (5, 1)])
def test_one_logit_is_two_classes(shape):
    members, labels = torch.randn(3, 5, 1), torch.randint(2, (5,))
    expected = SelfDistillationLoss()(F.pad(members, (1, 0)), labels)
    torch.testing.assert_close(SelfDistillationLoss()(members, labels.view(shape).float()), expected)


def test_regression_is_squared_error_and_never_broadcasts():
    members, values = torch.randn(3, 5, 1), torch.randn(5)
    expected = sum(F.mse_loss(m[:, 0], values) + 0.3 * F.mse_loss(m, members.mean(0)) for m in members)
    torch.testing.assert_close(SelfDistillationLoss(alpha=0.3, task="regression")(members, values), expected)
    with pytest.raises(BranchifyError, match=r"shaped like the outputs, \(5, 2\)"):
        SelfDistillationLoss(task="regression")(torch.randn(3, 5, 2), values)


@pytest.mark.parametrize(
    ("link", "task", "target"),
    [
        (lambda z: z.softmax(1), "multiclass", torch.tensor([0, 3, 1])),
        (lambda z: z.softmax(1) + 1e-9, "multiclass", torch.tensor([0, 3, 1])),
        (torch.sigmoid, "multilabel", torch.eye(4)[:3]),
        (lambda z: z.sigmoid().clamp(1e-6, 1 - 1e-6), "multilabel", torch.eye(4)[:3]),
    ],
)
def test_a_final_softmax_or_sigmoid_is_not_applied_twice(link, task, target):
    logits = torch.randn(2, 3, 4, requires_grad=True)
    expected, loss = SelfDistillationLoss(task=task)(logits, target), SelfDistillationLoss(task=task)
    probabilities = torch.stack([link(branch) for branch in logits])
    torch.testing.assert_close(loss(probabilities, target), expected)
    torch.testing.assert_close(loss(probabilities.detach(), target), expected)
    torch.testing.assert_close(loss(logits.detach(), target), expected)


def test_class_indices_teach_a_model_that_ends_in_a_sigmoid():
    logits, labels = torch.randn(1, 3, 4, requires_grad=True), torch.tensor([0, 9, 1])
    expected = F.binary_cross_entropy(logits[0, ::2].sigmoid(), torch.eye(4)[:2])
    torch.testing.assert_close(SelfDistillationLoss(ignore_index=9)(logits.sigmoid(), labels), expected)


def test_a_criterion_replaces_the_supervised_term_alone():
    from monai.losses import DiceLoss

    members, masks = torch.randn(3, 2, 4, 5, 6), torch.randint(4, (2, 1, 5, 6))
    dice = DiceLoss(softmax=True, to_onehot_y=True)
    distillation = SelfDistillationLoss()(members, masks) - SelfDistillationLoss(alpha=0)(members, masks)
    expected = sum(dice(branch, masks) for branch in members) + distillation
    torch.testing.assert_close(SelfDistillationLoss(criterion=dice)(members, masks), expected)


@pytest.mark.parametrize(("shape", "target"), [((3, 1, 4), [2]), ((3, 4, 1), [0, 1, 1, 0]), ((3, 1, 1), [1])])
def test_squeezed_outputs_have_the_same_loss(shape, target):
    members, loss = torch.randn(shape), SelfDistillationLoss()
    assert loss(members.squeeze(), torch.tensor(target)) == loss(members, torch.tensor(target))


def test_a_mask_has_the_gradient_of_its_pixels_and_keeps_no_copy_of_its_logits():
    members, target = torch.randn(3, 2, 4, 5, 5, requires_grad=True), torch.randint(4, (2, 5, 5))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        ours = SelfDistillationLoss(3, 1)(members, target)
    theirs = by_the_equations(members.movedim(2, -1), F.one_hot(target, 4), t=3, alpha=1)
    torch.testing.assert_close(*(torch.autograd.grad(loss, members) for loss in (ours, theirs)))
    held = {tensor.untyped_storage() for tensor in saved}
    teacher_bytes = members[0].nbytes
    assert sum(storage.nbytes() for storage in held) < members.nbytes + 2 * teacher_bytes + target.nbytes


def behind_a_wrapper(outputs):
    """A backward hook hides the history, as torch.compile and DistributedDataParallel do."""
    wrapper = torch.nn.Identity()
    wrapper.register_full_backward_hook(lambda *_: None)
    return wrapper(outputs)


def test_a_sigmoid_or_softmax_is_noticed_behind_a_wrapper():
    logits, tags = torch.randn(1, 3, 4, requires_grad=True), torch.eye(4)[:3]
    loss = SelfDistillationLoss(task="multilabel")
    expected = F.binary_cross_entropy_with_logits(logits[0], tags)
    torch.testing.assert_close(loss(behind_a_wrapper(logits.sigmoid()), tags), expected)
    torch.testing.assert_close(loss(behind_a_wrapper(logits), tags), expected)
    # Once they have left the range, outputs that stray into it are still logits.
    small = torch.rand(1, 3, 4, requires_grad=True)
    expected = F.binary_cross_entropy_with_logits(small[0], tags)
    torch.testing.assert_close(loss(behind_a_wrapper(small), tags), expected)
    found = SelfDistillationLoss()(behind_a_wrapper(logits.softmax(2)), tags)
    torch.testing.assert_close(found, F.cross_entropy(logits[0], tags))


def test_a_map_of_one_pixel_takes_one_label_for_each_input():
    members, labels = torch.randn(3, 5, 4), torch.randint(4, (5,))
    expected = by_the_equations(members, F.one_hot(labels, 4), 3, 1)
    torch.testing.assert_close(SelfDistillationLoss()(members[..., None, None], labels), expected)


def test_mean_logits_of_masks_do_not_pass_for_members_when_batch_and_classes_are_equal():
    with pytest.raises(BranchifyError, match="members=True"):
        SelfDistillationLoss()(torch.randn(2, 2, 8, 8), torch.ones(2, 8, 8, dtype=torch.long))
    members, one_hot = torch.randn(3, 4, 4), torch.eye(4, dtype=torch.long)
    torch.testing.assert_close(
        SelfDistillationLoss()(members, one_hot), by_the_equations(members, one_hot, 3, 1)
    )


def test_it_compiles_to_one_graph():
    members, target = torch.randn(3, 5, 4, requires_grad=True), torch.randint(4, (5,))
    compiled = torch.compile(SelfDistillationLoss(task=Task()), fullgraph=True, backend="eager")
    torch.testing.assert_close(
        compiled(members, target), by_the_equations(members, F.one_hot(target, 4), 3, 1)
    )
