"""A small image set as tensors, read once from a folder or from archives that may arrive one at a time."""

import io
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from branchify._utils.atomic import drafting

SPLITS = ("train", "test")
Split = tuple[Tensor, Tensor]  # uint8 images (count, 3, height, width), and their labels


def _files(source: Path) -> Iterator[tuple[str, bytes]]:
    if source.is_dir():
        yield from ((file.as_posix(), file.read_bytes()) for file in source.glob("*/*/*.png"))
        return
    with tarfile.open(source) as archive:
        for member in archive:
            if member.isfile() and member.name.endswith(".png"):
                yield member.name, archive.extractfile(member).read()


def keep(source: Path, store: Path) -> None:
    """Decode its SPLIT/CLASS/NAME.png files into `store`, unless they are there."""
    if (target := store / f"{source.resolve().name}.pt").exists():
        return
    names, images = [], []
    for name, content in _files(source):
        parts = PurePosixPath(name).parts[-3:]
        if len(parts) == 3 and parts[0] in SPLITS:
            names.append("/".join(parts))
            images.append(np.asarray(Image.open(io.BytesIO(content)).convert("RGB")))
    if not names:
        raise FileNotFoundError(f"{source} holds no train/CLASS/NAME.png or test/CLASS/NAME.png.")
    store.mkdir(parents=True, exist_ok=True)
    save({"names": names, "images": torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)}, target)


def save(content: object, file: Path) -> None:
    """A call that is cut off leaves no half of a file."""
    with drafting(file) as draft:
        torch.save(content, draft)


def kept(store: Path) -> dict[str, Tensor]:
    """Every image so far, by its name."""
    parts = (torch.load(file) for file in store.glob("*.pt"))
    return {name: image for part in parts for name, image in zip(part["names"], part["images"], strict=True)}


def divided(images: dict[str, Tensor]) -> tuple[Split, Split, int]:
    """The training set, the test set and the number of classes. The order is that of the names."""
    classes = {name: label for label, name in enumerate(sorted({path.split("/")[1] for path in images}))}

    def split(prefix: str) -> Split:
        paths = sorted(path for path in images if path.startswith(prefix))
        labels = [classes[path.split("/")[1]] for path in paths]
        return torch.stack([images[path] for path in paths]), torch.tensor(labels)

    return split("train"), split("test"), len(classes)
