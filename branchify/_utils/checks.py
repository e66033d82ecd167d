"""Checks on arguments, and the limits they enforce."""

import os
from collections.abc import Iterable, Mapping, Set, Sized
from itertools import islice
from math import prod
from numbers import Integral, Real
from pathlib import Path

from branchify.errors import BranchifyError

MAX_BRANCHES = 64
MAX_GROUPS = 256
MAX_CHANNELS = 4096
MAX_SIDE = 8192
MAX_POSITIONS = MAX_SIDE**2
MAX_CLASSES = 1_000_000
MAX_BATCH = 65_536

# One input without its batch axis: a signal, an image, or a video or volume.
InputSize = tuple[int, ...]
AXES_BY_RANK = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def check_count(name: str, value: object, limit: int, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= limit:
        raise BranchifyError(f"{name} must be a whole number from {least} to {limit:,}; got {value!r}.")
    return int(value)


def check_number(name: str, value: object, *, most: float = 1e6, above_zero: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not 0 <= (number := float(value)) <= most or (above_zero and not number):  # type: ignore[arg-type]
        least = "above 0, up" if above_zero else "from 0"
        raise BranchifyError(f"{name} must be a number {least} to {most:g}; got {value!r}.")
    return number


def check_fraction(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise BranchifyError(f"{name} must be above 0 and below 1, as 0.05 is for 5%; got {value!r}.")
    return float(value)


def check_choice(name: str, value: object, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise BranchifyError(f"{name} must be {' or '.join(map(repr, choices))}; got {value!r}.")
    return value


def check_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BranchifyError(f"Expected a path, got {type(path).__name__}.")
    return Path(path).expanduser()


def check_sequence(name: str, value: object, example: str) -> Iterable[object]:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Set | Mapping):
        raise BranchifyError(f"{name} must be a sequence such as {example}; got {value!r}.")
    return value


def check_input_size(value: object) -> InputSize:
    sizes = tuple(islice(check_sequence("input_size", value, "(3, 224, 224)"), 5))
    axes = AXES_BY_RANK.get(len(sizes) - 1)
    if axes is None:
        raise BranchifyError(
            "input_size must be (channels, height, width), (channels, length) or "
            f"(channels, depth, height, width), with no batch dimension; got {value!r}."
        )
    channels = check_count("The channel count in input_size", sizes[0], MAX_CHANNELS)
    longest = MAX_POSITIONS if len(axes) == 1 else MAX_SIDE
    named = zip(axes, sizes[1:], strict=True)
    lengths = [check_count(f"The {axis} in input_size", length, longest) for axis, length in named]
    if prod(lengths) > MAX_POSITIONS:
        raise BranchifyError(f"input_size may hold {MAX_POSITIONS:,} values a channel; got {value!r}.")
    return channels, *lengths


def check_image_size(value: object) -> InputSize:
    """For code that reads image files, and so has no use for a signal or a volume."""
    if isinstance(value, Sized) and len(value) != 3:
        raise BranchifyError(
            f"input_size must be (channels, height, width), such as 3,224,224, with no batch dimension; "
            f"got {value!r}."
        )
    return check_input_size(value)


def check_tolerance(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise BranchifyError(
            f"tolerance must be a fraction from 0 to below 1, such as 0.02 for 2%; got {value!r}."
        )
    return float(value)
