"""`branchify.optimize`: run the passes in order, and check the result against the model."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from branchify.errors import BranchifyError
from branchify.inference import fusing
from branchify.inference.assembly import Forward, assemble
from branchify.inference.capture import Outputs, capture, has_members
from branchify.inference.checking import expected_outputs, require_close
from branchify.inference.network import Network
from branchify.introspect import first_weight, format_size, private_copy, unwrap

# The largest error allowed, as a share of the largest output.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.1}


class Optimized(nn.Module):
    """What `optimize` returns. It holds no parameters, and is bound to its device, dtype and image size."""

    def __init__(self, forwards: list[Forward], example: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self._forwards, self._dtype = forwards, dtype
        self._size, self._device = example.shape[1:], example.device
        self.eval()

    def forward(self, x: Tensor, members: bool = False) -> Tensor:
        if x.shape[1:] != self._size or x.device != self._device or not len(x):
            raise BranchifyError(
                f"This module was optimized for batches of {format_size(self._size)} on {self._device}; "
                f"got {tuple(x.shape)} on {x.device}. Optimize the model again with such an example."
            )
        if members and len(self._forwards) == 1:
            raise BranchifyError("Only an ensemble or a stack has members. Leave out members=True.")
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            dtype = self._dtype if x.is_floating_point() else x.dtype
            result = self._forwards[members](x.to(dtype).contiguous(memory_format=torch.channels_last))
        return result.to(x.dtype) if x.is_floating_point() else result

    def __getstate__(self) -> dict[str, Any]:
        raise BranchifyError(
            "An optimized module is tuned to this process and cannot be saved or copied. "
            "Save the model that it was made from, and optimize it after loading."
        )


def unoptimized(module: nn.Module) -> nn.Module:
    if isinstance(source := unwrap(module), Optimized):
        raise BranchifyError("The module is optimized already. Pass the model that it was made from.")
    return source


def optimize(
    module: nn.Module, example: Tensor, *, dtype: torch.dtype | None = None, compile: bool = False
) -> nn.Module:
    """A module for inference that gives the same outputs sooner, at any batch size.

    Args:
        module: An ensemble, a stack or any CNN. It is read in eval mode and left untouched.
        example: A batch of images on the module's device. Kernels are timed at its size, and the result is
            checked on it.
        dtype: What to compute in, such as torch.float16 on a GPU. By default the module's own.
        compile: Leave the choice of kernels to torch.compile. It takes minutes, and on a CPU a C++ compiler.

    Raises:
        BranchifyError: The module cannot be traced, or the result's outputs differ from its own.
    """
    source = unoptimized(module)
    dtype = dtype or first_weight(source).dtype
    if dtype not in _TOLERANCES:
        raise BranchifyError(f"dtype must be one of {', '.join(map(str, _TOLERANCES))}; got {dtype!r}.")
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        reference = Outputs(private_copy(source), has_members(source))
        checks = expected_outputs(reference, example)
        with torch.autocast(example.device.type, enabled=False):
            example = example.to(dtype) if example.is_floating_point() else example
            network = _rewritten(reference.to(dtype), example)
            result = Optimized(assemble(network, example, compile), example, dtype)
        # On a GPU, torch's float32 convs keep only the ten bits of a half.
        tolerance = max(_TOLERANCES[dtype], _TOLERANCES[torch.float16] * example.is_cuda)
        for images, outputs in checks:
            for members, expected in enumerate(outputs):
                require_close(partial(result, images, bool(members)), expected, tolerance, "optimized module")
    described = ("num_classes", "class_names", "preprocessing", "pretrained_cfg", "plan")
    vars(result).update(
        {name: copy.deepcopy(vars(source)[name]) for name in described if name in vars(source)}
    )
    return result


def _rewritten(model: Outputs, example: Tensor) -> Network:
    try:
        network = Network(capture(model, example))
    except NotImplementedError as error:
        raise BranchifyError(f"The module cannot be optimized: {error}.") from error
    for rewrite in (fusing.simplify, fusing.find_layers, fusing.fuse):
        rewrite(network)
    return network
