"""The engines that run an ONNX graph on a CPU. Each uses as many threads as torch does at the call."""

import threading
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from branchify._utils.engine_imports import import_onnxruntime, import_openvino
from branchify.engines.interface import Tensors


def session_options(threads: int) -> Any:
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors reach the user as ours
    # Idle threads would spin on after a call, and take the cores from whatever the program does next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


class OnnxRuntime:
    def __init__(self, graph: bytes | Path) -> None:
        self._graph = graph
        self._sessions: dict[int, tuple[Any, list[str]]] = {}
        self.session()

    def session(self) -> tuple[Any, list[str]]:
        """The session for the present thread count, and the names of its inputs."""
        if (threads := torch.get_num_threads()) not in self._sessions:
            session = import_onnxruntime().InferenceSession(
                self._graph, session_options(threads), providers=["CPUExecutionProvider"]
            )
            self._sessions[threads] = session, [given.name for given in session.get_inputs()]
        return self._sessions[threads]

    def __call__(self, *inputs: Tensor) -> Tensors:
        session, names = self.session()
        results = session.run(None, dict(zip(names, map(_as_array, inputs), strict=True)))
        return tuple(map(torch.from_numpy, results))


class OpenVino:
    """Fixed shapes run faster, so batches of 1 and of `batch` have builds of their own."""

    def __init__(self, graph: bytes, batch: int) -> None:
        self._core = import_openvino().Core()
        self._model, self._batch = self._core.read_model(graph), batch
        self._requests: dict[tuple[int, int | None], Any] = {}
        self._lock = threading.Lock()  # a request holds the buffers of one call

    def __call__(self, *inputs: Tensor) -> Tensors:
        build = torch.get_num_threads(), len(inputs[0]) if len(inputs[0]) in (1, self._batch) else None
        with self._lock:
            if build not in self._requests:
                self._requests[build] = self._request(*build)
            results = self._requests[build].infer(list(map(_as_array, inputs)), share_inputs=True)
        return tuple(map(torch.from_numpy, results.to_tuple()))

    def _request(self, threads: int, batch: int | None) -> Any:
        model = self._model.clone()
        if batch:
            shapes = [given.get_partial_shape() for given in model.inputs]
            model.reshape({index: [batch, *list(shape)[1:]] for index, shape in enumerate(shapes)})
        return self._core.compile_model(model, "CPU", openvino_settings(threads)).create_infer_request()


def openvino_settings(threads: int) -> dict[str, object]:
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # on some CPUs the default is bfloat16
        "ENABLE_CPU_PINNING": False,  # two pinned processes would share the first cores
    }


def _as_array(x: Tensor) -> Any:
    return x.detach().contiguous().numpy()
