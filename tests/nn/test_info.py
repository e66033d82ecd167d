import numpy as np
import pytest
import torch
from torch import nn

import branchify
from branchify import BranchifyError
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.core.task import Task
from branchify.core.task_finding import task_of
from tests.support import Apply

INFO = ModelInfo(
    num_classes=3,
    class_names=("a", "b", "c"),
    preprocessing=Preprocessing((1, 2, 2), (0.5,), (0.25,)),
    input_size=(1, 2, 2),
    task=Task(ignore_index=255),
    held_out_from="0123",
)


def classifier(*last, outputs=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(4, outputs), *last)


def test_the_record_travels_whole_from_a_model_to_its_saved_predictor(tmp_path):
    data = [(torch.randn(20, 1, 2, 2), torch.randint(3, (20,)))]
    branchify.save(branchify.calibrate(INFO.attach_to(classifier()), data, risk=None), tmp_path / "file")
    found = ModelInfo.of(branchify.load(tmp_path / "file"))
    assert found.calibration["inputs"] == 20 and found.libraries["torch"].startswith(torch.__version__[:4])
    assert found.with_changes(calibration=None, libraries=None) == INFO


def test_attributes_that_a_user_sets_are_part_of_the_record():
    model = INFO.attach_to(classifier())
    model.class_names = ["x", "y", "z"]
    assert ModelInfo.of(model) == INFO.with_changes(class_names=("x", "y", "z"))


def test_a_record_from_a_newer_version_says_so():
    with pytest.raises(BranchifyError, match="newer branchify"):
        ModelInfo.from_dict(INFO.to_dict() | {"version": 99})


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (classifier(), Task()),
        (classifier(nn.LogSoftmax(1)), Task()),
        (classifier(nn.Softmax(1)), Task(gives_probabilities=True)),
        (classifier(outputs=1), Task("multilabel")),
        (classifier(nn.Sigmoid()), Task("multilabel", gives_probabilities=True)),
    ],
)
def test_the_task_is_read_from_the_outputs(model, task):
    inputs = torch.randn(5, 1, 2, 2)
    assert task_of(model, inputs, assumed="multiclass") == task
    logits = model[:2](inputs)
    expected = logits.softmax(1) if task.kind == "multiclass" else logits.sigmoid()
    torch.testing.assert_close(task.probabilities(task.logits(model(inputs))), expected)


CHOICE, TAGS = Task(gives_probabilities=True), Task("multilabel", gives_probabilities=True)
ENDINGS = {
    "clamped softmax": (lambda z: z.softmax(1).clamp(1e-7, 1), CHOICE),
    "softmax plus epsilon": (lambda z: z.softmax(1) + 1e-8, CHOICE),
    "exp of log-softmax": (lambda z: z.log_softmax(1).exp(), CHOICE),
    "softmax written out": (lambda z: z.exp() / z.exp().sum(1, keepdim=True), CHOICE),
    "a sigmoid and its complement": (
        lambda z: torch.cat([1 - z[:, :1].sigmoid(), z[:, :1].sigmoid()], 1),
        CHOICE,
    ),
    "one column of a softmax": (lambda z: z.softmax(1)[:, 1], TAGS),
    "clamped sigmoid": (lambda z: z.sigmoid().clamp(1e-4, 1 - 1e-4), TAGS),
    "scores under attention": (lambda z: z.softmax(1) * z, Task()),
    "gated scores": (lambda z: z.sigmoid() * z, Task()),
    "bounded logits": (lambda z: 10 * z.sigmoid() - 5, Task()),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_probabilities_are_told_from_logits_whatever_comes_last(name):
    ending, task = ENDINGS[name]
    assert task_of(classifier(Apply(lambda _, z: ending(z))), torch.randn(5, 1, 2, 2)) == task


def info_of(**attributes):
    model = nn.Identity()
    vars(model).update(attributes)
    return ModelInfo.of(model)


@pytest.mark.parametrize(
    "given",
    [
        {1: "cat", 0: "dog"},
        {"1": "cat", "0": "dog"},
        {"cat": 1, "dog": 0},
        {"cat": np.int64(1), "dog": np.int64(0)},
        np.array(["dog", "cat"]),
    ],
)
def test_class_names_come_in_the_order_of_the_outputs(given):
    names = info_of(class_names=given).class_names
    assert names == ("dog", "cat") and type(names[0]) is str


def test_folders_named_by_numbers_keep_their_indices():
    assert info_of(class_names={"0": 2, "1": 0, "2": 1}).class_names == ("1", "2", "0")


@pytest.mark.parametrize("given", [{"cat", "dog"}, "cat,dog", {1: "cat", 2: "dog"}])
def test_class_names_without_an_order_are_not_guessed(given):
    with pytest.raises(branchify.BranchifyError, match="which output has which name"):
        info_of(class_names=given)


@pytest.mark.parametrize(
    "given",
    [
        {"input_size": 8, "mean": 0.5, "std": 0.25},
        {"input_size": (8, 8), "mean": np.full(3, 0.5), "std": torch.full((3,), 0.25)},
        {"input_size": [3, 8, 8], "mean": np.float32(0.5), "std": [0.25] * 3},
    ],
)
def test_preprocessing_takes_the_forms_that_timm_does(given):
    assert info_of(preprocessing=given).preprocessing == Preprocessing((3, 8, 8), (0.5,) * 3, (0.25,) * 3)
