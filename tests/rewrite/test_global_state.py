"""The rest of the process goes on as if no transform were running."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import branchify
from tests.support import SMALL, Apply, same_weights, small_net


def transform(middle=None, **options):
    return branchify.transform(small_net(middle, widths=(8, 8, 8)), n=1, input_size=SMALL, **options)


def while_transforming(work, **options):
    """The results of `work`, which another thread does each time that the model's forward is reached."""
    results = []
    with ThreadPoolExecutor(1) as thread:
        transform(Apply(lambda _, x: results.append(thread.submit(work).result()) or x), **options)
    assert len(results) > 1
    return results


def test_another_threads_model_keeps_its_hooks_and_checkpoints(images):
    other = small_net(widths=(8, 8, 8)).eval()
    other.stage1.register_forward_hook(lambda _, args, result: 10 * result)

    def gradient():
        output = checkpoint(other, images + torch.ones(3, 1, 1), use_reentrant=False)
        return torch.autograd.grad(output.sum(), other.fc.weight)[0]

    for found in while_transforming(gradient):
        torch.testing.assert_close(found, gradient())


def test_another_threads_random_numbers_go_on_unbroken():
    small_net(widths=(8, 8, 8))
    after_the_source = torch.Generator().set_state(torch.get_rng_state())
    torch.manual_seed(0)
    drawn = while_transforming(lambda: torch.rand(()), seed=5)
    assert drawn == [torch.rand((), generator=after_the_source) for _ in drawn]


def test_another_thread_may_draw_from_python():
    generator = random.Random(3)
    random.seed(3)
    drawn = while_transforming(random.random)
    assert drawn == [generator.random() for _ in drawn]


def test_two_threads_transform_at_once_and_each_follows_its_seed():
    source = small_net(Apply(lambda _, x: 2 * x))

    def seeded(seed):
        return branchify.transform(source, input_size=SMALL, seed=seed)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(seeded, (1, 2))
    assert same_weights(first, seeded(1))
    assert not same_weights(first, second)


@pytest.mark.parametrize("seed", [None, 3])
def test_no_gpu_is_seeded(seed):
    with mock.patch.object(torch.cuda, "manual_seed_all") as seed_gpus:
        torch.manual_seed(7)
        transform(Apply(lambda _, x: 2 * x), seed=seed)
    assert seed_gpus.call_args_list == [mock.call(7)]
    assert torch.initial_seed() == 7
