"""Saved models, which record what their outputs mean and what they have seen."""

import pytest
import torch
from torch import nn

import branchify
from branchify import BranchifyError, stacking
from branchify.core.info import ModelInfo
from branchify.core.seen import SeenImages
from branchify.core.task import Task
from branchify.workflows.stack.members import open_members
from tests.stacking.support import batches, net, trained

HALVES = {"input_size": (3, 8, 8), "mean": (0.5,) * 3, "std": (0.5,) * 3}


def saved(folder, *models):
    paths = [folder / f"{index}.safetensors" for index in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        branchify.save(model, path)
    return paths


def recording(model, **facts):
    usual = {"class_names": ["a", "b", "c"], "preprocessing": HALVES, "task": vars(Task())}
    return ModelInfo.from_dict(usual | facts).attach_to(model)


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"class_names": ["b", "a", "c"]}, "different orders"),
        ({"class_names": ["a", "b", "d"]}, "only one has 'c'"),
        ({"task": vars(Task("multilabel"))}, "different tasks"),
        ({"preprocessing": HALVES | {"mean": (0.4,) * 3}}, "the mean is"),
        ({"preprocessing": HALVES | {"input_size": (3, 9, 9)}}, "the input size is"),
        ({"preprocessing": HALVES | {"crop_mode": "squash"}}, "the crop mode is"),
        ({"pixel_range": (0, 4095)}, "the pixel range is"),
    ],
)
def test_members_that_disagree_are_refused_by_name(facts, message, tmp_path):
    paths = saved(tmp_path, recording(net()), recording(net(), **facts))
    for combine in (stacking.stack, stacking.average, stacking.compare, stacking.run):
        data = [batches()] if combine in (stacking.compare, stacking.run) else []
        with pytest.raises(BranchifyError, match=rf"0\.safetensors and .*1\.safetensors .*{message}"):
            combine(net(), paths, *data)


def test_the_result_has_the_files_classes_and_all_that_they_saw(tmp_path):
    first, second = trained(2)
    paths = saved(
        tmp_path,
        recording(first, learned_from=SeenImages.of([1, 2]).text),
        recording(second, learned_from=SeenImages.of([2, 3]).text, chosen_by=SeenImages.of([4]).text),
    )
    other = recording(net(), class_names=["x", "y", "z"], learned_from=SeenImages.of([5]).text)
    for combine in (stacking.stack, stacking.average):
        info = ModelInfo.of(combine(other, paths))
        assert info.class_names == ("a", "b", "c")
        assert (info.learned_from, info.chosen_by) == (SeenImages.of([1, 2, 3]), SeenImages.of([4]))


def test_predictors_are_unwrapped_and_their_promises_dropped(tmp_path):
    models, x = trained(2), torch.randn(5, 4)
    predictors = [branchify.calibrate(model, batches(), risk=None) for model in models]
    paths = saved(tmp_path, *predictors)
    stack, mean = stacking.stack(predictors[0], paths), stacking.average(predictors[0], paths)
    torch.testing.assert_close(stack(x).exp(), sum(model(x).softmax(1) for model in models) / 2)
    torch.testing.assert_close(mean[0].weight, sum(model[0].weight for model in models) / 2)
    assert not any(ModelInfo.of(module).calibration for module in (*stack.modules(), mean))


def test_saved_models_of_the_same_shapes_keep_their_own_networks(tmp_path):
    models, x = [recording(net()) for _ in range(2)], torch.randn(5, 4)
    models[1][2] = nn.Tanh()
    members = open_members(saved(tmp_path, *models))
    expected = 0.25 * models[0](x).softmax(1) + 0.75 * models[1](x).softmax(1)
    torch.testing.assert_close(members.stack([1, 3]).cpu()(x).exp(), expected)
    assert members.average() is None


def test_saved_models_with_different_numbers_of_unnamed_classes_are_not_stacked(tmp_path):
    with pytest.raises(BranchifyError, match="different numbers of classes"):
        open_members(saved(tmp_path, net(), net(classes=4))).stack()


def test_members_of_one_start_are_averaged(tmp_path):
    models = [recording(model) for model in trained(2)]
    mean = open_members(saved(tmp_path, *models)).average().cpu()
    torch.testing.assert_close(mean[3].weight, sum(model[3].weight for model in models) / 2)
