"""The layers that give a network's answer: find them, read their rows, and resize them for other classes."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils import _pytree as pytree

from branchify._utils.checks import InputSize
from branchify._utils.dry_run import RunFailed, dry_run
from branchify._utils.introspect import format_size
from branchify.core.answer import forward_answer
from branchify.core.running import AS_GIVEN
from branchify.errors import BranchifyError

Weighted = nn.Linear | nn.modules.conv._ConvNd


def classifier_layers(model: nn.Module, size: InputSize, *, auxiliary: bool = False) -> list[Weighted]:
    """The Linears and convs whose outputs are the classes: in an ensemble each branch's, or the one shared.

    `auxiliary` adds those that answer the same question in a further output, or only in train mode.
    """
    try:
        paths = dry_run(model, size, partial(_classifier_paths, auxiliary=auxiliary))
    except RunFailed as failure:
        raise BranchifyError(
            f"The model does not run at input size {format_size(size)}: {failure}. Pass another input_size."
        ) from failure
    return [layer for path, layer in weighted_layers(model).items() if path in paths]


def weighted_layers(model: nn.Module) -> dict[str, Weighted]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, Weighted)}


def rows_of(layer: Weighted) -> list[Tensor]:
    """Views of the weight and the bias, with an output on each index of the first axis."""
    weight = layer.weight.movedim(_output_axis(layer), 0)
    return [tensor.detach() for tensor in (weight, layer.bias) if tensor is not None]


def resize_outputs(layer: Weighted, count: int) -> None:
    """In place, with new weights."""
    shape = list(layer.weight.shape)
    shape[_output_axis(layer)] = count
    layer.weight = nn.Parameter(layer.weight.new_empty(shape))
    if layer.bias is not None:
        layer.bias = nn.Parameter(layer.bias.new_empty(count))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", count)
    layer.reset_parameters()


def other_class_counts(model: nn.Module, saved: Mapping[str, Tensor]) -> dict[Weighted, int]:
    """The layers that have other outputs among the saved weights, if no layer reads other inputs there."""
    counts = {}
    for path, layer in weighted_layers(model).items():
        theirs = saved.get(f"{path}.weight".lstrip("."))
        if theirs is None or nn.parameter.is_lazy(layer.weight) or theirs.shape == layer.weight.shape:
            continue
        if theirs.ndim != layer.weight.ndim:
            return {}
        counts[layer], *inputs = theirs.movedim(_output_axis(layer), 0).shape
        if inputs != list(rows_of(layer)[0].shape[1:]):
            return {}
    return counts


def _output_axis(layer: Weighted) -> int:
    return 1 if getattr(layer, "transposed", False) else 0


def _classifier_paths(copy: nn.Module, image: Tensor, auxiliary: bool) -> set[str]:
    """The order of the calls would not tell: an auxiliary head may run last, and two layers may be summed."""
    layers, made_by = weighted_layers(copy), {}
    for path, layer in layers.items():
        layer.register_forward_hook(lambda _, __, out, path=path: made_by.update({out.grad_fn: path}))
    with torch.enable_grad():
        images = torch.cat([image, image]).requires_grad_()
        logits = forward_answer(copy, images.clone(), AS_GIVEN).member_logits
        others = pytree.tree_leaves(copy.train()(images.clone())) if auxiliary else []
    nearest = _nearest(made_by, (each.grad_fn for each in (logits, *others) if isinstance(each, Tensor)))
    return {path for path in nearest if len(rows_of(layers[path])[0]) == logits.shape[2]}


def _nearest(made_by: Mapping[Node, str], outputs: Iterable[Node | None]) -> set[str]:
    pending = {node for node in outputs if node is not None}
    seen = set(pending)
    while pending:
        if (node := pending.pop()) not in made_by:
            sources = {source for source, _ in node.next_functions if source is not None} - seen
            pending |= sources
            seen |= sources
    return {made_by[node] for node in seen if node in made_by}
