"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) as a folder of images, from its four IDX files."""

import gzip
from pathlib import Path

import numpy as np
import typer
from PIL import Image

CLASSES = ("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
HELD_OUT_IMAGES = 200  # for each class, in the validation split and in the test split


def _read(idx: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    def values(name: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((idx / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    return values("images-idx3", 16).reshape(-1, 28, 28), values("labels-idx1", 8)


def make_subset(idx: Path, target: Path, train_images: int) -> Path:
    """Writes train/, val/ and test/. The validation images are the last of the training file."""
    train, test = _read(idx, "train"), _read(idx, "t10k")
    for split, (images, labels), chosen in (
        ("train", train, slice(train_images)),
        ("val", train, slice(-HELD_OUT_IMAGES, None)),
        ("test", test, slice(HELD_OUT_IMAGES)),
    ):
        for label, name in enumerate(CLASSES):
            (target / split / name).mkdir(parents=True, exist_ok=True)
            for index in np.flatnonzero(labels == label)[chosen]:
                if not (file := target / split / name / f"{index:05}.png").exists():
                    Image.fromarray(images[index]).save(file)
    return target


if __name__ == "__main__":
    typer.run(make_subset)
