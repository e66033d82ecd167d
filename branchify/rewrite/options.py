"""The arguments of `transform`, checked."""

from dataclasses import dataclass
from itertools import islice

from branchify.errors import BranchifyError
from branchify.limits import MAX_BRANCHES, MAX_GROUPS, check_count, check_sequence

WIDTHS = ("parity", "paper")
HEADS = ("mean", "linear", "attention")
INITS = ("fresh",)


@dataclass(frozen=True)
class Options:
    groups: tuple[int, ...]
    shared_groups: int
    input_size: tuple[int, int, int]
    widths: str
    tolerance: float
    head: str


def check_groups(n: object, groups: object) -> tuple[int, ...]:
    count = None if n is None else check_count("n", n, MAX_BRANCHES)
    if groups is None:
        return tuple(range(1, (count or 3) + 1))
    given = list(islice(check_sequence("groups", groups, "(1, 2, 3)"), MAX_BRANCHES + 1))
    if not 1 <= len(given) <= MAX_BRANCHES:
        raise BranchifyError(f"groups must have one entry for each branch, and from 1 to {MAX_BRANCHES} in all.")
    if count not in (None, len(given)):
        raise BranchifyError(
            f"n={n} and groups={tuple(given)} disagree: give one group count for each of the {n} branches, "
            "or leave one of the two out."
        )
    return tuple(check_count("Each entry of groups", entry, MAX_GROUPS) for entry in given)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise BranchifyError(f"{name} must be {' or '.join(map(repr, choices))}; got {value!r}.")
    return value
