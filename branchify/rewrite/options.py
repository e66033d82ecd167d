"""The arguments of `transform`, checked."""

from dataclasses import dataclass
from itertools import islice

from branchify._utils.checks import (
    MAX_BRANCHES,
    MAX_GROUPS,
    InputSize,
    check_choice,
    check_count,
    check_input_size,
    check_sequence,
    check_tolerance,
)
from branchify.errors import BranchifyError

WIDTHS = ("parity", "paper", "latency", "legacy")
HEADS = ("mean", "linear", "attention")
INITS = ("fresh", "inherit", "fit")


@dataclass(frozen=True)
class Options:
    groups: tuple[int, ...]
    split: str | None
    shared_groups: int
    input_size: InputSize | None
    widths: str
    tolerance: float
    init: str | None  # None until the source has been seen
    head: str
    seed: int | None
    is_part: bool = False  # of a larger model, so that whatever it returns is features
    must_follow: bool = True  # False takes the nearest split where a fit follows its source from none

    @property
    def is_source(self) -> bool:
        """Whether the ensemble is one plain branch, with the source's own widths."""
        return self.groups == (1,) and self.shared_groups == 1 and self.head == "mean"


def check_options(
    n: object = None,
    groups: object = None,
    split: object = None,
    shared_groups: object = 1,
    input_size: object = None,
    widths: object = WIDTHS[0],
    tolerance: object = 0.02,
    init: object = None,
    head: object = HEADS[0],
    seed: object = None,
) -> Options:
    """Needs no model, so that a command can refuse its flags before it builds one."""
    if not isinstance(split, str | None):
        raise BranchifyError(f"split must be a module path such as 'layer3'; got {type(split).__name__}.")
    return Options(
        groups=_check_groups(n, groups),
        split=split,
        shared_groups=check_count("shared_groups", shared_groups, MAX_GROUPS),
        input_size=None if input_size is None else check_input_size(input_size),
        widths=check_choice("widths", widths, WIDTHS),
        tolerance=check_tolerance(tolerance),
        init=None if init is None else check_choice("init", init, INITS),
        head=check_choice("head", head, HEADS),
        seed=None if seed is None else check_count("seed", seed, 2**64 - 1, least=0),
    )


def _check_groups(n: object, groups: object) -> tuple[int, ...]:
    count = None if n is None else check_count("n", n, MAX_BRANCHES)
    if groups is None:
        return tuple(range(1, (count or 3) + 1))
    given = list(islice(check_sequence("groups", groups, "(1, 2, 3)"), MAX_BRANCHES + 1))
    if not 1 <= len(given) <= MAX_BRANCHES:
        raise BranchifyError(
            f"groups must have one entry for each branch, and from 1 to {MAX_BRANCHES} in all."
        )
    if count not in (None, len(given)):
        raise BranchifyError(
            f"n={n} and groups={tuple(given)} disagree: give one group count for each of the {n} branches, "
            "or leave one of the two out."
        )
    return tuple(check_count("Each entry of groups", entry, MAX_GROUPS) for entry in given)
