"""Questions about a user's model, answered without changing it."""

import copy
import inspect
from collections import Counter, OrderedDict
from collections.abc import Iterator
from functools import partial
from itertools import chain
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from branchify._utils.checks import AXES_BY_RANK, InputSize, check_input_size
from branchify._utils.closures import rebound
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


def taking_its_input_first(model: M) -> M:
    """The model, or where its forward takes keywords alone, a twin with the same layers that does not."""
    signature = inspect.signature(model.forward)
    first, *others = signature.parameters.values() or [None]
    if first is None or first.kind is not first.KEYWORD_ONLY:
        return model
    kind: Any = type(model)

    def forward(self: M, x: Tensor) -> Any:
        return kind.forward(self, **{first.name: x})

    positional = (first.replace(name=name, kind=first.POSITIONAL_OR_KEYWORD) for name in ("self", first.name))
    vars(forward)["__signature__"] = signature.replace(parameters=[*positional, *others])
    twin = copy.copy(model)
    twin.__class__ = type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})
    return twin


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters, buffers and plain tensor attributes of a module, without its children's."""
    held = (*module._parameters.items(), *module._buffers.items(), *vars(module).items())
    return ((name, value) for name, value in held if isinstance(value, Tensor))


def tensors_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those of its children too, by their paths."""
    for path, inner in module.named_modules():
        yield from ((f"{path}.{name}".lstrip("."), tensor) for name, tensor in own_tensors(inner))


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Its forward pre-hooks, forward hooks, backward pre-hooks and backward hooks."""
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )


def is_intercepted(module: nn.Module) -> bool:
    """Whether a hook or a replaced forward may make it do something other than its class does."""
    return "forward" in vars(module) or any(hook_tables(module))


def is_frozen_batch_norm(module: nn.Module) -> bool:
    """Each library of detectors has a class of its own for this, and all have the same four buffers."""
    is_alone = not module._modules and not module._parameters
    return is_alone and module._buffers.keys() == {"weight", "bias", "running_mean", "running_var"}


def private_copy(model: M, device: torch.device | str | None = None) -> M:
    """A deep copy with no gradients. On the meta device it takes no memory, whatever the model's size."""
    memo: dict[int, object] = {}
    for path, module in model.named_modules():
        # Every module has a dozen empty tables of hooks, on which deepcopy would spend most of its time.
        memo |= {id(v): type(v)() for v in vars(module).values() if type(v) in (OrderedDict, set) and not v}
        # A forward may leave results in a list, and deepcopy refuses a tensor that has a history.
        listed = (item for value in vars(module).values() if type(value) is list for item in value)
        memo |= {id(t): t.detach().clone() for t in listed if isinstance(t, Tensor) and not t.is_leaf}
        for name, tensor in own_tensors(module):
            if nn.parameter.is_lazy(tensor):
                raise BranchifyError(f"{path}.{name} is lazy and has no shape yet. Run the model once first.")
            data = tensor.detach().to(device or tensor.device, copy=True)
            is_parameter = isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = nn.Parameter(data, tensor.requires_grad) if is_parameter else data
    try:
        twin = copy.deepcopy(model, memo)
    except Exception as error:
        raise BranchifyError(
            f"The model cannot be copied ({summarise(error)}). "
            "Remove the attribute that copy.deepcopy rejects."
        ) from error
    _rebind_functions(twin, memo)
    return twin


def _rebind_functions(twin: nn.Module, memo: dict[int, object]) -> None:
    """A forward that was replaced by a closure would still run the original's layers."""
    twins = {key: item for key, item in memo.items() if isinstance(item, nn.Module | Tensor)}
    for module in twin.modules():
        tables: list[dict[Any, Any]] = [vars(module), *hook_tables(module)]
        for table in tables:
            for key in [key for key, value in table.items() if isinstance(value, FunctionType | partial)]:
                table[key] = rebound(table[key], twins)


def eager_copy(model: M, device: torch.device | str | None = None) -> M:
    """A private copy in which the parts that went through torch.compile run as they were written."""
    twin = private_copy(model, device)
    for module in twin.modules():
        if "_orig_mod" in module._modules:
            vars(module)["forward"] = module._modules["_orig_mod"]
        if vars(module).get(
            "_use_kernels"
        ):  # transformers' train() would choose them anew, which meta cannot
            vars(module)["_use_kernels"] = False
    return twin


def first_weight(model: nn.Module) -> Tensor:
    """A tensor with the dtype and device that the model's input needs. An engine has a buffer for this."""
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def convs_of(model: nn.Module) -> list[nn.modules.conv._ConvNd]:
    return [module for module in model.modules() if isinstance(module, nn.modules.conv._ConvNd)]


def spatial_rank(model: nn.Module) -> int:
    """1 for signals, 2 for images, 3 for videos and volumes: the rank that most of the convs have."""
    ranks = Counter(len(conv.kernel_size) for conv in convs_of(model))
    return max((2, 3, 1), key=ranks.__getitem__)


def advice_on_input_size(model: nn.Module) -> str:
    axes = ", ".join(AXES_BY_RANK[spatial_rank(model)])
    return f"Pass an input_size (channels, {axes}) that it takes, with no batch dimension."


def default_input_size(model: nn.Module) -> InputSize:
    """The size in the model's own configuration, else its first conv's channels at a usual size."""
    rank = spatial_rank(model)
    channels = next((conv.in_channels for conv in convs_of(model) if len(conv.kernel_size) == rank), 3)
    if rank == 1:
        return check_input_size((channels, 1024))
    if rank == 3:
        clip, volume = (16, 112, 112), (64, 64, 64)
        return check_input_size((channels, *(clip if channels == 3 else volume)))
    size = (224, 224)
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
