from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import branchify
from branchify.inference.cuda import Lanes
from tests.support import SMALL, randomise_scales

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_each_branch_waits_for_the_trunk_and_the_head_for_each_branch(ensemble, images, monkeypatch):
    module, waits, streams = branchify.optimize(ensemble, images)._forwards[1], [], []

    class Stream:
        def __init__(self):
            streams.append(self)

        def wait_stream(self, other):
            waits.append((streams.index(self), streams.index(other)))

    main = Stream()
    backend = SimpleNamespace(
        Stream=Stream, current_stream=lambda: main, stream=contextmanager(lambda s: iter([s]))
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    assert_close(Lanes(module, images.device)(images), ensemble(images, members=True))
    assert set(waits) == {(1, 0), (2, 0), (3, 0), (0, 1), (0, 2), (0, 3)}


@needs_cuda
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_replayed_graphs_follow_their_inputs_at_any_batch_size(dtype, ensemble):
    ensemble = randomise_scales(ensemble).cuda()
    fast = branchify.optimize(ensemble, torch.randn(2, *SMALL, device="cuda"), dtype=dtype)
    batches = [torch.randn(count, *SMALL, device="cuda") for count in (1, 2, 2, 3, 4, 5, 6, 1)]
    for members in (False, True):
        results = [fast(images, members=members) for images in batches]
        for images, result in zip(batches, results, strict=True):
            assert_close(result, ensemble(images, members=members), atol=0.01, rtol=0.01)
