"""Choose where the branches start, and divide the trace there."""

from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor, fx, nn

from branchify.errors import BranchifyError, did_you_mean
from branchify.rewrite.analyse.stages import POOLED, Outline, enclosing, outline, stage_starts
from branchify.rewrite.trace.classifier import require_classifier
from branchify.rewrite.trace.graphs import Trace
from branchify.rewrite.trace.node_facts import facts


@dataclass(frozen=True)
class Cut:
    """One graph's nodes before and after the split, and the values that pass between them."""

    trunk: list[fx.Node]
    tail: list[fx.Node]
    crossing: list[fx.Node]


@dataclass(frozen=True)
class StageNodes:
    name: str
    shared: bool
    nodes: list[fx.Node]


@dataclass(frozen=True)
class Split:
    name: str
    eval_cut: Cut
    train_cut: Cut
    stages: list[StageNodes]
    pooled: frozenset[fx.Node]  # nodes of the eval graph that no longer work on a feature map

    @property
    def cuts(self) -> tuple[Cut, Cut]:
        return self.eval_cut, self.train_cut


def split(trace: Trace, requested: str | None) -> Split:
    layout = outline(trace.eval_graph, trace.skeleton)
    _require_classifier(layout, trace.skeleton)
    starts = stage_starts(layout, trace.skeleton)
    valid = {path: i for path, i in layout.starts.items() if layout.weighted[0] < i <= layout.weighted[-1]}
    if not valid:
        raise BranchifyError("The model is too small to split: it needs a layer to share and one to branch.")
    name = _default_split(layout, starts, valid) if requested is None else requested
    if name not in valid:
        raise _unknown_split(name, valid, [layout.name_at(start) or "" for start in starts])
    eval_cut, train_cut = (_cut(graph, name) for graph in trace.graphs)
    if _shapes(eval_cut) != _shapes(train_cut):
        raise BranchifyError(
            f"Different tensors reach {name} in train and in eval mode. Choose another split."
        )
    pooled = frozenset(node for node in layout.nodes if layout.strides.get(node, POOLED) == POOLED)
    return Split(name, eval_cut, train_cut, _stages(layout, starts, name), pooled)


def _require_classifier(layout: Outline, skeleton: nn.Module) -> None:
    if not layout.on_feature_maps():
        raise BranchifyError("The model's forward runs no conv on a feature map. Pass a CNN for images.")
    last = layout.weighted[-1]
    require_classifier(skeleton, facts(layout.nodes[last]).path, last not in layout.on_feature_maps())


def _default_split(layout: Outline, starts: list[int], valid: dict[str, int]) -> str:
    """The last two stages, or the last of two, or the second half of a network that has no stages."""
    if starts:
        return layout.name_at(starts[-2:][0] if len(starts) > 1 else starts[0]) or ""

    def rank(path: str) -> tuple[bool, int, float]:
        before = sum(position < valid[path] for position in layout.on_feature_maps())
        off_centre = abs(before / len(layout.on_feature_maps()) - 0.5)
        return off_centre > 0.25, path.count("."), off_centre

    return min(valid, key=rank)


def _unknown_split(name: str, valid: dict[str, int], stage_names: list[str]) -> BranchifyError:
    depth = max((stage.count(".") for stage in stage_names), default=1)
    outermost = [path for path in valid if path.count(".") <= depth]
    listed = outermost if len(outermost) <= 40 else stage_names or outermost[:40]
    return BranchifyError(
        f"The branches cannot start at {name!r}: a split is a module that runs after the first conv and no "
        f"later than the classifier.{did_you_mean(name, valid)} Valid splits include {', '.join(listed)}, "
        "and the modules inside them."
    )


def _cut(graph: fx.Graph, name: str) -> Cut:
    nodes = list(graph.nodes)
    position = next((i for i, node in enumerate(nodes) if name in enclosing(node)), None)
    if position is None:
        raise BranchifyError(f"{name} does not run in train mode. Choose another split.")
    trunk, tail = nodes[:position], nodes[position:]
    in_tail = set(tail)
    return Cut(trunk, tail, [node for node in trunk if not in_tail.isdisjoint(node.users)])


def _shapes(cut: Cut) -> list[object]:
    values = (facts(node).value for node in cut.crossing)
    return [value.shape if isinstance(value, Tensor) else type(value) for value in values]


def _stages(layout: Outline, starts: list[int], split_name: str) -> list[StageNodes]:
    names = {0: "stem"} | {start: layout.name_at(start) or "" for start in starts}
    last_on_map = layout.on_feature_maps()[-1]
    if after := [position for position in layout.weighted if position > last_on_map]:
        on_maps = (
            i for i in range(last_on_map, after[0]) if layout.strides.get(layout.nodes[i], POOLED) != POOLED
        )
        names[max(on_maps) + 1] = "classifier"
    cut_at = layout.starts[split_name]
    names[cut_at] = split_name
    bounds = pairwise([*sorted(names), len(layout.nodes)])
    return [StageNodes(names[start], start < cut_at, layout.nodes[start:stop]) for start, stop in bounds]
