"""Networks beside the classifiers of timm and torchvision."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import timm
import torch
import torchvision
from torch import Tensor, nn

SMP_DECODERS = ("Unet", "UnetPlusPlus", "FPN", "DeepLabV3Plus")
SMP_ENCODERS = ("resnet34", "mobilenet_v2", "efficientnet-b0")
HUGGING_FACE_FAMILIES = (
    "ResNet",
    "ConvNext",
    "ConvNextV2",
    "RegNet",
    "MobileNetV1",
    "MobileNetV2",
    "EfficientNet",
)
VIDEO_MODELS = ("r3d_18", "mc3_18", "r2plus1d_18", "s3d")


@dataclass(frozen=True)
class Target:
    family: str
    build: Callable[[], nn.Module]
    input_size: tuple[int, ...]
    small_size: tuple[int, ...]  # another size that it runs at, for checks with real weights

    def build_weightless(self) -> nn.Module:
        with torch.device("meta"):
            return self.build()


class SignalBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv1d(inputs, outputs, 7, stride, 3, bias=False),
            nn.BatchNorm1d(outputs),
            nn.ReLU(),
            nn.Conv1d(outputs, outputs, 7, 1, 3, bias=False),
            nn.BatchNorm1d(outputs),
        )
        self.shortcut = nn.Conv1d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def signal_resnet(leads: int = 12, classes: int = 5) -> nn.Module:
    """ResNet-18 in one dimension, as for an ECG."""
    stem = nn.Sequential(nn.Conv1d(leads, 64, 15, 2, 7), nn.BatchNorm1d(64), nn.ReLU(), nn.MaxPool1d(3, 2, 1))
    stages = (
        nn.Sequential(SignalBlock(inputs, outputs, outputs // inputs), SignalBlock(outputs, outputs, 1))
        for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512))
    )
    return nn.Sequential(stem, *stages, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(512, classes))


class TwoHeadedResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = timm.create_model("resnet18", num_classes=0)
        self.label = nn.Linear(512, 10)
        self.age = nn.Sequential(nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        features = self.backbone(x)
        return {"label": self.label(features), "age": self.age(features)}


def smp_network(decoder: str, encoder: str) -> nn.Module:
    import segmentation_models_pytorch as smp

    return getattr(smp, decoder)(encoder, encoder_weights=None, classes=3)


def monai_network(name: str, rank: int) -> nn.Module:
    from monai.networks import nets

    if name == "UNet":
        return nets.UNet(rank, 1, 2, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)
    if name == "DynUNet":
        strides = [1, 2, 2, 2, 2]
        return nets.DynUNet(rank, 1, 2, [3] * 5, strides, strides[1:], deep_supervision=True, deep_supr_num=2)
    return nets.SegResNet(rank, in_channels=1, out_channels=2)


def list_targets() -> dict[str, Target]:
    targets = {}
    for name in torchvision.models.list_models(torchvision.models.segmentation):
        options = {} if name.startswith("lraspp") else {"aux_loss": True}
        build = partial(torchvision.models.get_model, name, weights_backbone=None, **options)
        targets[f"torchvision:{name}"] = Target("segmentation", build, (3, 520, 520), (3, 49, 65))
    for name in VIDEO_MODELS:
        # S3D's last pool is as large as its last map.
        sizes = (
            ((3, 16, 224, 224), (3, 14, 209, 209)) if name == "s3d" else ((3, 16, 112, 112), (3, 4, 32, 32))
        )
        targets[f"torchvision:{name}"] = Target("video", partial(torchvision.models.get_model, name), *sizes)
    for decoder in SMP_DECODERS:
        for encoder in SMP_ENCODERS:
            build = partial(smp_network, decoder, encoder)
            targets[f"smp:{decoder}-{encoder}"] = Target("smp", build, (3, 256, 256), (3, 64, 96))
    for name in ("UNet", "DynUNet", "SegResNet"):
        for rank, size, small in ((2, (1, 256, 256), (1, 32, 64)), (3, (1, 96, 96, 96), (1, 32, 16, 16))):
            targets[f"monai:{name}-{rank}d"] = Target(
                "monai", partial(monai_network, name, rank), size, small
            )
    targets["own:resnet18-1d"] = Target("signal", signal_resnet, (12, 1000), (12, 300))
    targets["own:resnet18-two-heads"] = Target("two heads", TwoHeadedResNet, (3, 224, 224), (3, 64, 64))
    return targets


def detectors() -> dict[str, Callable[[], nn.Module]]:
    names = torchvision.models.list_models(torchvision.models.detection)
    return {
        f"torchvision:{name}": partial(torchvision.models.get_model, name, weights_backbone=None)
        for name in names
    }


def hugging_face_network(family: str, **options: object) -> nn.Module:
    import transformers

    config = getattr(transformers, f"{family}Config")(num_labels=1000, **options)
    return transformers.AutoModelForImageClassification.from_config(config)


def hugging_face_networks() -> dict[str, Callable[[], nn.Module]]:
    """Each family's default configuration, but EfficientNet-B0 in place of B7."""
    b0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    options = {family: {} for family in HUGGING_FACE_FAMILIES} | {"EfficientNet": b0}
    return {
        f"transformers:{name}": partial(hugging_face_network, name, **own) for name, own in options.items()
    }


def left_out() -> dict[str, Callable[[], nn.Module]]:
    """One of each kind that must be refused."""
    get_model = torchvision.models.get_model
    return {
        "left out:optical flow": partial(get_model, "raft_small"),
        "left out:quantized": partial(get_model, "quantized_resnet18", quantize=True),
        "left out:vision transformer": partial(timm.create_model, "vit_tiny_patch16_224"),
        "left out:Hugging Face's vision transformer": partial(hugging_face_network, "ViT"),
    }
