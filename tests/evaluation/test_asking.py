"""What cannot be known about a model is asked, and what can be known is not."""

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

import branchify
from branchify import BranchifyError
from branchify.core.task import Task
from branchify.core.task_finding import task_of
from tests.evaluation.support import COLOURS, colour_net, described, prepared
from tests.support import Apply

HALVES = {"mean": (0.5,), "std": (0.5,)}


@pytest.mark.parametrize(
    "squash", [lambda x: (torch.tanh(x / 2) + 1) / 2, nn.Hardsigmoid(), lambda x: (x.erf() + 1) / 2]
)
def test_a_probability_is_known_however_it_is_written(squash):
    model = colour_net(1, 0, Apply(lambda _, x: squash(x))).eval()
    assert task_of(model, torch.randn(2, 3, 4, 4)) == Task("multilabel", gives_probabilities=True)


def test_a_logit_that_happens_to_lie_between_0_and_1_stays_one():
    inputs = torch.full((2, 3, 4, 4), 0.1)
    assert task_of(colour_net(1).eval(), inputs, "multilabel") == Task("multilabel")
    assert task_of(described(colour_net(1), ("no", "yes")), inputs) == Task("multilabel")
    with pytest.raises(BranchifyError, match="task='regression'"):
        task_of(colour_net(1).eval(), inputs)


def test_a_librarys_preprocessing_is_taken_only_for_the_librarys_classes(photos):
    file, narrow = photos / "red/00.png", {"channels": (8, 8, 8, 8)}
    own = timm.create_model("resnet10t", **narrow).eval()
    usual = timm.data.create_transform(**timm.data.resolve_data_config({}, own.pretrained_cfg))
    torch.testing.assert_close(branchify.preprocess(own, file)[0], usual(Image.open(file)))
    with pytest.raises(BranchifyError, match="does not record how its images are prepared"):
        branchify.predict(timm.create_model("resnet10t", num_classes=3, **narrow), file)


def test_a_plain_resize_can_be_stated_in_python_and_in_the_command(photos, tmp_path, command):
    model, file = described(colour_net(), preprocessing=None), photos / "red/00.png"
    resize = transforms.Resize((6, 6), transforms.InterpolationMode.NEAREST)
    inputs = transforms.ToTensor()(resize(Image.open(file)))[None] * 2 - 1
    expected = dict(zip(COLOURS, model(inputs).softmax(1)[0].tolist(), strict=True))
    stated = {"input_size": (3, 6, 6), "crop_mode": "squash", "interpolation": "nearest"} | HALVES
    assert next(branchify.predict(model, file, **stated)).top == pytest.approx(expected, abs=1e-6)

    branchify.save(model, saved := tmp_path / "model.safetensors")
    assert "--input-size, --mean and --std" in command("predict", saved, file)[2]
    flags = "--input-size 3,6,6 --mean 0.5 --std 0.5 --crop-mode squash --interpolation nearest"
    assert f"{expected['red']:.5f}"[:-1] in command("predict", saved, file, *flags.split())[1]


def test_thresholds_do_not_move_to_other_preprocessing(predictor, photos):
    with pytest.raises(BranchifyError, match="thresholds hold only"):
        branchify.predict(predictor, photos, **HALVES)


def test_the_order_of_unnamed_classes_is_asked_where_libraries_differ(photos, tmp_path):
    for number, colour in zip(("2", "10"), COLOURS, strict=False):
        (tmp_path / number).symlink_to(photos / colour)
    model, files = described(colour_net(2), None), sorted(photos.glob("[rg]*/*.png"))
    with pytest.raises(BranchifyError, match="class_order='timm'"):
        branchify.evaluate(model, tmp_path)
    is_green = torch.tensor([file.parent.name == "green" for file in files])
    right = (model(prepared(files)).argmax(1) == is_green).double().mean().item()
    for order, expected in (("timm", right), ("torchvision", 1 - right)):
        found = branchify.evaluate(model, tmp_path, class_order=order).scores()["accuracy"]
        assert found == pytest.approx(expected)
