"""Networks that end in features, and parts of a larger model."""

import pickle
from dataclasses import dataclass

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
from torch import nn
from torchvision.models import resnet18
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import branchify
from branchify import BranchifyError
from tests.support import (
    SMALL,
    assert_every_parameter_gets_a_gradient,
    assert_parity,
    assert_rebuilt_faithfully,
    assert_same_outputs,
    assert_survives_saving,
    conv_block,
    randomise_scales,
    small_net,
    with_quick,
)

SIZE = (3, 64, 64)


def pyramid(name="test_resnet", **options):
    return timm.create_model(name, features_only=True, **options)


def without_fc():
    model = resnet18()
    model.fc = nn.Identity()
    return model


BACKBONES = {
    "pyramid": pyramid,
    "embedding": lambda: timm.create_model("test_efficientnet", num_classes=0),
    "hooked": lambda: pyramid(feature_cls="hook"),
    "map": lambda: timm.create_model("convnext_atto", num_classes=0, global_pool=""),
    "no fc": without_fc,
    "fpn": lambda: resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5),
}


@pytest.mark.parametrize("name", with_quick(list(BACKBONES), "pyramid", "embedding", "hooked"))
def test_a_backbone_keeps_its_shapes_and_cost(name, tmp_path):
    source, images = randomise_scales(BACKBONES[name]()), torch.randn(2, 3, 64, 96)
    assert_rebuilt_faithfully(source, SIZE)
    backbone = branchify.transform(source, input_size=SIZE, init="fresh").eval()

    assert isinstance(backbone, branchify.Backbone)
    torch.testing.assert_close(backbone(images), source.eval()(images), atol=torch.inf, rtol=0)
    assert_parity(source, backbone, SIZE)
    assert_survives_saving(backbone, images, tmp_path)
    assert_every_parameter_gets_a_gradient(backbone, images)
    for attribute in ("num_features", "out_channels"):
        assert getattr(backbone, attribute, None) == getattr(source, attribute, None)


def test_early_maps_are_the_sources_and_later_ones_the_mean_of_the_branches(tmp_path):
    source, images = pyramid().eval(), torch.randn(2, *SIZE)
    backbone = branchify.transform(source, split="layer3", input_size=SIZE)
    maps, members = backbone(images), backbone(images, members=True)

    assert_same_outputs(maps[:3], source(images)[:3])
    for mean, each in zip(maps[3:], members[3:], strict=True):
        torch.testing.assert_close(mean, each.mean(0))
        assert len(each) == 3 and not torch.equal(each[0], each[1])
    branchify.save(backbone, tmp_path / "backbone")
    for copy in (backbone, branchify.load(tmp_path / "backbone"), pickle.loads(pickle.dumps(backbone))):
        assert copy.feature_info.get_dicts() == source.feature_info.get_dicts()
    assert branchify.export(backbone, tmp_path / "backbone.pt2") < 1e-4
    torch.testing.assert_close(torch.export.load(tmp_path / "backbone.pt2").module()(images), maps)


def test_a_backbone_refuses_what_needs_a_classifier():
    source = timm.create_model("test_resnet", num_classes=0)
    backbone = branchify.transform(source, input_size=SIZE)
    with pytest.raises(BranchifyError, match="Leave head out"):
        branchify.transform(source, head="linear")
    with pytest.raises(BranchifyError, match="no reset_classifier"):
        backbone.reset_classifier(3)
    with pytest.raises(BranchifyError, match="predicts nothing"):
        branchify.calibrate(backbone, [(torch.randn(200, *SIZE), torch.arange(200) % 2)])


def test_a_fitted_encoder_serves_the_decoder_of_its_source(tmp_path):
    source = randomise_scales(
        smp.FPN("tu-test_resnet", encoder_weights=None, decoder_pyramid_channels=32)
    ).eval()
    data, images = torch.randn(64, *SIZE), torch.randn(4, *SIZE)
    options = {"part": "encoder", "split": "encoder.model.layer4", "input_size": SIZE}
    fitted, fresh = (
        branchify.transform(source, **options, **start) for start in ({"data": data}, {"init": "fresh"})
    )

    assert type(fitted) is smp.FPN and not isinstance(source.encoder, branchify.Backbone)
    assert branchify.audit(source, fitted).ok
    error, control = ((model(images) - source(images)).norm() for model in (fitted, fresh))
    assert error < 0.3 * control
    with pytest.raises(BranchifyError, match="already an ensemble"):
        branchify.transform(fitted, part="decoder")


class Frozen(nn.Module):
    """As each library of detectors writes it."""

    def __init__(self, channels):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(channels) + 0.5)

    def forward(self, x):
        scale = self.weight * self.running_var.rsqrt()
        return x * scale.view(-1, 1, 1) + (self.bias - self.running_mean * scale).view(-1, 1, 1)


class Peaks(nn.Module):
    """Its forward resizes the input and reads values, so only `body` can be traced."""

    def __init__(self):
        super().__init__()
        stages = (conv_block(a, b, 2) for a, b in ((3, 24), (24, 48), (48, 96)))
        self.body = nn.Sequential(*stages, nn.Conv2d(96, 96, 3), Frozen(96), nn.ReLU(), nn.Conv2d(96, 1, 1))

    def forward(self, images):
        scores = self.body(nn.functional.interpolate(images, scale_factor=2))
        return [one[one > one.median().item()] for one in scores]


def test_a_frozen_norm_with_a_further_buffer_keeps_its_width_as_in_format_2():
    source = nn.Sequential(*Peaks().body[:-1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10))
    source[4].register_buffer("fixed", None)
    ensemble = branchify.transform(source, input_size=SMALL, split="2", init="fresh", tolerance=0.1)
    assert [len(branch.get_submodule("4").weight) for branch in ensemble.branches] == [96] * 3
    assert not any("fixed" in key for key in ensemble.state_dict())


def test_a_part_is_branched_at_the_size_that_reaches_it(tmp_path):
    source, images = Peaks().eval(), torch.randn(2, *SMALL)
    model = branchify.transform(source, part="body", input_size=SMALL)

    assert model.plan.input_size == (3, 2 * SMALL[1], 2 * SMALL[2])
    report = branchify.audit(source, model)
    assert report.ok and report.input_size == SMALL
    assert all(len(branch.get_submodule("4").weight) != 96 for branch in model.body.branches)
    torch.testing.assert_close(
        branchify.transform(source, n=1, part="body", init="inherit")(images), source(images)
    )
    branchify.save(model, tmp_path / "model")
    assert_same_outputs(branchify.load(tmp_path / "model", model=source)(images), model(images))


@pytest.mark.parametrize(
    ("forward", "part", "message"),
    [
        (Peaks.forward, "bodi", "Did you mean"),
        (lambda self, x: self.body[0](x), "body", "never called as a whole"),
        (lambda self, x: self.body(x) + self.body[0](x).mean(), "body", "not reach into it"),
        (lambda self, x, text: self.body(x), "body", "transform body by itself"),
    ],
)
def test_a_part_that_cannot_be_replaced_is_refused(forward, part, message):
    with pytest.raises(BranchifyError, match=message):
        branchify.transform(type("Host", (Peaks,), {"forward": forward})(), part=part, input_size=SMALL)


@dataclass
class Scores:
    label: torch.Tensor
    age: torch.Tensor | None = None
    note: str | None = None


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net(classes=6)

    def forward(self, *, image, flip=False):
        scores = self.net(image.flip(-1) if flip else image)
        return Scores(scores[:, :5], scores[:, 5:])


@pytest.mark.filterwarnings("ignore:The ensemble follows")
def test_keyword_inputs_and_dataclass_outputs_are_the_sources(images, tmp_path):
    source = Named().eval()
    single = branchify.transform(source, n=1, init="inherit", input_size=SMALL)
    torch.testing.assert_close(vars(single(image=images, flip=False)), vars(source(image=images)))

    ensemble = branchify.transform(source, data=torch.randn(32, *SMALL), split="net.stage3")
    assert branchify.audit(source, ensemble).ok
    members, output = ensemble(image=images, members=True), ensemble(images)
    assert type(members) is type(output) is Scores and output.note is None
    torch.testing.assert_close(output.age, members.age.mean(0))
    branchify.save(ensemble, tmp_path / "model")
    for copy in (branchify.load(tmp_path / "model", model=source), pickle.loads(pickle.dumps(ensemble))):
        assert_same_outputs(vars(copy(image=images)), vars(output))
    assert branchify.export(ensemble, tmp_path / "model.pt2") < 1e-4
    with pytest.raises(BranchifyError, match="without flip"):
        ensemble(images, flip=True)
