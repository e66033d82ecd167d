"""Find a network's stages from where its feature maps shrink."""

from dataclasses import dataclass
from math import inf, log2

from torch import Tensor, fx, nn

from branchify.rewrite.analyse.rules.registry import operation_name
from branchify.rewrite.trace.node_facts import facts, module_of, tensors_in

POOLED = inf  # the stride of a tensor that describes the whole image
_PRODUCTS = ("conv2d", "linear", "matmul", "mm", "bmm", "einsum")


@dataclass(frozen=True)
class Outline:
    """The nodes of the eval graph in order, with the places where it can be cut."""

    nodes: list[fx.Node]
    strides: dict[fx.Node, float]  # image pixels from one position of a feature map to the next
    weighted: list[int]  # where the convs and linear layers are
    starts: dict[str, int]  # where each module first runs, outermost first

    def name_at(self, position: int) -> str | None:
        return next((path for path, start in self.starts.items() if start == position), None)

    def on_feature_maps(self) -> list[int]:
        return [i for i in self.weighted if self.strides.get(self.nodes[i], POOLED) != POOLED]


def enclosing(node: fx.Node) -> list[str]:
    """The paths of the modules around a node, outermost first."""
    names = facts(node).path.split(".") if facts(node).path else []
    return [".".join(names[:depth]) for depth in range(1, len(names) + 1)]


def outline(graph: fx.Graph, skeleton: nn.Module) -> Outline:
    nodes = list(graph.nodes)
    strides: dict[fx.Node, float] = {nodes[0]: 1}
    starts: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for path in enclosing(node):
            starts.setdefault(path, position)
        sources = [source for source in node.all_input_nodes if source in strides]
        if sources and tensors_in(facts(node).value):
            finest = min(sources, key=strides.__getitem__)
            strides[node] = strides[finest] * _shrinkage(node, finest, module_of(node, skeleton))
    weighted = [position for position, node in enumerate(nodes) if _is_weighted(node, skeleton)]
    return Outline(nodes, strides, weighted, starts)


def _is_weighted(node: fx.Node, skeleton: nn.Module) -> bool:
    module = module_of(node, skeleton)
    if module is None:
        return node.op.startswith("call") and operation_name(node) in _PRODUCTS
    return not isinstance(module, nn.LayerNorm) and any(p.ndim > 1 for p in module.parameters())


def _shrinkage(node: fx.Node, source: fx.Node, module: nn.Module | None) -> float:
    before, after = facts(source).value, facts(node).value
    if not isinstance(before, Tensor) or not isinstance(after, Tensor):
        return 1
    if after.ndim <= 2:
        return POOLED
    if before.ndim != 4 or after.ndim != 4:
        return 1
    stride = _largest(getattr(module, "stride", None))
    name = operation_name(node) if module is None else type(module).__name__.lower()
    # Strides are trusted over shapes, because the maps of a small image stop shrinking at 1x1.
    is_global = name in ("mean", "sum", "amax") or name.startswith("adaptive")
    covers_map = before.shape[2] > (3 if stride > 1 else 1) or stride == 1 < _unpadded_kernel(module)
    if after.shape[2:] == (1, 1) and before.shape[1] == after.shape[1] and is_global:
        return POOLED
    if after.shape[2:] == (1, 1) and covers_map and name != "permute":
        return POOLED
    if hasattr(module, "stride"):
        return stride
    if before.shape[1] != after.shape[1] or name in ("permute", "transpose", "pad") or "pad" in name:
        return 1
    return float(2 ** round(log2(before.shape[2] / after.shape[2])))


def _largest(value: object) -> int:
    return max(value) if isinstance(value, tuple | list) else value if isinstance(value, int) else 1


def _unpadded_kernel(module: nn.Module | None) -> int:
    return _largest(module.kernel_size) if isinstance(module, nn.Conv2d) and module.padding == (0, 0) else 1


def stage_starts(layout: Outline, skeleton: nn.Module) -> list[int]:
    """The position at which each stage after the first begins."""
    reductions: list[int] = []
    coarsest = 0.0
    for position in layout.on_feature_maps():
        node = layout.nodes[position]
        # A dilated stage stands in for a strided one.
        dilation = _largest(getattr(module_of(node, skeleton), "dilation", 1))
        if (level := layout.strides[node] * dilation) > coarsest:
            coarsest = level
            reductions.append(
                position if dilation > 1 else _first_at_its_stride(layout, position, reductions)
            )
    bounds = [*reductions, len(layout.nodes)]
    starts = (_block_boundary(layout, *bounds[i - 1 : i + 2]) for i in range(1, len(reductions)))
    return sorted({start for start in starts if start is not None and start > layout.weighted[0]})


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
