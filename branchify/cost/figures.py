"""What an audit counted."""

from dataclasses import dataclass

from branchify._utils.checks import InputSize
from branchify.nn.plan import Cost, LayerPlan, Plan


@dataclass(frozen=True)
class CostPair:
    original: int
    ensemble: int

    @property
    def ratio(self) -> float:
        return self.ensemble / self.original


@dataclass(frozen=True)
class Row:
    """One stage of one part: "source", "trunk", "branches.0" and so on, "tail" or "head"."""

    stage: str
    part: str
    layers: tuple[LayerPlan, ...]
    cost: Cost


@dataclass(frozen=True)
class Figures:
    """Two models' costs for one image. `rows` is empty unless the second one is an Ensemble."""

    params: CostPair
    macs: CostPair
    activation_bytes: CostPair
    input_size: InputSize
    tolerance: float
    plan: Plan | None
    rows: tuple[Row, ...]
    bytes_per_value: int

    @property
    def params_ratio(self) -> float:
        return self.params.ratio

    @property
    def macs_ratio(self) -> float:
        return self.macs.ratio

    @property
    def ok(self) -> bool:
        """Whether parameters and MACs are both within the tolerance."""
        pairs = (self.params, self.macs)
        return all(abs(pair.ensemble - pair.original) <= self.tolerance * pair.original for pair in pairs)
