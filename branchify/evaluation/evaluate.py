"""`branchify.evaluate`: a trained model on labelled images."""

import os
import warnings
from dataclasses import replace
from typing import Literal

import torch
from torch import nn

from branchify._utils.checks import MAX_BATCH, check_count
from branchify._utils.introspect import first_weight
from branchify.data.datasets import LabelledData, Sample, open_dataset
from branchify.data.folders import UNSPLIT, name_key, split_named
from branchify.data.images import Images
from branchify.errors import BranchifyError, did_you_mean
from branchify.evaluation.observing import observe
from branchify.evaluation.scoring import Evaluation
from branchify.nn.info import task_of
from branchify.nn.preprocessing import Preprocessing
from branchify.nn.stack import Stack
from branchify.serialization.files import load
from branchify.serialization.run_files import model_file_of


def evaluate(
    run: str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    split: Literal["train", "val", "test"] | None = None,
    batch_size: int = 64,
    model: nn.Module | None = None,
) -> Evaluation:
    """Run what `train` or `stack` saved over labelled images, in float32, on the GPU if there is one.

    Args:
        run: A run's folder, or the model file in it.
        data: As for `train`. Classes are matched to the model's by name, and some may be missing.
        split: By default "test", else "val", else every image. If `train` held out part of this very folder,
            that part is "val".
        model: As for `load`: the source, if the file holds layers of your own.
    """
    check_count("batch_size", batch_size, MAX_BATCH)
    network = _load_trained(run, model)
    dataset = as_it_was_divided(open_dataset(data), network)
    preprocessing = Preprocessing(**vars(network)["preprocessing"])
    classes = tuple(getattr(network, "class_names", dataset.classes))
    chosen = _choose_split(dataset, split)
    samples = in_our_spelling(dataset.splits[chosen], classes)

    network.to("cuda" if torch.cuda.is_available() else "cpu").float().eval()
    images = Images(samples, classes, preprocessing, reused=False)
    batches = list(torch.arange(len(images)).split(batch_size))
    device = first_weight(network).device
    parts, task = [], None
    for pixels, labels in images.batches(batches):
        inputs = preprocessing.normalise(pixels.to(device))
        task = task or task_of(network, inputs)
        parts.append(observe(network, inputs, labels, task))
    assert task is not None
    evaluation = Evaluation.of(chosen, classes, [sample.name for sample in samples], task, parts)
    if (outputs := evaluation.member_logits.shape[-1]) != len(classes):
        raise BranchifyError(
            f"The model has {outputs} outputs and no class names, and the data {len(classes)} "
            "classes. Give data with every class."
        )
    return replace(evaluation, weights=network.weights.cpu()) if isinstance(network, Stack) else evaluation


def as_it_was_divided(dataset: LabelledData, network: nn.Module) -> LabelledData:
    """If `train` held out part of this very folder, with that part as "val"."""
    fingerprint = getattr(network, "held_out_from", None)
    if not fingerprint or not set(dataset.splits) <= {"train", UNSPLIT}:
        return dataset
    if dataset.fingerprint == fingerprint:
        return dataset.for_training()
    warnings.warn(
        "These are not the files that the model was trained from, so all are scored. "
        "If its training images are among them, the scores are too high.",
        stacklevel=3,
    )
    return dataset


def _load_trained(run: str | os.PathLike[str], source: nn.Module | None) -> nn.Module:
    path = model_file_of(run)
    network = load(path, source)
    if not hasattr(network, "preprocessing"):
        raise BranchifyError(
            f"{path} has no class names or preprocessing, so neither train nor stack made it. "
            "Score its outputs with branchify.metrics."
        )
    return network


def _choose_split(dataset: LabelledData, asked: str | None) -> str:
    if asked is None:
        return next(split for split in ("test", "val", "train", UNSPLIT) if split in dataset.splits)
    if (split := split_named(asked)) is None or split not in dataset.splits:
        raise BranchifyError(f"The data has no {asked!r} split, only {' and '.join(dataset.splits)}.")
    return split


def in_our_spelling(samples: list[Sample], classes: tuple[str, ...]) -> list[Sample]:
    spelling = {name_key(name): name for name in classes}
    for name in dict.fromkeys(sample.class_name for sample in samples):
        if name_key(name) not in spelling:
            raise BranchifyError(
                f"The model does not know the class {name!r}.{did_you_mean(name, classes)} "
                "Rename or remove that folder."
            )
    return [replace(sample, class_name=spelling[name_key(sample.class_name)]) for sample in samples]
