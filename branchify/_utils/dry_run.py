"""Run a copy of a model on one blank image, without weights where the model allows it."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from branchify._utils.introspect import eager_copy, first_weight
from branchify._utils.meta_kernels import FastMeta
from branchify._utils.randomness import OwnRandomness
from branchify.errors import summarise

T = TypeVar("T")


class RunFailed(Exception):
    """The message names the module that raised, and what it raised."""


class CallStack:
    """Keeps track of which of a model's modules is running."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = [""]
        for path, module in model.named_modules():
            # TorchScript takes no hooks.
            if isinstance(module, torch.jit.ScriptModule) or getattr(module, "runs_only_for_hooks", False):
                continue
            module.register_forward_pre_hook(lambda *_, path=path: self._paths.append(path))
            module.register_forward_hook(self._leave)

    def _leave(self, *_: object) -> None:
        self._paths.pop()

    @property
    def current(self) -> str:
        return self._paths[-1]


def dry_run(model: nn.Module, input_size: tuple[int, ...], run: Callable[[nn.Module, Tensor], T]) -> T:
    """`run(copy, image)` in eval mode: on the meta device, or for real if the model needs values."""
    try:
        return _run_on(torch.device("meta"), model, input_size, run)
    except RunFailed:
        if first_weight(model).is_meta:
            raise
        return _run_on(first_weight(model).device, model, input_size, run)


def _run_on(
    device: torch.device, model: nn.Module, input_size: tuple[int, ...], run: Callable[[nn.Module, Tensor], T]
) -> T:
    # Under inference mode, operations reach a counter undecomposed and it sees no conv.
    with torch.inference_mode(False), torch.no_grad():
        copy = eager_copy(model, device).requires_grad_(False)
        copy.eval()
        stack = CallStack(copy)
        try:
            with OwnRandomness(), FastMeta():
                return run(copy, torch.zeros(1, *input_size, dtype=first_weight(model).dtype, device=device))
        except Exception as error:
            raise RunFailed(f"{stack.current or 'forward'} raised {summarise(error)}") from error
