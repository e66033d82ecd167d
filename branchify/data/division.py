"""Keep the images that a model is scored on apart from those that it learns from.

Images are chosen by a hash of their names, so every process and every later evaluation finds the same ones.
"""

import filecmp
import hashlib
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from branchify.data.folders import name_key
from branchify.data.samples import Sample
from branchify.errors import BranchifyError

HELD_OUT_SHARE = 0.1
_GLIMPSE = 4096  # bytes from the middle of a file, which tell nearly all files of one size apart


def hold_out(samples: Sequence[Sample]) -> set[str]:
    """The names of the images to validate on: a tenth of each class, or else whole groups."""
    if samples[0].group is None and samples[0].class_name:
        return _share_of_each_class(samples)
    return _whole_groups(samples)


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


def _whole_groups(samples: Sequence[Sample]) -> set[str]:
    """An image without a group is a group of its own."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.group or sample.name].append(sample)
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
        unit = "group" if samples[0].group else "image"
        raise BranchifyError(
            f"No {unit} can be held out to validate on: each has labels that no other {unit} has. "
            f"Add more {unit}s, or give a train and a val split."
        )
    return held_out


def copies_between(scored: Sequence[Sample], trained: Sequence[Sample]) -> list[tuple[Sample, Sample]]:
    """Each scored image that is, byte for byte, a training image, with that image."""
    trained_by_size, copies = _by_size(trained), []
    for size, suspects in _by_size(scored).items():
        originals = defaultdict(list)
        for sample, path in trained_by_size.get(size, ()):
            originals[_glimpse(path, size)].append((sample, path))
        for suspect, path in suspects if originals else ():
            alike = originals.get(_glimpse(path, size), ())
            if original := next((sample for sample, other in alike if _is_copy(path, other)), None):
                copies.append((suspect, original))
    return copies


# In what follows, a file that cannot be read is passed over. Decoding it gives the message.


def _by_size(samples: Sequence[Sample]) -> dict[int, list[tuple[Sample, Path]]]:
    files = defaultdict(list)
    for sample in samples:
        with suppress(OSError):
            if isinstance(sample.image, Path) and (size := sample.image.stat().st_size):
                files[size].append((sample, sample.image))
    return files


def _glimpse(path: Path, size: int) -> int | None:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(size - _GLIMPSE, 0) // 2)
        return zlib.crc32(file.read(_GLIMPSE))
    return None


def _is_copy(path: Path, other: Path) -> bool:
    with suppress(OSError):
        return filecmp.cmp(path, other, shallow=False)
    return False
