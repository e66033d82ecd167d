"""Whether models answer the same question about the same inputs, as far as they record it."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.core.task import Task
from branchify.data.folders import name_key
from branchify.errors import BranchifyError

# In standard deviations. `train` measures the mean and deviation on its data, so folds differ a little.
_PIXEL_TOLERANCE = 0.05


def agreed_info(infos: Mapping[str, ModelInfo]) -> ModelInfo:
    """What is true of a mix of these models, which messages call by their keys. It promises nothing."""
    for field, difference_in in _DIFFERENCES.items():
        known = [(title, value) for title, info in infos.items() if (value := getattr(info, field))]
        for title, value in known[1:]:
            if difference := difference_in(known[0][1], value):
                raise BranchifyError(f"{known[0][0]} and {title} {difference}")
    merged = filled(*infos.values()).having_seen(*infos.values())
    has_gaps = merged.learned_from is not None and not all(i.records_all_it_learned for i in infos.values())
    return merged.with_changes(
        learned_more=has_gaps or None, calibration=None, calibrated_on=None, libraries=None
    )


def without_history(info: ModelInfo) -> ModelInfo:
    """Less the images that it saw."""
    history = ("learned_from", "learned_more", "chosen_by", "held_out_from", "chosen_on")
    return info.with_changes(**dict.fromkeys(history))


def filled(*infos: ModelInfo) -> ModelInfo:
    """Each field from the first that knows it."""
    known = ((field.name, getattr(info, field.name)) for info in infos[::-1] for field in fields(info))
    return ModelInfo(**{name: value for name, value in known if value is not None})


def _in_classes(first: tuple[str, ...], second: tuple[str, ...]) -> str | None:
    ours, theirs = ([name_key(str(name)) for name in names] for names in (first, second))
    if ours == theirs:
        return None
    if odd := set(ours) ^ set(theirs):
        return f"have different classes: only one has {min(odd)!r}. Leave one of them out."
    return (
        f"have their classes in different orders, {list(first)!s:.80} and {list(second)!s:.80}. "
        "Put the outputs and class_names of one in the other's order, or leave it out."
    )


def _in_task(first: Task, second: Task) -> str | None:
    if first.kind != second.kind:
        return f"have different tasks, {first.kind} and {second.kind}. Leave one of them out."
    if first.gives_probabilities != second.gives_probabilities:
        return "end differently: only one gives probabilities. Remove its final softmax or sigmoid."
    return None


def _in_preprocessing(first: Preprocessing, second: Preprocessing) -> str | None:
    channels = zip(first.mean, first.std, second.mean, second.std, strict=False)
    if all(max(abs(m1 - m2), abs(s1 - s2)) <= _PIXEL_TOLERANCE * s1 for m1, s1, m2, s2 in channels):
        second = replace(second, mean=first.mean, std=first.std)
    for name, ours in vars(first).items():
        if ours != (theirs := getattr(second, name)):
            return (
                f"have different preprocessing: the {name.replace('_', ' ')} is {ours} for one and {theirs} "
                "for the other, and all must take the same inputs. Train them alike, or leave one out."
            )
    return None


def _in_mask_values(first: tuple[int, ...], second: tuple[int, ...]) -> str | None:
    return None if first == second else "give their classes different mask values. Leave one of them out."


_DIFFERENCES: dict[str, Callable[[Any, Any], str | None]] = {
    "class_names": _in_classes,
    "task": _in_task,
    "preprocessing": _in_preprocessing,
    "mask_values": _in_mask_values,
}
