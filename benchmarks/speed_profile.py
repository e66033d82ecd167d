"""Where an optimized module's time goes on a CPU, and whether sibling layers would be faster as one call."""

from collections import Counter, defaultdict
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, fx, nn

from benchmarks import record
from branchify._utils.timing import take_turns
from branchify.inference.kernels import Kernel, OneDnn, Scale
from branchify.inference.layer import Layer
from branchify.inference.merging import split_channels

PASSES = 5


class Stopwatch(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.seconds: dict[fx.Node, list[float]] = defaultdict(list)

    def run_node(self, n: fx.Node) -> Any:
        start = perf_counter()
        result = super().run_node(n)
        self.seconds[n].append(perf_counter() - start)
        return result


def kind_of(kernel: nn.Module | None) -> str:
    if not isinstance(kernel, Kernel) or isinstance(kernel, Scale):
        return "other"
    return "depthwise" if kernel.weight.shape[1] == 1 else "mixing"


@torch.no_grad()
def time_by_kind(optimized: nn.Module, images: Tensor) -> record.Row:
    module = optimized._forwards[0]
    stopwatch, milliseconds, calls = Stopwatch(module), Counter(), Counter()
    for _ in range(PASSES):
        stopwatch.run(images.contiguous(memory_format=torch.channels_last))
    for node, seconds in stopwatch.seconds.items():
        if node.op.startswith("call"):
            kind = kind_of(module.get_submodule(node.target) if node.op == "call_module" else None)
            milliseconds[kind] += 1000 * median(seconds)
            calls[kind] += 1
    return {kind: {"calls": calls[kind], "milliseconds": milliseconds[kind]} for kind in sorted(calls)}


def sibling_convs(ensemble: nn.Module, images: Tensor) -> list[list[tuple[nn.Conv2d, Tensor]]]:
    """The convs that have one name in every branch, each with an input."""
    found, hooks = defaultdict(list), []
    for branch in ensemble.branches:
        for name, conv in branch.named_modules():
            if isinstance(conv, nn.Conv2d):
                note = partial(lambda name, conv, args: found[name].append((conv, args[0].shape)), name)
                hooks.append(conv.register_forward_pre_hook(note))
    ensemble(images)
    for hook in hooks:
        hook.remove()
    distinct = {str(siblings): siblings for siblings in found.values()}.values()
    blank = lambda shape: torch.rand(shape).contiguous(memory_format=torch.channels_last)  # noqa: E731
    return [[(conv, blank(shape)) for conv, shape in siblings] for siblings in distinct]


def as_one_layer(convs: list[nn.Conv2d], layers: list[Layer]) -> Layer:
    """Depthwise convs line up. Others differ in the width of a group, so the one layer is dense."""
    first, bias = convs[0], torch.cat([layer.bias for layer in layers])
    if all(layer.weight.shape[1] == 1 for layer in layers):
        weight, groups = torch.cat([layer.weight for layer in layers]), sum(conv.groups for conv in convs)
    else:
        blocks = torch.block_diag(*(layer.ungrouped().weight.flatten(1) for layer in layers))
        weight, groups = blocks.view(len(blocks), -1, *first.kernel_size), 1
    return Layer(weight, bias, groups, first.stride, first.padding, first.dilation)


def separate_and_joined(siblings: list[tuple[nn.Conv2d, Tensor]]) -> tuple[float, float]:
    convs, inputs = map(list, zip(*siblings, strict=True))
    layers = [
        Layer(c.weight, torch.zeros(c.out_channels), c.groups, c.stride, c.padding, c.dilation) for c in convs
    ]
    parts = [partial(OneDnn(layer, (x,)), x) for layer, x in zip(layers, inputs, strict=True)]
    whole = OneDnn(as_one_layer(convs, layers), (torch.cat(inputs, 1),))
    sizes = [conv.out_channels for conv in convs]
    ways = {
        "separate": lambda: [part() for part in parts],
        "joined": lambda: split_channels(whole(torch.cat(inputs, 1)), sizes, 1),
    }
    separate, joined = map(median, take_turns(ways, torch.device("cpu"), seconds=0).values())
    return separate, joined


@torch.no_grad()
def siblings_as_one_call(ensemble: nn.Module, images: Tensor) -> record.Row:
    """Over each distinct set of siblings: the time left if those that gain were joined, as a share."""
    times = [separate_and_joined(siblings) for siblings in sibling_convs(ensemble, images)]
    return {
        "sets": len(times),
        "faster": sum(joined < separate for separate, joined in times),
        "best_ratio": sum(map(min, times)) / sum(separate for separate, _ in times),
    }
