"""Questions about a user's model, answered without changing it."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from branchify._utils.checks import InputSize, check_input_size
from branchify.errors import BranchifyError, summarise

M = TypeVar("M", bound=nn.Module)


def unwrap(model: object) -> nn.Module:
    """The model inside any nesting of DataParallel, DistributedDataParallel and torch.compile."""
    if not isinstance(model, nn.Module):
        raise BranchifyError(
            f"Expected a torch.nn.Module, got {type(model).__name__}. "
            "Build the model first, for example with timm.create_model('resnet18')."
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise BranchifyError("A TorchScript module cannot be inspected. Pass the model it was made from.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters, buffers and plain tensor attributes of a module, without its children's."""
    held = (*module._parameters.items(), *module._buffers.items(), *vars(module).items())
    return ((name, value) for name, value in held if isinstance(value, Tensor))


def tensors_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those of its children too, by their paths."""
    for path, inner in module.named_modules():
        yield from ((f"{path}.{name}".lstrip("."), tensor) for name, tensor in own_tensors(inner))


def private_copy(model: M, device: torch.device | str | None = None) -> M:
    """A deep copy with no gradients. On the meta device it takes no memory, whatever the model's size."""
    memo: dict[int, object] = {}
    for path, module in model.named_modules():
        # Every module has a dozen empty tables of hooks, on which deepcopy would spend most of its time.
        memo |= {id(v): type(v)() for v in vars(module).values() if type(v) in (OrderedDict, set) and not v}
        for name, tensor in own_tensors(module):
            if nn.parameter.is_lazy(tensor):
                raise BranchifyError(f"{path}.{name} is lazy and has no shape yet. Run the model once first.")
            data = tensor.detach().to(device or tensor.device, copy=True)
            is_parameter = isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = nn.Parameter(data, tensor.requires_grad) if is_parameter else data
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise BranchifyError(
            f"The model cannot be copied ({summarise(error)}). "
            "Remove the attribute that copy.deepcopy rejects."
        ) from error


def first_weight(model: nn.Module) -> Tensor:
    """A tensor with the dtype and device that the model's input needs."""
    return next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))


def default_input_size(model: nn.Module) -> InputSize:
    """The size in the model's own configuration, else its first conv's channels at 224x224."""
    convs = (module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d))
    channels, size = next(convs, 3), (224, 224)
    for module in model.modules():
        config = getattr(module, "pretrained_cfg", None) or getattr(module, "default_cfg", None)
        if isinstance(config, dict) and "input_size" in config:
            size = config["input_size"][1:]
            # The configuration keeps the pretrained channel count whatever the model was built with.
            channels = getattr(module, "in_chans", channels) if module is model else channels
            break
    return check_input_size((channels, *size))


def format_size(size: tuple[int, ...]) -> str:
    return "x".join(map(str, size))
