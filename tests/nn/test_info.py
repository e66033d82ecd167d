import pytest
import torch
from torch import nn

import branchify
from branchify import BranchifyError
from branchify.nn.info import ModelInfo, task_of
from branchify.nn.preprocessing import Preprocessing
from branchify.nn.task import Task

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
    assert task_of(model, inputs) == task
    logits = model[:2](inputs)
    expected = logits.softmax(1) if task.kind == "multiclass" else logits.sigmoid()
    torch.testing.assert_close(task.probabilities(task.logits(model(inputs))), expected)
