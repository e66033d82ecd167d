"""What a model's classifiers read. Distances between these features tell known inputs from unknown ones."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

from branchify._utils.checks import InputSize
from branchify.core.answer import Answer, Answering, forward_answer
from branchify.core.classifier import classifier_layers, weighted_layers
from branchify.core.task import Task
from branchify.errors import BranchifyError


def feature_paths(model: nn.Module, size: InputSize) -> tuple[str, ...]:
    """Of the classifiers that every input reaches. An engine has none, and gives its features unasked."""
    first, layers = model.first_pass() if isinstance(model, Answering) else model, []
    with suppress(BranchifyError):  # a model that autograd cannot follow still has its logits
        layers = classifier_layers(first, size) if weighted_layers(first) else []
    return tuple(path for path, module in model.named_modules() if module in layers)


def answer_with_features(model: nn.Module, x: Tensor, task: Task, paths: Sequence[str]) -> Answer:
    with features_read_by(model, paths) as read:
        answer = forward_answer(model, x, task)
    return answer._replace(features=read(x.shape[0])) if paths else answer


@contextmanager
def features_read_by(model: nn.Module, paths: Sequence[str]) -> Iterator[Callable[[int], Tensor | None]]:
    """Gives a function of the batch size: what each layer read on its first call, side by side as (B, D)."""
    layers, thread = {path: model.get_submodule(path) for path in paths}, _thread()
    inputs: dict[str, Tensor] = {}  # by path, since torch.export hands out proxies of a shared layer

    def keep(path: str, _: nn.Module, given: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        if _thread() != thread:  # a server may call one model from several
            return
        rows = (*given, *named.values())[0]
        if path not in inputs or rows.shape[0] > inputs[path].shape[0]:  # a new stack tries two rows first
            inputs[path] = rows

    def read(batch: int) -> Tensor | None:
        rows = [_as_rows(inputs[path], layer, batch) for path, layer in layers.items()]
        return torch.cat(rows, 1).float() if rows else None

    with ExitStack() as hooks:
        for path, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(keep, path), with_kwargs=True))
        yield read


def _thread() -> int:
    return 0 if torch.compiler.is_compiling() else threading.get_ident()


def _as_rows(read: Tensor, layer: nn.Module, batch: int) -> Tensor:
    """A classifier that runs at each position, before the pooling, reads their mean in effect."""
    if not isinstance(layer, nn.Linear):
        return read.flatten(2).mean(2)
    return read if read.ndim == 2 else read.reshape(batch, -1, layer.in_features).mean(1)
