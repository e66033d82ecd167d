"""The choices that a plan is solved for."""

from dataclasses import dataclass
from typing import Literal

# With AVX-512 the engines hold channels in blocks of 16. ONNX Runtime runs a grouped conv in that layout only
# if each group is whole blocks; otherwise it takes a slower kernel, and reorders the maps on both sides.
BLOCK = 16
LEGACY_BLOCK = 8

Grouped = Literal["all", "spatial", "none"]


@dataclass(frozen=True)
class Scheme:
    split: str
    block: int = BLOCK  # the channels of a group are a multiple of this, as far as the budget allows
    grouped: Grouped = "all"  # which layers may take groups: kxk and 1x1, kxk alone, or none
    share: float = 1  # of what the source spends after the split
    shares_tail: bool = False  # whether the branches have one classifier between them
    divides_shortcuts: bool = False  # whether each takes its own part of a shortcut from the trunk


@dataclass(frozen=True)
class Alignment:
    """What channels are a multiple of: those of each group, and those of a dense layer."""

    grouped: int
    dense: int

    def of(self, groups: int) -> int:
        return groups * self.grouped if groups > 1 else self.dense


def alignments(block: int) -> list[Alignment]:
    """Best first. Dense layers give way sooner: an engine pads them, and keeps its layout."""
    ladder = [(32, 32), (32, 16), (16, 16), (16, 8), (16, 4), (8, 8), (4, 4), (2, 2), (1, 1)]
    return [Alignment(grouped, dense) for grouped, dense in ladder if grouped <= block]
