"""Hooks are code, which a file does not hold. A model is saved without them only if they merely watch."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from branchify._utils.introspect import eager_copy, first_weight, hook_tables
from branchify._utils.randomness import OwnRandomness
from branchify.core.info import input_size_of
from branchify.errors import BranchifyError, summarise

_ADVICE = "Remove it before saving and register it again after loading, or move it into a module's forward."


class _Changes(Exception):
    pass


def require_only_watching(model: nn.Module) -> None:
    """Runs a copy of the model in both modes, if it has forward hooks."""
    hooked = [path or "the model" for path, module in model.named_modules() if any(hook_tables(module))]
    if any(module._forward_pre_hooks or module._forward_hooks for module in model.modules()):
        try:
            _run_watched(eager_copy(model))
        except _Changes as path:
            raise BranchifyError(
                f"A hook of {path} changes a value, and hooks cannot be saved. {_ADVICE}"
            ) from None
        except Exception as error:
            raise BranchifyError(
                f"The hook of {hooked[0]} cannot be saved, and the model does not run to show whether it "
                f"changes a value ({summarise(error)}). {_ADVICE}"
            ) from error
    if hooked:
        warnings.warn(f"The hooks of {', '.join(hooked[:5])} are not saved.", stacklevel=4)


def _run_watched(copy: nn.Module) -> None:
    for path, module in copy.named_modules():
        for table in (module._forward_pre_hooks, module._forward_hooks):
            table.update({key: partial(_watched, path or "the model", hook) for key, hook in table.items()})
    with OwnRandomness():
        inputs = torch.randn(2, *input_size_of(copy)).to(first_weight(copy))
        for training in (False, True):
            copy.train(training)(inputs)


def _watched(path: str, hook: Callable[..., Any], module: nn.Module, *values: Any) -> None:
    """A hook changes a value by returning another, or by writing into it."""
    tensors = [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]
    before = [tensor.detach().clone() for tensor in tensors]
    returned = hook(module, *values)
    was_written = not all(
        torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in zip(tensors, before, strict=True)
    )
    if was_written or (returned is not None and returned is not values[-1]):
        raise _Changes(path)
