"""The cost of a run of nodes as a function of its widths and groups."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod

from torch import fx, nn

from branchify.nn.plan import Cost
from branchify.rewrite.analyse.channels import Channels
from branchify.rewrite.analyse.rules.registry import Dims
from branchify.rewrite.analyse.widths import Sizes, size_of
from branchify.rewrite.trace.graphs import BATCH
from branchify.rewrite.trace.node_facts import facts, tensors_in


@dataclass(frozen=True)
class Choice:
    """The sizes of the trunk's or one branch's spaces, and the groups given to layers that were dense."""

    sizes: Sizes = field(default_factory=dict)
    groups: Mapping[str, int] = field(default_factory=dict)
    starts: Sizes = field(default_factory=dict)  # the first channel of its part of a divided shortcut


@dataclass(frozen=True)
class Term:
    """A product of lengths. It is divided by the groups that `layer` is given."""

    factors: Dims
    layer: str | None = None

    def value(self, choice: Choice) -> int:
        groups = choice.groups.get(self.layer, 1) if self.layer else 1
        return prod(size_of(dim, choice.sizes) for dim in self.factors) // groups


@dataclass(frozen=True)
class CostModel:
    params: list[Term]
    batch_macs: list[Term]
    batch_activations: list[Term]

    def cost(self, choice: Choice) -> Cost:
        params, macs, activations = (
            sum(term.value(choice) for term in terms)
            for terms in (self.params, self.batch_macs, self.batch_activations)
        )
        return Cost(params, macs // BATCH, activations // BATCH)


def cost_model(
    nodes: list[fx.Node], channels: Channels, skeleton: nn.Module, train_nodes: Iterable[fx.Node] = ()
) -> CostModel:
    """MACs are those of eval mode. Parameters count once, in whichever mode they are used."""
    params: dict[str, Term] = {}
    for node in (*nodes, *train_nodes):
        path = str(node.target)
        if node.op == "get_attr" and isinstance(facts(node).value, nn.Parameter):
            params.setdefault(path, Term(channels.tensors[path]))
        elif node.op == "call_module":
            layer = channels.layers.get(path)
            for name, parameter in skeleton.get_submodule(path).named_parameters():
                dims = layer.tensors[name] if layer else tuple(parameter.shape)
                params[f"{path}.{name}"] = Term(dims, path if name == "weight" else None)
    weighted = [node for node in nodes if node in channels.macs]
    return CostModel(
        list(params.values()),
        [
            Term(channels.macs[node], str(node.target) if node.op == "call_module" else None)
            for node in weighted
        ],
        [Term(_output_dims(node, channels)) for node in weighted],
    )


def _output_dims(node: fx.Node, channels: Channels) -> Dims:
    dims: Dims = (
        channels.values[node] if node in channels.ops else (tensors_in(facts(node).value)[0].numel(),)
    )
    return dims
