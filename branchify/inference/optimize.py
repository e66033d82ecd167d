"""`branchify.optimize`: run the passes in order, and check the result against the model."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from branchify._utils.introspect import first_weight, own_tensors, private_copy
from branchify.errors import BranchifyError
from branchify.inference import fusing
from branchify.inference.assembly import assemble
from branchify.inference.capture import TupleOutputs, capture, doubtful_batches, has_members, ordinary_modes
from branchify.inference.checking import Checks, expected_outputs, require_close, rounding_error
from branchify.inference.network import Network
from branchify.inference.optimized import Optimized, unoptimized
from branchify.nn.info import ModelInfo
from branchify.nn.norms import batch_norms

# The largest error allowed, as a share of the largest output.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.1}
_ROUNDING_FACTOR = 4  # a model that is itself further from exact may differ by so many times that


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
    with ordinary_modes(first_weight(source).device):
        reference = TupleOutputs(private_copy(source), has_members(source))
        checks = expected_outputs(reference, example)
        given = example.to(dtype) if example.is_floating_point() else example
        program = capture(_cast(private_copy(reference), dtype), given)
        if doubtful := doubtful_batches(program):
            checks += expected_outputs(reference, example, doubtful)[-1:]
        result = Optimized(assemble(_rewritten(program), given, compile), given, dtype)
        # On a GPU, torch's float32 convs keep only the ten bits of a half.
        involved = [dtype, first_weight(source).dtype, *[torch.float16] * example.is_cuda]
        tolerance = max(_TOLERANCES.get(each, 0) for each in involved)
        try:
            _check(result, checks, tolerance)
        except BranchifyError:
            _check(result, checks, max(tolerance, _ROUNDING_FACTOR * rounding_error(reference, checks)))
    if "plan" in vars(source):
        vars(result)["plan"] = vars(source)["plan"]
    return ModelInfo.of(source).attach_to(result)


def _cast(model: TupleOutputs, dtype: torch.dtype) -> TupleOutputs:
    """BatchNorms stay in float32 until they are folded, since a variance can overflow a half."""
    norms = set(batch_norms(model))
    for module in model.modules():
        target = torch.promote_types(dtype, torch.float32) if module in norms else dtype
        for _, tensor in own_tensors(module):
            tensor.data = tensor.data.to(target) if tensor.is_floating_point() else tensor.data
    return model


def _rewritten(program: ExportedProgram) -> Network:
    network = Network(program)
    for rewrite in (fusing.simplify, fusing.find_layers, fusing.fuse):
        rewrite(network)
    for node in network.layer_nodes():
        layer, own = network.layers[node], node.meta["val"].dtype
        network.layers[node] = replace(layer, weight=layer.weight.to(own), bias=layer.bias.to(own))
    return network


def _check(result: Optimized, checks: Checks, tolerance: float) -> None:
    for images, outputs in checks:
        for members, expected in enumerate(outputs):
            what = f"optimized module, at a batch of {len(images)},"
            require_close(partial(result, images, bool(members)), expected, tolerance, what)
