"""Start each branch from its own selection of the source's channels."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import prod, sqrt

import torch
from torch import Tensor, fx, nn

from branchify._utils.introspect import is_intercepted, tensors_of
from branchify.rewrite.analyse.channels import Channels
from branchify.rewrite.analyse.rules.registry import Dims
from branchify.rewrite.analyse.split import Split
from branchify.rewrite.analyse.widths import Dim, Sizes, Space, runs, size_of
from branchify.rewrite.build.initialise import FreshWeights
from branchify.rewrite.solve.cost_model import Choice

# Relative to a weight's spread. Two copies of one channel would otherwise stay equal for ever.
_NOISE = 0.1

_DEALING = 6  # how strongly a fitted branch shuns the channels that others have

Selection = dict[Space, Tensor]


class Inheritance:
    """Channels are drawn by importance, and less often once another branch has them.

    A fit gives the importance that it `measured`, and rescales the layers before norms itself.
    """

    def __init__(
        self,
        source: nn.Module,
        channels: Channels,
        split: Split,
        fresh: FreshWeights,
        measured: dict[Space, Tensor] | None = None,
    ) -> None:
        self.source, self.channels, self.fresh = source, channels, fresh
        self.dims: dict[str, Dims] = dict(channels.tensors)
        for path, layer in channels.layers.items():
            self.dims |= {f"{path}.{name}": dims for name, dims in layer.tensors.items()}
        self.feeds = dict(_layers_before_norms(source, channels, split)) if measured is None else {}
        self.importance = self._importance(split) | (measured or {})
        # Fitted branches are to hold all the channels between them, and inherited ones to stand alone.
        self.dealing = 1 if measured is None else _DEALING
        self.uses: dict[Space, Tensor] = defaultdict(lambda: torch.zeros(()))

    def _importance(self, split: Split) -> dict[Space, Tensor]:
        """How much the layers that read a channel weigh it, and the scales that norms give it."""
        totals: dict[Space, Tensor] = {}
        for path in dict.fromkeys(
            str(node.target) for node in split.eval_cut.tail if node.op == "call_module"
        ):
            weight = getattr(self.source.get_submodule(path), "weight", None)
            dims = self.dims.get(f"{path}.weight")
            if not dims or not isinstance(weight, Tensor) or weight.is_meta:
                continue
            axis = min(1, len(dims) - 1)
            values = weight.detach().float().cpu().reshape(tuple(map(size_of, dims)))
            energy = values.movedim(axis, 0).reshape(size_of(dims[axis]), -1).square().mean(1)
            for space, positions in layout(dims[axis]):
                share = (energy / energy.mean().clamp(min=1e-30))[positions].mean(1).nan_to_num()
                totals[space] = totals.get(space, 0) + share
        return totals

    def branches(self, choices: Sequence[Choice], trunk: Choice) -> list["InheritedWeights"]:
        """Those with the fewest groups choose first, since they copy a channel best."""
        order = sorted(range(len(choices)), key=lambda index: sum(choices[index].groups.values()))
        drawn = {index: self._branch(choices[index], trunk) for index in order}
        return [drawn[index] for index in range(len(choices))]

    def _branch(self, choice: Choice, trunk: Choice) -> "InheritedWeights":
        selection: Selection = {}
        for space, size in choice.sizes.items():
            if space in trunk.sizes or space in choice.starts:  # the trunk keeps its first channels
                selection[space] = (choice.starts.get(space, 0) + torch.arange(size)) % space.size
            else:
                selection[space] = self._select(space, size)
        return InheritedWeights(self, selection, choice.sizes)

    def _select(self, space: Space, size: int) -> Tensor:
        importance = self.importance.get(space, torch.ones(space.size)) + 1e-12
        copies, rest = divmod(size, space.size)
        counts = torch.full((space.size,), copies)
        if rest:
            odds = (importance / (1 + self.uses[space]) ** self.dealing).square()
            counts[torch.multinomial(odds.clamp_min(1e-30), rest)] += 1
        self.uses[space] = self.uses[space] + counts
        return torch.cat([(counts > copy).nonzero()[:, 0] for copy in range(copies + 1)])


class InheritedWeights:
    """One branch's tensors. A layer is drawn before the norm that follows it."""

    def __init__(self, inheritance: Inheritance, selection: Selection, sizes: Sizes) -> None:
        self.inheritance, self.selection, self.sizes = inheritance, selection, sizes
        self.gains: dict[str, float] = {}  # by the path of each rescaled layer, and of its norm

    def draw(self, path: str, old: Tensor, shape: tuple[int, ...], groups: int) -> Tensor:
        if old.is_meta:
            return old.new_empty(shape)
        owner, _, name = path.rpartition(".")
        values = old.detach().to("cpu", copy=True)
        for axis, dim in enumerate(self.inheritance.dims.get(path, ())):
            values = values.index_select(axis, self._indices(dim))
        layer = self.inheritance.channels.layers.get(owner)
        if name == "weight" and layer and layer.connection:
            values = _diagonal_blocks(values, shape, size_of(layer.connection.outputs, self.sizes)).float()
            return self._rescaled(owner, values, old, groups)
        if owner not in self.gains:
            return values
        gain = self.gains[owner]
        if name == "running_var":
            # The norm divides by the root of variance + eps, so that sum is what must follow the gain.
            eps: float = vars(self.inheritance.source.get_submodule(owner))["eps"]
            return (gain**2 * (values + eps) - eps).clamp(min=0)
        follows_gain = name == "running_mean" or (name == "bias" and owner in self.inheritance.feeds)
        return values * gain if follows_gain else values

    def kept_channels(self, path: str) -> tuple[Tensor, Tensor] | None:
        """Which of the source's inputs and outputs a conv or linear layer has. None for any other module."""
        layer = self.inheritance.channels.layers.get(path)
        link = layer and layer.connection
        return (self._indices(link.inputs), self._indices(link.outputs)) if link else None

    def _indices(self, dim: Dim) -> Tensor:
        parts = []
        for space, positions in layout(dim):
            chosen = positions[self.selection.get(space, slice(None))]
            parts.append((chosen if space.interleaved else chosen.T).flatten())
        return torch.cat(parts)

    def _rescaled(self, path: str, weight: Tensor, old: Tensor, groups: int) -> Tensor:
        if len(weight) > len(old):
            weight = weight + _NOISE * _spread(weight) * torch.randn_like(weight)
        # With fewer inputs, keep the size of the output.
        weight = weight * sqrt(prod(old.shape[1:]) / prod(weight.shape[1:]))
        if (norm := self.inheritance.feeds.get(path)) and _spread(weight):
            # A norm hides the weight's scale from the output, but large weights learn slowly.
            fresh = self.inheritance.fresh.draw(f"{path}.weight", old, tuple(weight.shape), groups)
            self.gains[path] = self.gains[norm] = _spread(fresh) / _spread(weight) or 1
            weight = weight * self.gains[path]
        return weight


def _spread(tensor: Tensor) -> float:
    return tensor.float().square().mean().sqrt().item()


def layout(dim: Dim) -> Iterator[tuple[Space, Tensor]]:
    """Each run's space, with where its channels lie on the source's axis: (channels, repeats)."""
    start = 0
    for space, count in runs(dim):
        positions = torch.arange(start, start + space.size * count)
        yield space, positions.view(-1, count) if space.interleaved else positions.view(count, -1).T
        start += len(positions)


def _diagonal_blocks(weight: Tensor, shape: tuple[int, ...], outputs: int) -> Tensor:
    """The connections of a dense layer that remain once it has groups."""
    per_group, rows = shape[1], torch.arange(len(weight))
    groups = weight.shape[1] // per_group
    if groups == 1:
        return weight
    blocks: Tensor = weight.unflatten(1, (groups, per_group))
    return blocks[rows, rows % outputs // (outputs // groups)]


def _layers_before_norms(source: nn.Module, channels: Channels, split: Split) -> Iterator[tuple[str, str]]:
    """Each layer and BatchNorm that only ever meet each other, so that the norm can undo a gain."""
    nodes = [node for cut in split.cuts for node in cut.tail]
    readers: dict[str, set[str | None]] = defaultdict(set)
    feeders: dict[str, set[str | None]] = defaultdict(set)
    for node in nodes:
        if path := _called(node):
            readers[path].update(map(_called, node.users))
            feeders[path].update(map(_called, node.all_input_nodes))
    read_directly = {str(node.target).rpartition(".")[0] for node in nodes if node.op == "get_attr"}
    owners = Counter(id(tensor) for _, tensor in tensors_of(source))

    def is_private(path: str) -> bool:
        module = source.get_submodule(path)
        is_tied = any(owners[id(tensor)] > 1 for _, tensor in tensors_of(module))
        is_seen_elsewhere = is_tied or path in read_directly or is_intercepted(module)
        return path in channels.layers and not is_seen_elsewhere

    for layer, (norm, *others) in ((path, found) for path, found in readers.items() if found):
        if others or norm is None or feeders[norm] != {layer} or not (is_private(layer) and is_private(norm)):
            continue
        # Subclasses may rescale for themselves.
        is_plain = type(source.get_submodule(layer)) in (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
        if is_plain and isinstance(source.get_submodule(norm), nn.modules.batchnorm._BatchNorm):
            yield layer, norm


def _called(node: fx.Node) -> str | None:
    return str(node.target) if node.op == "call_module" else None
