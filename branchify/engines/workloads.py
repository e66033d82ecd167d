"""What a model does that is worth timing, and the memory that it takes."""

import os
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from branchify._utils.checks import InputSize
from branchify._utils.introspect import first_weight, private_copy
from branchify.core.norms import refresh_norms
from branchify.core.outputs import main_output
from branchify.core.running import fastest_layout, run_batch
from branchify.core.task import CLASS_AXIS
from branchify.core.task_finding import task_of
from branchify.nn.ensemble import Ensemble
from branchify.nn.loss import SelfDistillationLoss

Workload = Callable[[], object]


def throughput_batch(device: torch.device) -> int:
    return 16 if device.type == "cpu" else 128


def random_images(model: nn.Module, count: int, size: InputSize) -> Tensor:
    noise = torch.randn(count, *size, generator=torch.Generator().manual_seed(0))
    return noise.to(first_weight(model))


def settled(model: nn.Module, size: InputSize) -> nn.Module:
    """A copy in eval mode whose norms suit `random_images`.

    With untrained statistics, activations overflow or fade to denormals, on which a CPU is many times slower.
    """
    model = private_copy(model).eval()
    with torch.no_grad():
        refresh_norms(model, [random_images(model, 4, size)])
    return model


def inference(model: Callable[[Tensor], object], images: Tensor) -> Workload:
    return torch.inference_mode()(lambda: model(images))


def training_step(model: nn.Module, images: Tensor) -> Workload:
    """Forward, loss, backward and an SGD step on a copy. Half precision is autocast over float32 weights."""
    dtype, model = images.dtype, private_copy(model).float().requires_grad_()
    layout = fastest_layout(model.eval(), images)
    model, images = model.to(memory_format=layout), images.float().contiguous(memory_format=layout)
    task = task_of(model, images, assumed="multiclass")
    outputs = run_batch(model, images).logits
    target = outputs.argmax(CLASS_AXIS) if task.kind == "multiclass" else torch.zeros_like(outputs)
    # At rate 0 the work is the same, and every turn meets the same weights.
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0, momentum=0.9)
    criterion = SelfDistillationLoss(task=task)

    def step() -> None:
        with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
            if isinstance(model, Ensemble):
                members = main_output(model(images, members=True))
                loss = criterion(members.reshape(-1, *outputs.shape), target)
            else:
                loss = task.loss(task.logits(main_output(model(images)).reshape(outputs.shape)), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_bytes(task: Workload, device: torch.device) -> int:
    """The most tensor memory that one call holds at once, beyond what was held before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        task()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else the profiler announces each start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        task()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return int(max(accumulate(size for _, size in changes), default=0))
