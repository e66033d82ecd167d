"""What `transform` decided, as plain data. Saved files hold these classes field by field."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from branchify._utils.pickling import stored
from branchify.metrics.intervals import share_interval

_STARTS = {
    "fresh": "drawn anew, and predict nothing until they are trained",
    "inherit": "started from the source's own channels, and not fitted",
    "fit": "fitted to the source",
}


@stored
@dataclass(frozen=True)
class Cost:
    """Parameters, and for one image the MACs and output values of all convs and matrix products."""

    params: int = 0
    macs: int = 0
    activations: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.params + other.params, self.macs + other.macs, self.activations + other.activations)


@stored
@dataclass(frozen=True)
class LayerPlan:
    """The channels and groups of one conv or linear layer, under its path in the source."""

    path: str
    inputs: int
    outputs: int
    groups: int


@stored
@dataclass(frozen=True)
class Stage:
    """A run of the source's layers at one resolution, named after the module that starts it."""

    name: str
    shared: bool
    paths: tuple[str, ...]
    layers: tuple[LayerPlan, ...]
    cost: Cost


@stored
@dataclass(frozen=True)
class Part:
    """The trunk, one branch or their shared tail, as built."""

    groups: int
    layers: tuple[LayerPlan, ...]
    cost: Cost

    def layers_in(self, stage: Stage) -> list[LayerPlan]:
        paths = set(stage.paths)
        return [layer for layer in self.layers if layer.path in paths]


@stored
@dataclass(frozen=True)
class Deviation:
    """A place where the ensemble differs from what was asked for, and why."""

    place: str
    reason: str


@stored
@dataclass(frozen=True)
class FitReport:
    """How closely a fit followed the source on inputs that it held out, before any training."""

    fitted_inputs: int
    held_out_inputs: int
    agreement: float | None  # the share of equal predictions; None for regression
    explained_variance: float  # of the source's logits: 1 is a perfect match
    is_generated: bool = False  # whether the inputs were drawn, for want of data

    def summary(self) -> str:
        agrees = ""
        if self.agreement is not None:
            count = self.held_out_inputs
            low, high = share_interval(torch.arange(count) < round(self.agreement * count))
            agrees = f"agrees on {self.agreement:.1%} of predictions (likely {low:.0%} to {high:.0%}) and "
        kind = "generated inputs" if self.is_generated else "inputs"
        return (
            f"fitted on {self.fitted_inputs:,} {kind}; on {self.held_out_inputs:,} others it {agrees}"
            f"explains {self.explained_variance:.1%} of the variance in the source's outputs"
        )


@stored
@dataclass(frozen=True)
class Plan:
    """The split, widths and groups of an ensemble, and every deviation with its reason."""

    split: str
    input_size: tuple[int, ...]
    widths: str
    head: str
    tolerance: float
    source: Cost
    ensemble: Cost
    stages: tuple[Stage, ...]
    trunk: Part
    branches: tuple[Part, ...]
    deviations: tuple[Deviation, ...]
    fit: FitReport | None = None
    init: str | None = None  # how the branches were started; older files do not say
    tail: Part | None = None  # the layers that the branches share, which their own costs leave out

    @property
    def n(self) -> int:
        return len(self.branches)

    @property
    def groups(self) -> tuple[int, ...]:
        return tuple(branch.groups for branch in self.branches)

    @property
    def branched_share(self) -> float:
        """Of the ensemble's parameters, those that belong to one branch alone."""
        return sum(branch.cost.params for branch in self.branches) / self.ensemble.params

    def describe_start(self) -> str:
        """How much is branched, and what the branches' weights were when the ensemble was made."""
        shared = f", which share {', '.join(layer.path for layer in self.tail.layers)}" if self.tail else ""
        start = self.fit.summary() if self.fit else _STARTS.get(self.init or "")
        branched = f"{self.branched_share:.0%} of the parameters are in the branches{shared}"
        return f"{branched}\nThey were {start}" if start else branched

    def summary(self) -> str:
        return (
            f"{self.n} {'branch' if self.n == 1 else 'branches'} from {self.split}, groups {self.groups}, "
            f"{self.widths} widths, {self.head} head"
        )

    def __str__(self) -> str:
        lines = [
            self.summary(),
            f"{self.ensemble.params / self.source.params:.3f}x parameters and "
            f"{self.ensemble.macs / self.source.macs:.3f}x MACs at input size {self.input_size}",
            self.describe_start(),
        ]
        for stage in (stage for stage in self.stages if stage.layers):
            lines.append(f"{stage.name}: widths {describe_widths(stage.layers)} in the source")
            for name, part in self.parts_of(stage).items():
                layers = part.layers_in(stage)
                lines.append(f"  {name}: widths {describe_widths(layers)}; groups {describe_groups(layers)}")
        if self.deviations:
            lines += ["Deviations:", *(f"  {line}" for line in describe_deviations(self.deviations))]
        return "\n".join(lines)

    def parts_of(self, stage: Stage) -> dict[str, Part]:
        """The parts that hold a stage, by their module path in the ensemble, or as "tail"."""
        if stage.shared:
            return {"trunk": self.trunk}
        parts = {f"branches.{index}": branch for index, branch in enumerate(self.branches)}
        if not self.tail or not self.tail.layers_in(stage):
            return parts
        has_own_weights = stage.cost.params > self.tail.cost.params
        return (parts if has_own_weights else {}) | {"tail": self.tail}


def _distinct(values: Iterable[int]) -> str:
    ordered = sorted(set(values))
    return f"{ordered[0]}-{ordered[-1]}" if len(ordered) > 3 else "/".join(map(str, ordered))


def describe_widths(layers: Iterable[LayerPlan]) -> str:
    return _distinct(layer.outputs for layer in layers)


def describe_groups(layers: Iterable[LayerPlan]) -> str:
    """The group counts in use, with "dw" for depthwise layers."""
    layers = list(layers)
    grouped = [layer.groups for layer in layers if not 1 < layer.groups == layer.inputs]
    depthwise = "dw" if len(grouped) < len(layers) else ""
    return "/".join(filter(None, [_distinct(grouped), depthwise]))


def describe_deviations(deviations: Iterable[Deviation], most_places: int | None = None) -> list[str]:
    """One line for each reason, with the places it applies to."""
    places = defaultdict(list)
    for deviation in deviations:
        places[deviation.reason].append(deviation.place)
    lines = []
    for reason, names in places.items():
        shown = names[:most_places]
        more = f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
        lines.append(f"{', '.join(shown)}{more}: {reason}")
    return lines
