"""A `--data` argument as labelled splits: class folders, a label file, masks, or a built-in set."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import get_args

import torch
import torchvision

from branchify._utils.checks import check_choice, check_path, check_sequence
from branchify.core.info import ModelInfo
from branchify.core.task import TaskKind
from branchify.data.folders import name_key
from branchify.data.label_files.splits import open_label_file
from branchify.data.labelled import LabelledData
from branchify.data.layouts.class_folders import Classes, scan
from branchify.data.layouts.mask_folders import open_mask_folders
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
    """`model` describes a trained model. The labels are then read as it learned them."""
    options, model = options or LabelOptions(), model or ModelInfo()
    task, label_columns = options.task, options.label_columns
    if task is not None:
        check_choice("task", task, get_args(TaskKind))
    if isinstance(label_columns, str):
        label_columns = [label_columns]
    columns = [str(name) for name in check_sequence("label_columns", label_columns or (), '["age"]')]
    root = check_path(data)
    is_built_in = locate(data) in BUILT_IN
    if root.is_file() and not is_built_in:
        return open_label_file(root, task, columns, model.class_names or (), model.label_columns or ())
    if not root.is_dir() and not is_built_in:
        raise BranchifyError(
            f"{root} is not a folder or a file. Give a folder with a folder of images for each class, "
            "a CSV file of labels, or cifar10, cifar100 or fashion-mnist."
        )
    if columns:
        raise BranchifyError(f"Label columns belong to a CSV file, and {root} is none. Give that file.")
    if is_built_in:
        return _built_in(locate(data))
    try:
        dataset = open_mask_folders(root, task) or _class_folders(root, scan(root))
    except OSError as error:
        raise BranchifyError(
            f"Cannot list {error.filename}: {error.strerror}. Check its permissions."
        ) from error
    return dataset


def _class_folders(root: Path, splits: dict[str, Classes]) -> LabelledData:
    # The training split's spelling of a class wins.
    ordered = sorted(splits, key=lambda split: split == "train")
    spelling = {name_key(name): name for split in ordered for name in splits[split]}
    return LabelledData(
        tuple(sorted(spelling.values())),
        {split: _samples(root, classes, spelling) for split, classes in splits.items()},
    )


def _samples(root: Path, classes: Classes, spelling: dict[str, str]) -> list[Sample]:
    return [
        Sample(path.relative_to(root).as_posix(), spelling[name_key(name)], path)
        for name, paths in classes.items()
        for path in paths
    ]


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
