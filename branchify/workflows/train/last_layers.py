"""The layers that give a network's answer: find them, resize them for new classes, and fit them."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from branchify._utils.checks import InputSize
from branchify._utils.dry_run import RunFailed, dry_run
from branchify._utils.introspect import format_size
from branchify.core.running import answer_to
from branchify.core.task import Task
from branchify.data.folders import name_key
from branchify.errors import BranchifyError
from branchify.nn.ensemble import Ensemble

Weighted = nn.Linear | nn.modules.conv._ConvNd
_PROBE_ITERATIONS = 100


def last_layers(network: nn.Module, size: InputSize) -> list[Weighted]:
    """The Linear or conv that runs last: one for a plain network, and one for each branch of an ensemble."""
    is_ensemble = isinstance(network, Ensemble)
    parts = [f"branches.{index}." for index in range(len(network.branches))] if is_ensemble else [""]  # type: ignore[arg-type]
    try:
        order = dry_run(network, size, _weighted_layers_in_order)
    except RunFailed as failure:
        raise BranchifyError(
            f"The model does not run at input size {format_size(size)}: {failure}."
        ) from failure
    last = (next((path for path in reversed(order) if path.startswith(part)), None) for part in parts)
    return [cast(Weighted, network.get_submodule(path)) for path in last if path is not None]


def _weighted_layers_in_order(copy: nn.Module, image: Tensor) -> list[str]:
    order: list[str] = []
    for path, layer in copy.named_modules():
        if isinstance(layer, Weighted):
            layer.register_forward_hook(lambda *_, path=path: order.append(path))
    copy(image)
    return order


def resize_outputs(layer: Weighted, count: int) -> None:
    """In place, with new weights."""
    shape = list(layer.weight.shape)
    shape[1 if getattr(layer, "transposed", False) else 0] = count
    layer.weight = nn.Parameter(layer.weight.new_empty(shape))
    if layer.bias is not None:
        layer.bias = nn.Parameter(layer.bias.new_empty(count))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", count)
    layer.reset_parameters()


def rows_of(layer: Weighted) -> list[Tensor]:
    """Views of the weight and the bias, with an output on each index of the first axis."""
    weight = layer.weight.transpose(0, 1) if getattr(layer, "transposed", False) else layer.weight
    return [tensor.detach() for tensor in (weight, layer.bias) if tensor is not None]


def keep_known_classes(
    old_rows: list[Tensor], old_names: Sequence[str], layer: Weighted, names: Sequence[str]
) -> None:
    """Give each class that the old layer knew its old weights, wherever it now stands."""
    old_index = {name_key(name): index for index, name in enumerate(old_names)}
    for index, name in enumerate(names):
        if name_key(name) in old_index:
            for new, old in zip(rows_of(layer), old_rows, strict=True):
                new[index] = old[old_index[name_key(name)]]


def fit_to_labels(
    network: nn.Module, layers: list[Weighted], batches: Iterable[tuple[Tensor, Tensor]], task: Task
) -> None:
    """Fit new Linear layers to the frozen features, so that they do not start from chance."""
    features: dict[Weighted, list[Tensor]] = {layer: [] for layer in layers}
    hooks = [layer.register_forward_pre_hook(lambda own, x: features[own].append(x[0])) for layer in layers]
    targets = []
    try:
        for inputs, target in batches:
            answer_to(network.eval(), inputs)
            targets.append(target)
    finally:
        for hook in hooks:
            hook.remove()
    for layer, parts in features.items():
        inputs = torch.cat([part.reshape(-1, layer.weight.shape[1]) for part in parts]).float()
        if len(inputs) == sum(map(len, targets)):  # or the layer is applied at every position
            _fit_linear(layer, inputs, partial(task.loss, target=torch.cat(targets).to(inputs.device)))


def _fit_linear(layer: Weighted, inputs: Tensor, loss_of: "partial[Tensor]") -> None:
    """With a ridge that does not depend on the features' scale, and fades as the images grow in number."""
    centre = inputs.mean(0) if layer.bias is not None else torch.zeros_like(inputs[0])
    spread = (inputs - centre).square().mean().sqrt().clamp_min(1e-6)
    scaled = (inputs - centre) / spread
    weight, bias = (
        scaled.new_zeros(shape).requires_grad_() for shape in (layer.weight.shape, len(layer.weight))
    )
    ridge = scaled.shape[1] / 25 / len(scaled)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=_PROBE_ITERATIONS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        logits = nn.functional.linear(scaled, weight, None if layer.bias is None else bias)
        loss = loss_of(logits) + ridge * weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(objective)
    with torch.no_grad():
        layer.weight.copy_(weight / spread)
        if layer.bias is not None:
            layer.bias.copy_(bias - weight @ centre / spread)
