"""A user's trained model: a pretrained network under a classifier that is fitted to a small data set."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import timm
import torch
from sklearn.linear_model import LogisticRegression
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from benchmarks import cifar_subset, fashion_subset
from branchify.core.preprocessing import Preprocessing
from branchify.data.datasets import open_dataset
from branchify.data.images import Images

BATCH = 100
SIDE = 64
LABELLED = 50  # images for each class
SUBSETS = {"cifar": cifar_subset.make_subset, "fashion": fashion_subset.make_subset}


@dataclass(frozen=True)
class Folder:
    """Images in train/, val/ and test/, scaled for a network that was trained on ImageNet."""

    root: Path
    side: int

    @property
    def preprocessing(self) -> Preprocessing:
        size = (3, self.side, self.side)
        return Preprocessing(size, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, interpolation="bicubic")

    @cached_property
    def dataset(self):
        return open_dataset(self.root)

    def pixels(self, split: str, most: int | None = None) -> tuple[Tensor, Tensor]:
        """Bytes and labels, in a fixed random order."""
        images = Images(self.dataset.splits[split], self.dataset.classes, self.preprocessing, reused=False)
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:most]
        pixels, labels = zip(*images.batches(order.split(BATCH)), strict=True)
        return torch.cat(pixels), torch.cat(labels)

    def inputs(self, split: str, most: int | None = None) -> tuple[Tensor, Tensor]:
        pixels, labels = self.pixels(split, most)
        return self.preprocessing.normalise(pixels), labels


def subset(data: str, source: Path, work: Path, images_a_class: int = LABELLED) -> Folder:
    return Folder(SUBSETS[data](source, work / f"data-{data}-{images_a_class}", images_a_class), SIDE)


@torch.no_grad()
def run(network: nn.Module, inputs: Tensor) -> Tensor:
    network.eval()
    return torch.cat([network(batch) for batch in inputs.split(BATCH)])


def with_fitted_classifier(name: str, inputs: Tensor, labels: Tensor) -> nn.Module:
    """The classifier is a logistic regression on the network's pooled features."""
    model = timm.create_model(name, pretrained=True, num_classes=0)
    features = run(model, inputs)
    spread = features.var(0).mean().sqrt()
    regression = LogisticRegression(C=0.02, max_iter=300).fit(features / spread, labels)
    model.reset_classifier(len(regression.classes_))
    weight, bias = torch.tensor(regression.coef_) / spread, torch.tensor(regression.intercept_)
    model.get_classifier().load_state_dict({"weight": weight, "bias": bias})
    return model.eval()
