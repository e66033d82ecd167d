"""`branchify.optimize`."""

import torch
from torch import Tensor, nn

from branchify._utils.introspect import first_weight, private_copy
from branchify.core.batches import Batches
from branchify.core.info import ModelInfo
from branchify.engines.accelerate import Accelerated, Engine, Settings, accelerate
from branchify.engines.checking import require_batches
from branchify.engines.int8 import Quantizer
from branchify.engines.interface import Served, has_members
from branchify.engines.optimized import Optimized, unoptimized
from branchify.engines.staged import AcceleratedStages, exits_early


def optimize(
    module: nn.Module,
    example: Tensor,
    *,
    engine: Engine = "auto",
    dtype: torch.dtype | None = None,
    compile: bool = False,
    int8: Batches | None = None,
) -> Optimized:
    """A module for inference that gives the same outputs sooner, at any batch size.

    Args:
        module: An ensemble, a stack, a predictor or any CNN. It is read in eval mode and left untouched.
        example: A batch on the module's device. The result is tuned for its size, and checked on it.
        engine: What runs the model. "auto" times those that are installed and keeps the fastest; the
            result's `engine` says which. ONNX Runtime and OpenVINO take float32 on a CPU.
        dtype: What to compute in, such as torch.float16 on a GPU. By default the module's own.
        compile: Use torch, with kernels that torch.compile writes for these weights. It takes minutes, and
            on a CPU a C++ compiler.
        int8: Shuffled batches of real inputs, with or without labels, to quantize the model with. Up to 256
            inputs set the ranges. The others measure the change, which the result's `int8` gives.

    Raises:
        BranchifyError: The module cannot be traced, or the result's outputs differ from its own.
    """
    source = unoptimized(module)
    require_batches((example,))
    quantizer = None if int8 is None else Quantizer(source, int8, example.shape[1:])
    settings = Settings(engine, dtype, compile, quantizer.quantized if quantizer else None)
    run: Accelerated | AcceleratedStages
    if exits_early(source):
        run = AcceleratedStages(source, example, settings)
    else:
        run = accelerate(Served(private_copy(source), has_members(source)), (example,), settings)
    result = Optimized(run, example, dtype or first_weight(source).dtype, has_members(source))
    result.int8 = quantizer.change(result) if quantizer else None
    if "plan" in vars(source):
        vars(result)["plan"] = vars(source)["plan"]
    return ModelInfo.of(source).attach_to(result)
