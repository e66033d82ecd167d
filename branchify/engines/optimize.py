"""`branchify.optimize`."""

from functools import partial

import torch
from torch import Tensor, nn

from branchify._utils.introspect import private_copy
from branchify.core.batches import Batches
from branchify.core.features import feature_paths
from branchify.core.info import ModelInfo
from branchify.core.task_finding import recorded_task, shown_task
from branchify.engines.accelerate import Engine, Settings, accelerate
from branchify.engines.checking import require_batches
from branchify.engines.engine_model import EngineModel, Graph, unoptimized
from branchify.engines.int8 import MAX_DROP, Quantizer
from branchify.engines.served import Served, has_members
from branchify.engines.staged import AcceleratedStages, exits_early
from branchify.nn.predictor import Predictor


def optimize(
    module: nn.Module,
    example: Tensor,
    *,
    engine: Engine = "auto",
    dtype: torch.dtype | None = None,
    compile: bool = False,
    int8: Batches | None = None,
    max_drop: float = MAX_DROP,
) -> EngineModel:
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
            inputs set the ranges. The others measure the change, which the result's `int8` gives, and fit
            the thresholds of early exit again.
        max_drop: How much of the task's main score `int8` may lose, such as 0.01 for a point of accuracy.

    Raises:
        BranchifyError: The module cannot be traced, the result's outputs differ from its own, or `int8`
            loses too much.
    """
    source = unoptimized(module)
    require_batches((example,))
    quantizer = None if int8 is None else Quantizer(source, int8, example.shape[1:], max_drop)
    settings = Settings(engine, dtype, compile, quantizer.quantized if quantizer else None)
    graph: Graph
    if exits_early(source):
        graph, own = AcceleratedStages(source, example, settings, quantizer), source
        source = graph.quick if quantizer else source  # it knows the inputs that chose the new thresholds
    else:
        paths = () if isinstance(source, Predictor) else feature_paths(source, example.shape[1:])
        graph = accelerate(Served(private_copy(source), has_members(source), paths), (example,), settings)
        own = graph.module.get_submodule("model")
    result = EngineModel(graph, example, partial(shown_task, own))
    result.int8 = quantizer.checked_change(result) if quantizer else None
    if "plan" in vars(source):
        vars(result)["plan"] = vars(source)["plan"]
    return ModelInfo.of(source).with_changes(task=recorded_task(source)).attach_to(result)
