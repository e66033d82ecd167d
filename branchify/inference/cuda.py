"""Replay a whole forward pass as one CUDA graph, in which each branch has a stream of its own."""

import threading
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

_ONE_RECORDING = threading.Lock()  # torch allows one in a process


class Lanes(fx.Interpreter):
    """Runs each node on the stream of its branch, and the rest on the current one."""

    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        super().__init__(module)
        self.backend = torch.get_device_module(device)
        self.streams: dict[str | None, Any] = defaultdict(self.backend.Stream)
        self.crossing: list[Any] = []

    def __call__(self, x: Tensor) -> Tensor:
        self.streams[None], self.crossing = self.backend.current_stream(), []
        result: Tensor = self.run(x)
        return result

    def run_node(self, n: fx.Node) -> Any:
        lane = n.meta.get("lane")
        for source in n.all_input_nodes:
            if source.meta.get("lane") != lane:
                self.streams[lane].wait_stream(self.streams[source.meta.get("lane")])
                # Once freed, its memory would go back to its own stream while this one still reads it.
                self.crossing.append(self.env[source])
        with self.backend.stream(self.streams[lane]):
            return super().run_node(n)


class Replayed:
    """Holds a graph for one image and one for the example's batch. Other sizes run call by call.

    Both are recorded at once: a recording amid a server's other work could fail, or stall a request.
    """

    def __init__(self, module: fx.GraphModule, example: Tensor) -> None:
        self._module, self._lock, self._done = module, threading.Lock(), torch.cuda.Event()
        with _ONE_RECORDING, torch.cuda.device(example.device):
            self._graphs = {
                len(images): _record(module, images) for images in (example[:1], example)[: len(example)]
            }

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) not in self._graphs:
            return self._module(x)  # type: ignore[no-any-return]
        graph, given, result = self._graphs[len(x)]
        # All calls share the graph's input and output.
        with self._lock, torch.cuda.device(x.device):
            self._done.wait()
            given.copy_(x)
            graph.replay()
            result = result.clone()
            self._done.record()
            return result


def _record(module: fx.GraphModule, images: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
    given = images.clone(memory_format=torch.channels_last)
    lanes, graph, stream = Lanes(module, given.device), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        lanes(given)  # the libraries set up each stream at its first use, which cannot be recorded
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        return graph, given, lanes(given)
