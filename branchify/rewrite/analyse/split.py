"""Choose where the branches start, and divide the trace there."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

from torch import Tensor, fx, nn

from branchify.errors import BranchifyError, did_you_mean
from branchify.rewrite.analyse.predictions import outline_of
from branchify.rewrite.analyse.stages import POOLED, Outline, decoder_starts, enclosing, stage_starts
from branchify.rewrite.trace.graphs import Trace
from branchify.rewrite.trace.node_facts import facts, module_of, tensors_in

# In an encoder-decoder, the branches take at least this much of the weights and of the MACs.
LEAST_BRANCHED_SHARE = 0.5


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
    decoder_stride: float | None = None  # in a decoder, the stride of its coarsest maps


@dataclass(frozen=True)
class Split:
    name: str
    eval_cut: Cut
    train_cut: Cut
    stages: list[StageNodes]
    pooled: frozenset[fx.Node]  # nodes of the eval graph that no longer work on a feature map
    is_dense: bool  # whether the network predicts for each pixel
    gives_features: bool  # whether it is a backbone

    @property
    def cuts(self) -> tuple[Cut, Cut]:
        return self.eval_cut, self.train_cut


def split(trace: Trace, requested: str | None) -> Split:
    layout = outline_of(trace)
    starts = stage_starts(layout, trace.skeleton)
    valid = {path: i for path, i in layout.starts.items() if layout.weighted[0] < i <= layout.weighted[-1]}
    if not valid:
        raise BranchifyError("The model is too small to split: it needs a layer to share and one to branch.")
    name = _default_split(layout, starts, valid, trace.skeleton) if requested is None else requested
    if name not in valid:
        raise _unknown_split(name, valid, [layout.name_at(start) or "" for start in starts])
    eval_cut, train_cut = (_cut(graph, name) for graph in trace.graphs)
    if _shapes(eval_cut) != _shapes(train_cut):
        eval_cut, train_cut = _with_same_crossing(eval_cut, train_cut)
    if _shapes(eval_cut) != _shapes(train_cut):
        raise BranchifyError(
            f"Different tensors reach {name} in train and in eval mode. Choose another split."
        )
    pooled = frozenset(node for node in layout.nodes if layout.strides.get(node, POOLED) == POOLED)
    return Split(
        name,
        eval_cut,
        train_cut,
        _stages(layout, starts, name),
        pooled,
        layout.is_dense,
        layout.gives_features,
    )


def _default_split(layout: Outline, starts: list[int], valid: dict[str, int], skeleton: nn.Module) -> str:
    """The last two stages, or the last of two, or the second half of a network that has no stages.

    An encoder-decoder is split at the last stage of its encoder that leaves the branches half of it.
    """
    if starts and layout.is_dense:
        ample = [start for start in starts if _share_from(start, layout, skeleton) >= LEAST_BRANCHED_SHARE]
        return layout.name_at(max(ample, default=starts[0])) or ""
    if starts:
        return layout.name_at(starts[-2:][0] if len(starts) > 1 else starts[0]) or ""
    return _nearest_the_middle(valid, layout.on_feature_maps())


def middle_of(trace: Trace, last_stage: str) -> list[str]:
    """The split that halves the last stage, if it has layers enough."""
    layout = outline_of(trace)
    layers = [position for position in layout.on_feature_maps() if position >= layout.starts[last_stage]]
    inside = {path: i for path, i in layout.starts.items() if layers and layers[0] < i <= layers[-1]}
    return [_nearest_the_middle(inside, layers)] if inside else []


def module_before(trace: Trace, stage: str, after: str) -> list[str]:
    """The sibling with layers that runs just before a stage, if it starts later than `after`."""
    layout = outline_of(trace)
    last_layer = max(position for position in layout.weighted if position < layout.starts[stage])
    siblings = [path for path in layout.starts if path.rpartition(".")[0] == stage.rpartition(".")[0]]
    return [path for path in siblings if layout.starts[after] < layout.starts[path] <= last_layer][-1:]


def block_starts(trace: Trace, first: str) -> list[str]:
    """The splits from `first` on that cut no block in two, and the one at the last layer on a map, in order.

    A block has a layer of its own among its children. A Sequential, and the model itself, only hold blocks.
    The very last layer is no split, since its branches would all be the same.
    """
    layout = outline_of(trace)
    owners = {facts(layout.nodes[position]).path.rpartition(".")[0] for position in layout.weighted}
    blocks = tuple(
        f"{path}."
        for path in owners
        if path and not isinstance(trace.skeleton.get_submodule(path), nn.Sequential)
    )
    by_next_layer: dict[int, str] = {}
    for path, start in layout.starts.items():
        if layout.starts[first] <= start <= layout.weighted[-2] and not path.startswith(blocks):
            layer = next(position for position in layout.weighted if position >= start)
            if path in enclosing(layout.nodes[layer]) or path == first:
                by_next_layer.setdefault(layer, path)
    last = layout.on_feature_maps()[-1]
    if last < layout.weighted[-1] and (name := layout.name_at(last)):
        by_next_layer = dict(sorted(({last: name} | by_next_layer).items()))
    later = (path for path in by_next_layer.values() if layout.starts[path] > layout.starts[first])
    return list(
        dict.fromkeys([first, *(path for path in later if layout.starts[path] <= _latest_cut(layout))])
    )


def _latest_cut(layout: Outline) -> int:
    """A head that runs on every level of a pyramid belongs in the branches, whole."""
    layers = [(at, layout.nodes[at].target) for at in layout.weighted if layout.nodes[at].op == "call_module"]
    calls = Counter(target for _, target in layers)
    return next((at for at, target in layers if layout.is_dense and calls[target] > 1), len(layout.nodes))


def weights_from(trace: Trace, paths: list[str]) -> dict[str, int]:
    """For each of these splits, the parameters of the layers that run from there on."""
    layout = outline_of(trace)
    layers = {position: module_of(layout.nodes[position], trace.skeleton) for position in layout.weighted}
    sizes = {at: sum(p.numel() for p in layer.parameters()) for at, layer in layers.items() if layer}
    return {path: sum(size for at, size in sizes.items() if at >= layout.starts[path]) for path in paths}


def _nearest_the_middle(starts: dict[str, int], layers: list[int]) -> str:
    """Of the modules that start in the middle half of these layers, an outermost one."""

    def rank(path: str) -> tuple[bool, int, float]:
        before = sum(position < starts[path] for position in layers)
        off_centre = abs(before / len(layers) - 0.5)
        return off_centre > 0.25, path.count("."), off_centre

    return min(starts, key=rank)


def _share_from(start: int, layout: Outline, skeleton: nn.Module) -> float:
    """The smaller of the shares of the weights and of the MACs that lie from a position on."""
    weights, macs, counted = {}, {}, set[nn.Module]()
    for position in layout.weighted:
        node = layout.nodes[position]
        if (layer := module_of(node, skeleton)) is None:
            continue
        # A transposed conv applies its weights once for each position of its input.
        swept = node.all_input_nodes[0] if getattr(layer, "transposed", False) else node
        feature_map = tensors_in(facts(swept).value)[0]
        channels = feature_map.shape[-1 if isinstance(layer, nn.Linear) else 1]
        size = sum(parameter.numel() for parameter in layer.parameters())
        # A detector's head runs on every level of its pyramid.
        weights[position], macs[position] = (
            size * (layer not in counted),
            size * feature_map.numel() // channels,
        )
        counted.add(layer)
    return min(
        sum(n for at, n in cost.items() if at >= start) / sum(cost.values()) for cost in (weights, macs)
    )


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


def _with_same_crossing(*cuts: Cut) -> list[Cut]:
    """A head that runs only in training may read more of the trunk. Both modes then hand that over."""
    trunks = [_by_identity(cut.trunk) for cut in cuts]
    crossing = {
        key for cut, trunk in zip(cuts, trunks, strict=True) for key in trunk if trunk[key] in cut.crossing
    }
    if not all(crossing <= trunk.keys() for trunk in trunks):
        return list(cuts)
    keys = [key for key in trunks[0] if key in crossing]
    return [
        replace(cut, crossing=[trunk[key] for key in keys]) for cut, trunk in zip(cuts, trunks, strict=True)
    ]


def _by_identity(nodes: list[fx.Node]) -> dict[object, fx.Node]:
    """Under keys that hold in both modes: the place, the operation, and how often it has run there."""
    runs: Counter[object] = Counter()
    keyed: dict[object, fx.Node] = {}
    for node in nodes:
        step = facts(node).path, node.target
        runs[step] += 1
        keyed[step, runs[step]] = node
    return keyed


def _shapes(cut: Cut) -> list[object]:
    values = (facts(node).value for node in cut.crossing)
    return [value.shape if isinstance(value, Tensor) else type(value) for value in values]


def _stages(layout: Outline, starts: list[int], split_name: str) -> list[StageNodes]:
    decoder = decoder_starts(layout, max(starts, default=0))
    names = {0: "stem"} | {start: layout.name_at(start) or "" for start in starts + decoder}
    last_on_map = layout.on_feature_maps()[-1]
    if after := [position for position in layout.weighted if position > last_on_map]:
        on_maps = (
            i for i in range(last_on_map, after[0]) if layout.strides.get(layout.nodes[i], POOLED) != POOLED
        )
        names[max(on_maps) + 1] = "classifier"
    cut_at = layout.starts[split_name]
    names[cut_at] = split_name
    stages = []
    for start, stop in pairwise([*sorted(names), len(layout.nodes)]):
        strides = [layout.strides[layout.nodes[i]] for i in layout.on_feature_maps() if start <= i < stop]
        decoder_stride = max(strides, default=None) if decoder and start >= decoder[0] else None
        stages.append(StageNodes(names[start], start < cut_at, layout.nodes[start:stop], decoder_stride))
    return stages
