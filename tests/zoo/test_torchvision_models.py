import pytest
import torch
import torchvision

from branchify.zoo import torchvision_models
from branchify.zoo.by_name import build_for_counting, build_for_training, expand


@pytest.fixture
def downloads(monkeypatch):
    """Serves the given weights in place of torchvision's."""

    def serve(model):
        weights = model.state_dict()
        monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: weights)
        return weights

    return serve


def test_a_pretrained_classifier_gets_new_outputs_and_keeps_its_preprocessing(downloads):
    weights = downloads(torchvision.models.squeezenet1_1())
    model = build_for_training("torchvision:squeezenet1_1", 3, None, pretrained=True)
    assert torch.equal(model.features[0].weight, weights["features.0.weight"])
    assert model(torch.zeros(1, 3, 32, 32)).shape == (1, 3)
    assert (model.pretrained_cfg["input_size"], model.pretrained_cfg["crop_pct"]) == ((3, 224, 224), 0.875)


def test_a_pretrained_segmentation_network_gets_new_outputs(downloads):
    weights = downloads(torchvision_models.untrained("lraspp_mobilenet_v3_large"))
    model = build_for_training("torchvision:lraspp_mobilenet_v3_large", 4, None, pretrained=True).eval()
    assert torch.equal(model.classifier.cbr[0].weight, weights["classifier.cbr.0.weight"])
    assert model(torch.zeros(1, 3, 32, 32))["out"].shape == (1, 4, 32, 32)


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [("fcn_resnet50", (3, 32, 32), (2, 5, 32, 32)), ("mc3_18", (3, 4, 32, 32), (2, 5))],
)
def test_segmentation_and_video_networks_are_built_without_a_download(name, size, expected, monkeypatch):
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: pytest.fail(name))
    model = build_for_counting(f"torchvision:{name}", 5, None)
    output = model(torch.zeros(2, *size, device="meta"))
    assert (output["out"] if isinstance(output, dict) else output).shape == expected
    assert torchvision_models.name_of(model) == name


def test_patterns_reach_segmentation_networks_and_detectors():
    assert expand("torchvision:*_resnet101") == [
        "torchvision:deeplabv3_resnet101",
        "torchvision:fcn_resnet101",
    ]
    assert "maskrcnn_resnet50_fpn" in torchvision_models.names()
