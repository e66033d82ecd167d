"""Which engine runs a model, with how many threads, and what happens when one fails."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import branchify
from branchify import BranchifyError
from branchify.engines import accelerate
from branchify.engines.capture import capture
from branchify.engines.onnx_engines import OnnxRuntime, OpenVino
from branchify.engines.onnx_graph import to_onnx


@pytest.fixture
def conv():
    return nn.Conv2d(3, 4, 3)


def test_auto_keeps_the_fastest_of_the_engines_that_work(conv, images, monkeypatch):
    monkeypatch.setattr(accelerate, "OnnxRuntime", lambda graph: lambda x: [conv(x) + 1])
    monkeypatch.setattr(accelerate, "take_turns", lambda *_: {"openvino": [0.002], "torch": [0.003]})
    fast = branchify.optimize(conv, images)
    assert (fast.engine, fast.milliseconds) == ("openvino", {"openvino": 2, "torch": 3})
    assert "onnxruntime: The module optimized for onnxruntime" in repr(fast)
    assert_close(fast(images), conv(images))


def test_the_engines_follow_torchs_thread_count(conv, images, monkeypatch):
    graph = to_onnx(capture(conv, (images,))).SerializeToString()
    onnxruntime, openvino = OnnxRuntime(graph), OpenVino(graph, len(images))
    for threads in (2, 1):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert onnxruntime.session()[0].get_session_options().intra_op_num_threads == threads
    openvino(images)
    (request,) = openvino._requests.values()
    assert request.get_compiled_model().get_property("INFERENCE_NUM_THREADS") == 1


def test_an_engine_that_cannot_take_the_request_says_so(conv, images, monkeypatch):
    with pytest.raises(BranchifyError, match=r"does not take torch\.bfloat16"):
        branchify.optimize(conv, images, engine="openvino", dtype=torch.bfloat16)
    monkeypatch.setattr(accelerate, "installed_onnx_engines", list)
    with pytest.raises(BranchifyError, match=r"\[openvino\]"):
        branchify.optimize(conv, images, engine="openvino")


def test_a_failed_compilation_falls_back_with_one_warning(conv, images, monkeypatch):
    def failing(*_):
        raise RuntimeError("capture failed")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: failing)
    with pytest.warns(UserWarning, match="capture failed") as warned:
        fast = branchify.optimize(conv, images, compile=True)
        assert_close(fast(images), conv(images))
    assert sum("capture failed" in str(warning.message) for warning in warned) == 1


def test_a_compiled_module_is_not_compiled_again_under_inference_mode(conv, images, monkeypatch):
    graphs, compile = [], torch.compile

    def noting(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda run, **_: compile(run, dynamic=False, backend=noting))
    fast = branchify.optimize(conv, images, compile=True)
    with torch.inference_mode():
        assert_close(fast(images.clone()), conv(images))
    assert len(graphs) == 2  # for one input, and for the example's batch
