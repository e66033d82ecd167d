"""What a run does about rare classes: weigh them in the loss, or draw them more often."""

import torch
from torch import Tensor

from branchify.core.task import CLASS_AXIS, Task
from branchify.data.images import Images
from branchify.errors import BranchifyError

_COUNTED_AT_ONCE = 64  # masks


def check_balance(balance: str, task: Task, has_masks: bool) -> None:
    if balance != "none" and task.kind == "regression":
        raise BranchifyError("Numbers have no classes to balance. Leave out balance.")
    if balance == "sampling" and (task.kind == "multilabel" or has_masks):
        raise BranchifyError("balance='sampling' needs one class for each image. Use balance='weights'.")


def count_classes(images: Images, task: Task, classes: int, has_masks: bool) -> tuple[Tensor, int]:
    """How many images or pixels have each class or tag, and how many are labelled at all."""
    batches = torch.arange(len(images)).split(_COUNTED_AT_ONCE)
    targets = (masks for _, masks in images.batches(batches)) if has_masks else [images.labels]
    counts, labelled = torch.zeros(classes, dtype=torch.long), 0
    for target in targets:
        if task.kind == "multiclass":
            known = target[task.is_labelled(target)]
            counts += known.bincount(minlength=classes)
            labelled += len(known)
        else:
            tags = target.movedim(CLASS_AXIS, -1).reshape(-1, classes)
            counts += (tags == 1).sum(0)
            labelled += int((tags <= 1).any(1).sum())
    return counts, labelled


def class_weights(counts: Tensor, labelled: int, loss_task: Task) -> Tensor:
    """Every class then weighs the same in all. For tags, a tag's images weigh as much as those without it."""
    share_to_reach = (
        labelled / int(counts.count_nonzero()) if loss_task.kind == "multiclass" else labelled - counts
    )
    return (share_to_reach / counts).where((counts > 0) & (counts < labelled), 1).float()


def epoch_order(images: Images, balanced: bool, generator: torch.Generator) -> Tensor:
    """Every image once, or as many draws in which each class is equally likely."""
    if not balanced:
        return torch.randperm(len(images), generator=generator)
    chances = 1 / images.labels.bincount()[images.labels]
    return torch.multinomial(chances, len(images), replacement=True, generator=generator)
