"""Replay a whole forward pass as one CUDA graph, in which each branch has a stream of its own."""

import threading
from collections import defaultdict
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx

_BATCH_SIZES_KEPT = 4  # each graph holds the memory of a whole pass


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
    """Records a graph at the first call with each batch size."""

    def __init__(self, module: fx.GraphModule, example: Tensor) -> None:
        self._module, self._image = module, example[:1].clone()
        self._lock, self._done = threading.Lock(), torch.cuda.Event()
        self._recording = lru_cache(_BATCH_SIZES_KEPT)(self._record)

    def __call__(self, x: Tensor) -> Tensor:
        # All calls share the graph's input and output.
        with self._lock, torch.cuda.device(self._image.device):
            graph, given, result = self._recording(len(x))
            self._done.wait()
            given.copy_(x)
            graph.replay()
            result = result.clone()
            self._done.record()
            return result

    @torch.inference_mode(False)
    @torch.no_grad()
    def _record(self, batch: int) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        given = self._image.expand(batch, -1, -1, -1).clone(memory_format=torch.channels_last)
        lanes, graph = Lanes(self._module, given.device), torch.cuda.CUDAGraph()
        # The libraries set up each stream at its first use, which cannot be recorded.
        lanes(given)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            return graph, given, lanes(given)
