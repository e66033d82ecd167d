import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import branchify
from branchify import BranchifyError, stacking
from branchify.core.info import ModelInfo
from branchify.core.seen import SeenImages
from branchify.core.task import Task
from branchify.distil import learning
from branchify.distil.targets import Teacher
from tests.stacking.support import batches, net, trained, write
from tests.support import Apply, same_weights, small_net

UNLABELLED = [x for x, _ in batches(30)]
NEW = torch.randn(500, 4, generator=torch.Generator().manual_seed(9))


@torch.no_grad()
def distance(student, teachers, weights=None):
    """KL from the teachers' mean probabilities, on inputs that the student has not seen."""
    weights = weights or [1 / len(teachers)] * len(teachers)
    mean = sum(weight * teacher(NEW).softmax(1) for weight, teacher in zip(weights, teachers, strict=True))
    return F.kl_div(student(NEW).log_softmax(1), mean, reduction="batchmean").item()


def linear(outputs=3):
    return nn.Sequential(nn.Linear(4, outputs))


def test_the_student_ends_closer_to_the_stack_than_any_member_or_their_average(tmp_path):
    teachers, model = [trained(1)[0] for _ in range(3)], net()
    paths, before, generator = write(tmp_path, teachers), copy.deepcopy(model), torch.get_rng_state()
    with torch.inference_mode():
        student = stacking.distil(model, paths, iter(UNLABELLED), weights=[2, 1, 1])
    assert torch.equal(generator, torch.get_rng_state()) and same_weights(model, before)
    with pytest.warns(UserWarning, match="far apart"):
        rivals = [*teachers, stacking.average(model, paths)]
    distances = [distance(one, teachers, [0.5, 0.25, 0.25]) for one in (student, *rivals)]
    assert distances[0] < min(distances[1:]) / 2
    assert type(student) is nn.Sequential and not student.training


def test_it_starts_from_the_average_only_if_the_checkpoints_share_a_start(tmp_path):
    snapshots = write(tmp_path / "related", trained(3))
    assert same_weights(stacking.distil(net(), snapshots, UNLABELLED, 0), stacking.average(net(), snapshots))
    strangers = [trained(1)[0] for _ in range(3)]
    start = stacking.distil(net(), write(tmp_path / "unrelated", strangers), [NEW], 0)
    assert same_weights(start, min(strangers, key=lambda one: distance(one, strangers)))


def test_the_result_does_not_depend_on_how_many_batches_are_taught_at_a_time(tmp_path, monkeypatch):
    paths, data = write(tmp_path, trained(2)), UNLABELLED[:1] * 4
    whole = stacking.distil(net(), paths, data, 1, student=(student := trained(1)[0]))
    monkeypatch.setattr(learning, "_BYTES_AT_A_TIME", 1)
    assert same_weights(stacking.distil(net(), paths, data, 1, student=student), whole)


def test_checkpoints_of_several_architectures_teach_together(tmp_path):
    teachers = [linear(), net(), linear()]
    paths = write(tmp_path, teachers)
    student = stacking.distil([net(), linear()], paths, UNLABELLED)
    assert (
        len(student) == 4 and distance(student, teachers) < min(distance(t, teachers) for t in teachers) / 2
    )
    with pytest.raises(BranchifyError, match=r"epoch1\.pt fits none"):
        stacking.distil([linear(), linear(5)], paths, UNLABELLED)


def test_numbers_and_a_second_output_are_learned_too(tmp_path):
    def two_heads():
        return nn.Sequential(nn.Linear(4, 3), Apply(lambda _, x: (x[:, :1], x[:, 1:])))

    teachers, student = [two_heads(), two_heads()], two_heads()
    result = stacking.distil(
        two_heads(), write(tmp_path, teachers), UNLABELLED, 8, student=student, task="regression"
    )
    for head in range(2):
        wanted = (teachers[0](NEW)[head] + teachers[1](NEW)[head]) / 2
        assert F.mse_loss(result(NEW)[head], wanted) < F.mse_loss(student(NEW)[head], wanted) / 3


def test_a_branched_student_learns_and_stays_an_ensemble(tmp_path):
    teachers = [small_net(classes=3, widths=(12, 24, 48)).eval() for _ in range(2)]
    for teacher in teachers:
        teacher.fc.bias.data = torch.tensor([1.0, 0, -1])
    student, images = branchify.transform(teachers[0], 2, input_size=(3, 8, 8)), torch.randn(8, 8, 3, 8, 8)
    result = stacking.distil(teachers[0], write(tmp_path, teachers), list(images), student=student)
    wanted = sum(teacher(images[0]).softmax(1) for teacher in teachers) / 2
    before, after = (
        F.kl_div(m.eval()(images[0]).log_softmax(1), wanted, reduction="sum") for m in (student, result)
    )
    assert after < before / 2 and result(images[0], members=True).shape == (2, 8, 3)


def test_any_function_can_teach():
    def teacher(x):
        return x[:, :3] * 2

    student = net().eval()
    before = distance(student, [teacher])
    learning.teach(student, Task(), [Teacher(teacher, Task())], UNLABELLED, epochs=12)
    assert distance(student, [teacher]) < before / 3


def test_a_start_that_small_changes_upset_is_trained_gently(tmp_path):
    """Large weights whose effects nearly cancel, as in a fine-tuned network. A step of 1% ruins it."""

    def delicate(shift):
        model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Identity())
        model[0].weight.data = 100 + torch.eye(3, 4) + shift * torch.eye(3, 4).roll(1, 0)
        return model

    teachers = [delicate(0.2), delicate(-0.2)]
    student = stacking.distil(delicate(0), write(tmp_path, teachers), UNLABELLED[:8], 1, student=teachers[0])
    assert distance(student, teachers) < distance(teachers[0], teachers) / 2


def test_a_student_that_only_learns_its_inputs_by_heart_is_not_returned():
    start = linear().eval()
    held_out = {tuple(row.tolist()) for row in torch.cat(UNLABELLED)[::8]}

    def teacher(x):
        """Agrees with the start on just the inputs that judge the result."""
        is_blend = torch.tensor([tuple(row.tolist()) not in held_out for row in x])
        return start(x) + is_blend[:, None] * torch.tensor([3.0, 0, 0])

    with pytest.warns(UserWarning, match="result is its start"):
        learning.teach(student := copy.deepcopy(start), Task(), [Teacher(teacher, Task())], UNLABELLED, 2)
    assert same_weights(student, start)


def test_the_student_records_what_its_teachers_saw_and_its_own_inputs(tmp_path):
    for digest in (1, 2):
        seen = ModelInfo(learned_from=SeenImages.of([digest]), class_names=("a", "b", "c"))
        branchify.save(seen.attach_to(trained(1)[0]), tmp_path / f"{digest}.safetensors")
    student = stacking.distil(net(), tmp_path, UNLABELLED, 1)
    assert ModelInfo.of(student).learned_from.holds([1, 2, 3]) == [True, True, False]
    with pytest.raises(BranchifyError, match="chose the model's weights"):
        branchify.calibrate(student, batches(30))
    with pytest.raises(BranchifyError, match="different orders"):
        stacking.distil(
            net(), tmp_path, UNLABELLED, student=ModelInfo(class_names=tuple("bac")).attach_to(net())
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loader": []}, "no batches"),
        ({"loader": [torch.full((2, 4), torch.nan)]}, "NaN"),
        ({"loader": [torch.ones(2, 5)]}, "does not run"),
        ({"epochs": -1}, "epochs must be"),
        ({"student": net(classes=5)}, r"The student gives outputs of shape \(5,\)"),
        ({"student": net().append(nn.Sigmoid())}, "The student is multilabel"),
        ({"weights": [1]}, "1 weights for 2"),
    ],
)
def test_bad_input_is_named(options, message, tmp_path):
    with pytest.raises(BranchifyError, match=message):
        stacking.distil(net(), write(tmp_path, [net(), net()]), **{"loader": UNLABELLED[:2]} | options)
