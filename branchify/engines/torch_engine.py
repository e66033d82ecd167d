"""Run a captured program in torch: compiled on request, and on a GPU replayed as a CUDA graph."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.export import ExportedProgram

from branchify.engines.capture import batch_of
from branchify.engines.checking import Runner
from branchify.engines.interface import Tensors
from branchify.engines.torch_graph import for_torch, in_channels_last
from branchify.errors import summarise


class TorchEngine:
    """Batches of 1 and of the example's size have builds of their own.

    Other sizes run the plain graph, since building amid a server's work would stall a request.
    """

    def __init__(self, program: ExportedProgram, example: Tensors, compile: bool) -> None:
        forward = for_torch(program).forward
        self._plain = partial(_on_copies, forward)
        self._builds: dict[int, Runner] = {}
        try:
            for size in sorted({1, len(example[0])}):
                inputs = tuple(map(in_channels_last, batch_of(example, size)))
                run = _compiled(forward, inputs) if compile else forward
                self._builds[size] = partial(_on_copies, run)
                if inputs[0].is_cuda:
                    self._builds[size] = CudaGraph(run, inputs)
        except Exception as error:
            step = "torch.compile" if compile and size not in self._builds else "Recording a CUDA graph"
            warnings.warn(f"{step} failed ({summarise(error)}). Running without it.", stacklevel=2)

    def __call__(self, *inputs: Tensor) -> Tensors:
        # In the modes that it was built in: under inference_mode, torch would compile it again.
        with torch.inference_mode(False), torch.no_grad():
            return tuple(self._builds.get(len(inputs[0]), self._plain)(*inputs))


def _on_copies(run: Runner, *inputs: Tensor) -> Tensors:
    return tuple(run(*map(in_channels_last, inputs)))


def _compiled(forward: Callable[..., Tensors], inputs: Tensors) -> Runner:
    from torch._inductor import config

    compiled = torch.compile(forward, dynamic=False, options={"freezing": True})
    # The option alone comes too late: the tracer reads this to decide whether weights are constants.
    with config.patch(freezing=True):
        _on_copies(compiled, *inputs)
    return compiled


class CudaGraph:
    """One launch for the whole network. It reads the weights in place, and `inputs` become its buffers."""

    def __init__(self, run: Runner, inputs: Tensors) -> None:
        self._run, self._inputs = run, inputs  # `run` keeps the weights alive
        self._lock, self._last_call = threading.Lock(), torch.cuda.Event()
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(inputs[0].device)
        torch.cuda.synchronize(stream.device)
        with torch.cuda.stream(stream):
            run(*inputs)  # chooses the kernels
            with _refusing_to_wait():
                run(*inputs)
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = run(*inputs)

    def __call__(self, *inputs: Tensor) -> Tensors:
        # Callers share the buffers, so each waits for the one before it, in any thread and on any stream.
        with self._lock, torch.cuda.device(self._inputs[0].device):
            self._last_call.wait()
            for buffer, given in zip(self._inputs, inputs, strict=True):
                buffer.copy_(given)
            self._graph.replay()
            outputs = tuple(output.clone() for output in self._outputs)
            self._last_call.record()
        return outputs


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A graph cannot wait for the host. Found while recording, that would break torch's GPU generator."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
