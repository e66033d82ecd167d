"""Find a network's stages from where its feature maps shrink and grow."""

import re
from dataclasses import dataclass
from itertools import pairwise
from math import inf, log2, prod

from torch import Tensor, fx, nn

from branchify._utils.introspect import spatial_rank
from branchify.rewrite.analyse.rules.registry import operation_name
from branchify.rewrite.trace.classifier import returned
from branchify.rewrite.trace.node_facts import facts, module_of, tensors_in

POOLED = inf  # the stride of a tensor that describes the whole image
_PRODUCTS = ("conv1d", "conv2d", "conv3d", "linear", "matmul", "mm", "bmm", "einsum")


@dataclass(frozen=True)
class Outline:
    """The nodes of the eval graph in order, with the places where it can be cut."""

    nodes: list[fx.Node]
    strides: dict[fx.Node, float]  # image pixels from one position of a feature map to the next
    weighted: list[int]  # where the convs and linear layers are
    starts: dict[str, int]  # where each module first runs, outermost first
    is_dense: bool  # whether it predicts for each pixel
    gives_features: bool  # whether it ends in features, and predicts nothing

    def name_at(self, position: int) -> str | None:
        return next((path for path, start in self.starts.items() if start == position), None)

    def on_feature_maps(self) -> list[int]:
        return [i for i in self.weighted if self.strides.get(self.nodes[i], POOLED) != POOLED]


def enclosing(node: fx.Node) -> list[str]:
    """The paths of the modules around a node, outermost first."""
    names = facts(node).path.split(".") if facts(node).path else []
    return [".".join(names[:depth]) for depth in range(1, len(names) + 1)]


def outline(graph: fx.Graph, skeleton: nn.Module, gives_features: bool = False) -> Outline:
    nodes = list(graph.nodes)
    strides: dict[fx.Node, float] = {nodes[0]: 1}
    starts: dict[str, int] = {}
    rank = spatial_rank(skeleton)
    is_dense = not gives_features and any(
        prod(output.shape[2:]) > 1 for output in tensors_in(returned(graph))
    )
    weighted = [position for position, node in enumerate(nodes) if _is_weighted(node, skeleton)]
    first_conv = next((nodes[i] for i in weighted if _makes_a_map(nodes[i], skeleton, rank)), None)
    for position, node in enumerate(nodes):
        for path in enclosing(node):
            starts.setdefault(path, position)
        sources = [source for source in node.all_input_nodes if source in strides]
        if sources and tensors_in(facts(node).value):
            finest = min(sources, key=strides.__getitem__)
            module = module_of(node, skeleton)
            # A front end, such as a spectrogram, may flatten the input on its way to the first map.
            before = 1 if node is first_conv and strides[finest] == POOLED else strides[finest]
            strides[node] = before * _shrinkage(node, finest, module, rank, is_dense)
    return Outline(nodes, strides, weighted, starts, is_dense, gives_features)


def _makes_a_map(node: fx.Node, skeleton: nn.Module, rank: int) -> bool:
    module = module_of(node, skeleton)
    is_conv = isinstance(module, nn.modules.conv._ConvNd) and len(module.kernel_size) == rank
    return is_conv and any(prod(output.shape[2:]) > 1 for output in tensors_in(facts(node).value))


def _is_weighted(node: fx.Node, skeleton: nn.Module) -> bool:
    module = module_of(node, skeleton)
    if module is None:
        return node.op.startswith("call") and operation_name(node) in _PRODUCTS
    return not isinstance(module, nn.LayerNorm) and any(p.ndim > 1 for p in module.parameters())


def _shrinkage(node: fx.Node, source: fx.Node, module: nn.Module | None, rank: int, is_dense: bool) -> float:
    before, after = facts(source).value, facts(node).value
    if not isinstance(before, Tensor) or not isinstance(after, Tensor):
        return 1
    if after.ndim <= 2:
        return POOLED
    if not before.ndim == after.ndim == rank + 2:
        return 1
    name = operation_name(node) if module is None else type(module).__name__.lower()
    # A video's frames shrink at other places than its pictures do. The pictures' height decides.
    height = max(rank, 2)
    stride = _largest(getattr(module, "stride", None))
    keeps_channels, is_one_position = before.shape[1] == after.shape[1], prod(after.shape[2:]) == 1

    is_global = name in ("mean", "sum", "amax") or name.startswith("adaptive")
    # The few cells of a pooling pyramid describe the whole image too.
    if is_global and keeps_channels and (is_one_position or (is_dense and name.startswith("adaptive"))):
        return POOLED
    covers_map = before.shape[height] > (3 if stride > 1 else 1) or stride == 1 < _unpadded_kernel(module)
    if is_one_position and covers_map and name != "permute":
        return POOLED
    if getattr(module, "transposed", False) or re.search("unpool|pixel_?shuffle|conv_transpose", name):
        return _nearest_power_of_two(before.shape[height] / after.shape[height])
    # Strides are trusted over shapes, because the maps of a small image stop shrinking at 1x1.
    if hasattr(module, "stride"):
        return stride
    if not keeps_channels or name in ("permute", "transpose") or "pad" in name:
        return 1
    return _nearest_power_of_two(before.shape[height] / after.shape[height])


def _nearest_power_of_two(ratio: float) -> float:
    return float(2 ** round(log2(ratio)))


def _largest(value: object) -> int:
    """Of a stride, kernel or dilation, over a picture's two axes."""
    return max(value[-2:]) if isinstance(value, tuple | list) else value if isinstance(value, int) else 1


def _unpadded_kernel(module: nn.Module | None) -> int:
    is_unpadded = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and not any(module.padding)
    return _largest(getattr(module, "kernel_size", 1)) if is_unpadded else 1


def stage_starts(layout: Outline, skeleton: nn.Module) -> list[int]:
    """The position at which each stage after the first begins, as far as the maps shrink."""
    reductions: list[int] = []
    coarsest = 0.0
    for position in layout.on_feature_maps():
        node = layout.nodes[position]
        # A dilated stage stands in for a strided one. The far larger dilations of an atrous pyramid do not.
        dilation = _largest(getattr(module_of(node, skeleton), "dilation", 1))
        level = layout.strides[node] * dilation
        if level > coarsest and not (layout.is_dense and dilation > 1 and level > 2 * coarsest > 0):
            coarsest = level
            reductions.append(
                position if dilation > 1 else _first_at_its_stride(layout, position, reductions)
            )
    bounds = [*reductions, len(layout.nodes)]
    starts = (_block_boundary(layout, *bounds[i - 1 : i + 2]) for i in range(1, len(reductions)))
    return sorted({start for start in starts if start is not None and start > layout.weighted[0]})


def decoder_starts(layout: Outline, after: int) -> list[int]:
    """The stages after the encoder's last: one where the encoder ends, and one at each new resolution."""
    if not layout.is_dense:
        return []
    layers = [layout.nodes[position] for position in layout.on_feature_maps() if position >= after]
    encoder = enclosing(layout.nodes[layout.weighted[0]])[:1]
    starts = []
    for previous, layer in pairwise(layers):
        leaves_encoder = enclosing(previous)[:1] == encoder != enclosing(layer)[:1]
        entered = [path for path in enclosing(layer) if path not in enclosing(previous)]
        if entered and (leaves_encoder or layout.strides[layer] != layout.strides[previous]):
            starts.append(layout.starts[entered[0]])
    return sorted({start for start in starts if start > after})


def _first_at_its_stride(layout: Outline, position: int, earlier: list[int]) -> int:
    stride = layout.strides[layout.nodes[position]]
    candidates = range(earlier[-1] + 1 if earlier else 0, position + 1)
    return next(i for i in candidates if layout.strides.get(layout.nodes[i]) == stride)


def _block_boundary(layout: Outline, previous: int, reduction: int, following: int) -> int | None:
    """The start of the largest module with this reduction alone, or its end if no layer follows in it."""
    first = last = reduction
    for path in enclosing(layout.nodes[reduction]):
        first = last = reduction
        while path in enclosing(layout.nodes[first - 1]):
            first -= 1
        while path in enclosing(layout.nodes[last + 1]):
            last += 1
        if previous < first and last < following:
            break
    start = first if any(reduction <= position <= last for position in layout.weighted) else last + 1
    return min((position for position in layout.starts.values() if position >= start), default=None)
