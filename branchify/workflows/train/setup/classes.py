"""Give a trained model the data's classes: keep those that it knows, and fit a layer for the others."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from branchify._utils.checks import InputSize
from branchify.core.classifier import Weighted, classifier_layers, resize_outputs, rows_of
from branchify.core.info import ModelInfo, forget_classes
from branchify.core.running import run_batch
from branchify.core.task import Task
from branchify.data.folders import name_key
from branchify.data.labelled import LabelledData
from branchify.nn.ensemble import Ensemble
from branchify.workflows.class_order import classes_as_numbered
from branchify.workflows.train.setup.outputs import has_outputs_for, output_shape
from branchify.workflows.train.setup.start import Start

_PROBE_ITERATIONS = 100


def with_classes_of(dataset: LabelledData, start: Start, size: InputSize, class_order: str | None) -> Start:
    """Changes the start's model."""
    if not start.is_trained or start.has_new_outputs:
        return start  # built for this data
    model, new = start.model, list(map(name_key, dataset.classes))
    outputs, *_ = output_shape(model, size)
    names: Sequence[str] = ModelInfo.of(model).class_names or ()
    if len(names) != outputs and (outputs, len(names)) != (1, 2):
        names = classes_as_numbered(dataset, class_order) if has_outputs_for(dataset, outputs) else ()
    old = [name_key(str(name)) for name in names]
    if old == new and has_outputs_for(dataset, outputs):
        return start
    old_rows = [rows_of(layer) for layer in classifier_layers(model, size, auxiliary=True)]
    if outputs == 1 and has_outputs_for(dataset, outputs) and set(old) == set(new):
        for tensor in (tensor for rows in old_rows for tensor in rows):
            tensor.neg_()  # the two classes have changed places, so the one logit stands for the other
        return start

    old_places = {name: place for place, name in enumerate(old) if len(old) == outputs and name in new}
    places = [new.index(name) for name in old_places]
    for rows, layer in zip(old_rows, _new_classifiers(model, len(new), size), strict=False):
        for tensor, old_tensor in zip(rows_of(layer), rows, strict=True):
            tensor[places] = old_tensor[list(old_places.values())]
    return replace(start, has_new_outputs=len(places) < len(new))


def _new_classifiers(model: nn.Module, classes: int, size: InputSize) -> list[Weighted]:
    if isinstance(model, Ensemble):
        model.reset_classifier(classes)
        return classifier_layers(model, size, auxiliary=True)
    for layer in (layers := classifier_layers(model, size, auxiliary=True)):
        resize_outputs(layer, classes)
    forget_classes(model)
    ModelInfo.of(model).with_changes(num_classes=classes).attach_to(model)
    return layers


def fit_to_labels(
    model: nn.Module, layers: list[Weighted], batches: Iterable[tuple[Tensor, Tensor]], task: Task
) -> None:
    """Fit new Linear layers to the frozen features, so that they do not start from chance."""
    calls: dict[nn.Module, list[Tensor]] = defaultdict(list)
    features: dict[Weighted, list[Tensor]] = defaultdict(list)
    targets = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda own, x: calls[own].append(x[0])))
        for images, target in batches:
            run_batch(model.eval(), images)
            targets.append(target)
            for layer in layers:  # branches may share one, which then learns from their mean
                features[layer].append(torch.stack(calls.pop(layer)).mean(0))
    for layer, parts in features.items():
        inputs = torch.cat([part.reshape(-1, layer.weight.shape[1]) for part in parts]).float()
        if len(inputs) == sum(map(len, targets)):  # or the layer is applied at every position
            _fit_linear(layer, inputs, partial(task.loss, target=torch.cat(targets).to(inputs.device)))


def _fit_linear(layer: Weighted, inputs: Tensor, loss_of: Callable[[Tensor], Tensor]) -> None:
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
