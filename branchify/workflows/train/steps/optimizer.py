"""A recipe's optimiser, and its state as the plain tensors that a checkpoint holds."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from branchify.errors import BranchifyError
from branchify.nn.ensemble import Ensemble
from branchify.workflows.train.recipe import Recipe


def make_optimizer(model: Ensemble, recipe: Recipe) -> Optimizer:
    trunk = set(model.trunk.parameters())
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise BranchifyError(
            "Every parameter of the model is frozen. Call requires_grad_() on those to train."
        )
    groups = [
        {"params": [p for p in trainable if p in trunk], "lr": recipe.lr * recipe.trunk_lr_factor},
        {"params": [p for p in trainable if p not in trunk], "lr": recipe.lr},
    ]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=recipe.weight_decay)
    return torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)


def state_of(optimizer: Optimizer) -> dict[str, Tensor]:
    """Each key is "INDEX.NAME", where INDEX counts the parameters."""
    return {
        f"{index}.{name}": tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for index, state in optimizer.state_dict()["state"].items()
        for name, tensor in state.items()
    }


def restore(optimizer: Optimizer, tensors: dict[str, Tensor]) -> None:
    restored = optimizer.state_dict()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for key, tensor in tensors.items():
        index, name = key.split(".")
        # The fused optimisers need their state in the layout of its parameter.
        state = torch.empty_like(parameters[int(index)]).copy_(tensor) if tensor.ndim else tensor
        restored["state"].setdefault(int(index), {})[name] = state
    optimizer.load_state_dict(restored)
