"""Choose which layers take a branch's groups, and which stay dense so that the groups mix."""

from dataclasses import dataclass

from timm.layers import CondConv2d
from torch import fx, nn

from branchify.rewrite.analyse.channels import Channels
from branchify.rewrite.analyse.rules.registry import Connection
from branchify.rewrite.analyse.split import Split, StageNodes
from branchify.rewrite.analyse.widths import size_of, spaces_in
from branchify.rewrite.solve.scheme import Grouped
from branchify.rewrite.trace.classifier import output_nodes

# Below this share of a stage's dense weights, grouping its kxk convs alone would change next to nothing.
LEAST_SPATIAL_SHARE = 0.15
# Groups buy width. On a decoder's finer maps, width is what fills the memory and takes the time.
FINEST_GROUPED_STRIDE = 8


@dataclass(frozen=True)
class Grouping:
    grouped: list[str]
    mixers: list[str]  # kxk convs left dense because nothing else in their stage mixes the groups


def choose_grouped(
    split: Split, channels: Channels, skeleton: nn.Module, *, shared: bool, pointwise: bool
) -> Grouping:
    """For the trunk or for the branches. Without `pointwise`, only kxk convs are grouped."""
    grouped: list[fx.Node] = []
    mixers: list[fx.Node] = []
    stages = [stage for stage in split.stages if stage.shared == shared]
    heads = _output_layers(split, channels)
    just_mixed = False
    for stage in stages:
        if stage.decoder_stride and stage.decoder_stride < FINEST_GROUPED_STRIDE:
            continue
        dense = _dense_layers(stage, split, channels)
        able = {n: link for n, link in dense.items() if n not in heads and _has_grouped_form(n, skeleton)}
        chosen = [node for node, link in able.items() if link.kernel > 1 and (link.overlaps or not pointwise)]
        if pointwise and _weights(able, chosen) < LEAST_SPATIAL_SHARE * _weights(dense, list(dense)):
            chosen = _alternate(stage, dense, able, split.pooled)
        # A stage of one conv leans on the stage before it, or no such network would have groups at all.
        if chosen and len(chosen) == len(dense) and not (len(dense) == 1 and just_mixed):
            mixers.append(chosen.pop(0))
        just_mixed = bool(dense) and not chosen
        grouped += chosen
    return Grouping(*(list(dict.fromkeys(str(node.target) for node in nodes)) for nodes in (grouped, mixers)))


def restricted(grouping: Grouping, kinds: Grouped, channels: Channels) -> Grouping:
    if kinds == "none":
        return Grouping([], [])
    links = {path: channels.layers[path].connection for path in grouping.grouped}
    kept = [path for path, link in links.items() if kinds == "all" or (link and link.kernel > 1)]
    return Grouping(kept, grouping.mixers)


def _output_layers(split: Split, channels: Channels) -> set[fx.Node]:
    """The last layer, and all that make an output's channels: each score must see every feature."""
    layers = [node for node in split.eval_cut.tail if node in channels.macs]
    returned = set(spaces_in([channels.values[node] for node in output_nodes(layers[-1].graph)]))
    return {layers[-1], *(node for node in layers if returned.intersection(spaces_in(channels.values[node])))}


def _dense_layers(stage: StageNodes, split: Split, channels: Channels) -> dict[fx.Node, Connection]:
    """Gates and classifiers are left out: they see one vector an image, and mix no feature maps."""
    layers = ((node, channels.ops[node].layer) for node in stage.nodes if node in channels.ops)
    return {
        node: layer.connection
        for node, layer in layers
        if layer and layer.connection and layer.connection.groups == 1 and node not in split.pooled
        if min(size_of(layer.connection.inputs), size_of(layer.connection.outputs)) > 1
    }


def _has_grouped_form(node: fx.Node, skeleton: nn.Module) -> bool:
    module = skeleton.get_submodule(str(node.target))
    # A Linear subclass may do more than a GroupedLinear would in its place.
    return isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d | CondConv2d) or type(module) is nn.Linear


def _weights(links: dict[fx.Node, Connection], nodes: list[fx.Node]) -> int:
    return sum(size_of(links[n].inputs) * size_of(links[n].outputs) * links[n].kernel for n in nodes)


def _alternate(
    stage: StageNodes,
    dense: dict[fx.Node, Connection],
    able: dict[fx.Node, Connection],
    pooled: frozenset[fx.Node],
) -> list[fx.Node]:
    """Group each layer whose input is mixed: an inverted block's expansion, but not its projection."""
    chosen = []
    # Of the paths that meet in a node, the one through the most layers decides whether it is mixed.
    state: dict[fx.Node, tuple[int, bool]] = {}
    for node in stage.nodes:
        depth, unmixed = max((state[n] for n in node.all_input_nodes if n in state), default=(0, False))
        if node in dense:
            depth, unmixed = depth + 1, node in able and not unmixed
            chosen += [node] * unmixed
        if node not in pooled:
            state[node] = depth, unmixed
    return chosen
