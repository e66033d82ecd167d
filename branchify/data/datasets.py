"""A `data` argument as labelled splits: class folders, a label file, masks, or a built-in set."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
import torchvision

from branchify._utils.checks import check_path
from branchify.core.info import ModelInfo
from branchify.data.labelled import LabelledData
from branchify.data.layouts.class_folders import open_class_folders
from branchify.data.layouts.label_file import open_label_file, open_label_files
from branchify.data.layouts.mask_folders import samples_with_masks
from branchify.data.layouts.split_files import sheets_of_splits
from branchify.data.masks import with_masks
from branchify.data.options import LabelOptions
from branchify.data.samples import Sample
from branchify.errors import BranchifyError, summarise

BUILT_IN = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion-mnist": "FashionMNIST"}


def locate(data: str | os.PathLike[str]) -> str:
    """A built-in set's name, or an absolute path."""
    root = check_path(data)
    return str(data).lower() if str(data).lower() in BUILT_IN and not root.is_dir() else str(root.absolute())


def open_dataset(
    data: str | os.PathLike[str], options: LabelOptions | None = None, model: ModelInfo | None = None
) -> LabelledData:
    """`model` describes a trained model that is to be scored. The labels are then read as it learned them."""
    options, model = (options or LabelOptions()).checked(), model or ModelInfo()
    try:
        dataset = _open(data, options, model)
    except OSError as error:
        raise BranchifyError(
            f"Cannot list {error.filename}: {error.strerror}. Check its permissions."
        ) from error
    if options.label_columns and dataset.labels_are_in_names:
        raise BranchifyError(f"`label_columns` belongs to a CSV file, and {data} is none. Give that file.")
    if not dataset.has_masks and (options.masks or options.ignore_index is not None):
        raise BranchifyError(
            f"No masks were found in {data}. Name their folders with `images` and `masks`, or in a CSV file "
            "call their column mask. For other labels, leave out `masks` and `ignore_index`."
        )
    return dataset


def _open(data: str | os.PathLike[str], options: LabelOptions, model: ModelInfo) -> LabelledData:
    root = check_path(data)
    if locate(data) in BUILT_IN:
        return _built_in(locate(data))
    if root.is_file():
        return open_label_file(root, options, model)
    if not root.is_dir():
        raise BranchifyError(
            f"{root} is not a folder or a file. Give a folder with a folder of images for each class, "
            "a CSV file of labels, or cifar10, cifar100 or fashion-mnist."
        )
    if not options.label_columns and (splits := samples_with_masks(root, options)):
        return with_masks(splits, root, options, model)
    if sheets := sheets_of_splits(root, are_asked_for=bool(options.label_columns)):
        return open_label_files(root, sheets, options, model)
    return open_class_folders(root)


def _built_in(name: str) -> LabelledData:
    cache = Path(torch.hub.get_dir(), "datasets")
    try:
        with redirect_stdout(sys.stderr):
            parts = {
                split: getattr(torchvision.datasets, BUILT_IN[name])(cache, split == "train", download=True)
                for split in ("train", "test")
            }
    except (OSError, RuntimeError) as error:
        raise BranchifyError(
            f"Cannot get {name} ({summarise(error)}). "
            f"Check the network, or put torchvision's files in {cache}."
        ) from error
    classes = tuple(parts["train"].classes)
    splits = {
        split: [
            Sample(f"{name}/{split}/{index}", classes[label], pixels)
            for index, (pixels, label) in enumerate(
                zip(torch.as_tensor(part.data).numpy(), part.targets, strict=True)
            )
        ]
        for split, part in parts.items()
    }
    return LabelledData(classes, splits)
