"""Run a captured program in torch: norms folded, channels_last, and on request or on a GPU compiled."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from branchify.engines import fusing
from branchify.engines.capture import batch_of
from branchify.engines.checking import Runner
from branchify.engines.interface import Tensors
from branchify.engines.kernels import Tuner, usual_kernel
from branchify.engines.network import Network, shape_of
from branchify.errors import summarise

_WARM_UP_CALLS = 3  # a CUDA graph is recorded at the second call, and replayed from the third


def torch_engine(program: ExportedProgram, example: Tensors, compile: bool) -> Runner:
    network = _folded(program)
    is_cuda = example[0].is_cuda
    module = _assembled(network, len(example[0]), tune=example[0].is_cpu and not compile)
    forward = Compiled(module, example, inductor=compile) if compile or is_cuda else module.forward
    return lambda *inputs: forward(*map(_channels_last, inputs))


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.contiguous_format)


def _folded(program: ExportedProgram) -> Network:
    network = Network(program)
    for rewrite in (fusing.simplify, fusing.find_layers, fusing.fuse):
        rewrite(network)
    for node in network.layer_nodes():
        layer, own = network.layers[node], node.meta["val"].dtype
        network.layers[node] = replace(layer, weight=layer.weight.to(own), bias=layer.bias.to(own))
    return network


def _assembled(network: Network, batch: int, tune: bool) -> fx.GraphModule:
    held: dict[str, Any] = {str(node.target): value for node, value in network.constants.items()}
    tuner = Tuner()
    for node in network.layer_nodes():
        layer = network.layers[node]
        kernel = tuner.kernel(layer, _layer_inputs(network, node, batch)) if tune else usual_kernel(layer)
        held[str(node.target)] = kernel
    return fx.GraphModule(held, network.graph)


def _layer_inputs(network: Network, node: fx.Node, batch: int) -> Tensors:
    layer, generator = network.layers[node], torch.Generator()
    shapes = (shape_of(source, batch) or () for source in node.args)
    inputs = (layer.bias.new_empty(shape).uniform_(-1, 1, generator=generator) for shape in shapes)
    return tuple(map(_channels_last, inputs) if layer.axis == 1 else inputs)


class Compiled:
    """`torch.compile` for one input and for the example's batch, with CUDA graphs on a GPU.

    Other sizes run uncompiled, since compiling amid a server's work would stall a request. So does
    everything after a failure.
    """

    def __init__(self, module: nn.Module, example: Tensors, inductor: bool) -> None:
        self._plain: Callable[..., Tensors] = module.forward
        self._is_cuda, self._sizes = example[0].is_cuda, {1, len(example[0])}
        self._thread = threading.get_ident()
        settings: dict[str, Any] = {"backend": "cudagraphs"}
        if inductor:
            settings = {"options": {"freezing": True, "triton.cudagraphs": self._is_cuda}}
        self._compiled = torch.compile(module.forward, dynamic=False, **settings)
        from torch._inductor import config

        # The option alone comes too late: the tracer reads this to decide whether weights are constants.
        with config.patch(freezing=inductor):
            for size in sorted(self._sizes) * _WARM_UP_CALLS:
                self(*map(_channels_last, batch_of(example, size)))

    def __call__(self, *inputs: Tensor) -> Tensors:
        # torch keeps its CUDA graphs in the thread that recorded them.
        is_other_thread = self._is_cuda and threading.get_ident() != self._thread
        if len(inputs[0]) not in self._sizes or is_other_thread:
            return self._plain(*inputs)
        try:
            if not self._is_cuda:
                return self._compiled(*inputs)  # type: ignore[no-any-return]
            torch.compiler.cudagraph_mark_step_begin()
            return tuple(y.clone() for y in self._compiled(*inputs))  # the next replay overwrites them
        except Exception as error:
            self._sizes = set()
            warnings.warn(f"torch.compile failed ({summarise(error)}). Running without it.", stacklevel=2)
            return self._plain(*inputs)
