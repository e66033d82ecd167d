"""Keep the images that a model is scored on apart from those that it learns from.

Images are chosen by a hash of their names, so every process and every later evaluation finds the same ones.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from branchify.data.digests import digests_of
from branchify.data.folders import name_key
from branchify.data.samples import Sample
from branchify.errors import BranchifyError

HELD_OUT_SHARE = 0.1


def has_copies(samples: Sequence[Sample]) -> bool:
    return len(set(digests_of(samples))) < len(samples)


def hold_out(samples: Sequence[Sample], joins_copies: bool) -> set[str]:
    """The names of the images to validate on: a tenth of each class, or else whole groups.

    Where the user gave no groups, `joins_copies` makes one of each image and its copies.
    """
    if samples[0].group is not None:
        return _whole_groups(samples, [sample.group or "" for sample in samples], "group")
    if joins_copies:
        first_names: dict[int, str] = {}
        pairs = zip(digests_of(samples), samples, strict=True)
        return _whole_groups(samples, [first_names.setdefault(d, s.name) for d, s in pairs], "distinct image")
    if samples[0].class_name:
        return _share_of_each_class(samples)
    return _whole_groups(samples, [sample.name for sample in samples], "image")


def _shuffled(name: str) -> bytes:
    return hashlib.sha256(name_key(name).encode(errors="replace")).digest()


def _share_of(count: int) -> int:
    return max(round(HELD_OUT_SHARE * count), count > 1)


def _share_of_each_class(samples: Sequence[Sample]) -> set[str]:
    names = defaultdict(list)
    for sample in samples:
        names[sample.class_name].append(sample.name)
    held_out = {name for own in names.values() for name in sorted(own, key=_shuffled)[: _share_of(len(own))]}
    if not held_out:
        raise BranchifyError("Each class has one image, which leaves none to validate on. Add more.")
    return held_out


def _whole_groups(samples: Sequence[Sample], keys: Sequence[str], unit: str) -> set[str]:
    groups = defaultdict(list)
    for key, sample in zip(keys, samples, strict=True):
        groups[key].append(sample)
    in_all = Counter(name for sample in samples for name in sample.taught())
    class_sizes = Counter(sample.class_name for sample in samples)
    wanted = Counter({name: _share_of(size) for name, size in class_sizes.items()})

    held_out: set[str] = set()
    taken: Counter[str] = Counter()
    # A group that holds much of the data is better trained on, so it comes last.
    too_large = 3 * HELD_OUT_SHARE * len(samples)
    for key in sorted(groups, key=lambda key: (len(groups[key]) > too_large, _shuffled(key))):
        group = groups[key]
        lessons = Counter(name for sample in group for name in sample.taught())
        is_wanted = any(wanted[sample.class_name] > 0 for sample in group)
        takes_a_last_example = any(taken[name] + count == in_all[name] for name, count in lessons.items())
        takes_too_much = held_out and len(held_out) + len(group) > too_large
        takes_all = len(held_out) + len(group) == len(samples)
        if is_wanted and not (takes_a_last_example or takes_too_much or takes_all):
            held_out.update(sample.name for sample in group)
            taken.update(lessons)
            wanted.subtract(sample.class_name for sample in group)
    if not held_out:
        raise BranchifyError(
            f"No {unit} can be held out to validate on: each has labels that no other {unit} has. "
            f"Add more {unit}s, or give a train and a val split."
        )
    return held_out
