"""Finding a network's classifier, and building a model to fit a checkpoint."""

import pytest
import timm
import torch
import torchvision
from torch import nn

import branchify
from branchify.core.classifier import classifier_layers
from branchify.workflows.checkpoint_models import model_for_checkpoint
from tests.support import small_net
from tests.training.support import FACTORY, tiny_net

SIZE = (3, 16, 16)


class WithAuxiliary(nn.Module):
    """Its classifier is neither the last layer to be made nor the last to run."""

    def __init__(self):
        super().__init__()
        self.fc, self.aux, self.box, self.conv = *(nn.Linear(8, n) for n in (3, 3, 4)), nn.Conv2d(3, 8, 1)

    def forward(self, x):
        features = self.conv(x).mean((2, 3))
        return self.fc(features), self.box(features), *([self.aux(features)] if self.training else [])


def test_the_classifier_is_what_makes_the_main_output():
    model = WithAuxiliary()
    assert classifier_layers(model, SIZE) == [model.fc]
    assert classifier_layers(model, SIZE, auxiliary=True) == [model.fc, model.aux]


def test_two_layers_that_are_summed_are_both_classifiers():
    with torch.device("meta"):
        model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    head = model.classifier
    assert classifier_layers(model, (3, 64, 64)) == [head.low_classifier, head.high_classifier]


@pytest.mark.parametrize("head", ["mean", "attention"])
def test_an_ensemble_has_one_in_each_branch(head):
    model = branchify.transform(tiny_net(), 2, input_size=SIZE, head=head)
    assert classifier_layers(model, SIZE) == [branch.fc for branch in model.branches]


@pytest.mark.parametrize(
    ("given", "saved"),
    [
        ("test_resnet", lambda: timm.create_model("test_resnet", in_chans=1, num_classes=7)),
        (FACTORY, lambda: tiny_net(7)),
        (tiny_net(), lambda: tiny_net(7)),
    ],
)
def test_a_model_is_built_with_the_checkpoints_shapes(given, saved, tmp_path):
    torch.save(weights := saved().state_dict(), tmp_path / "old.pt")
    model_for_checkpoint(given, tmp_path / "old.pt", None, None).load_state_dict(weights)
    assert isinstance(given, str) or given.fc.out_features == 3


def test_a_wider_checkpoint_resizes_nothing(tmp_path):
    torch.save(small_net(classes=3).state_dict(), tmp_path / "wider.pt")
    model_for_checkpoint(FACTORY, tmp_path / "wider.pt", None, None).load_state_dict(tiny_net().state_dict())
