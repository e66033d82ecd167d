"""Check a trace of users' own code against a real run: Python can tell a stand-in from a tensor."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from branchify._utils.introspect import first_weight, own_tensors, private_copy
from branchify.rewrite.trace.node_facts import Call, facts, is_users


def first_unfaithful(
    source: nn.Module, skeleton: nn.Module, graph: fx.Graph, calls: Sequence[Call]
) -> str | None:
    """The path of the first module whose traced result is not its real one, in eval mode.

    `calls` are in the order in which they returned, so an inner module comes before those around it.
    """
    weight = first_weight(source)
    if weight.is_meta or not any(map(is_users, source.modules())):
        return None
    shape = facts(next(iter(graph.nodes))).value.shape
    images = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(weight)
    try:
        real = _real_results(private_copy(source), images.clone())
    except Exception:
        return None  # with nothing to compare, the checks on shapes must do
    # A result is compared when its call ends, since it may still change in place until then.
    ends = {call: node for node in graph.nodes for call in facts(node).calls}
    expected: dict[fx.Node, list[tuple[Call, Tensor]]] = defaultdict(list)
    for call in calls:
        result = real[call.path].popleft() if real[call.path] else None
        if result is not None and isinstance(call.result, fx.Proxy) and call.result.node.users:
            expected[ends.get(call, call.result.node)].append((call, result))

    model = private_copy(source)
    model.eval()
    for name, constant in own_tensors(skeleton):
        if not hasattr(model, name):
            setattr(model, name, constant.to(weight.device))
    comparison = _Comparison(model, graph, expected)
    try:
        with _repeatable():
            comparison.run(images)
    except Exception:
        return comparison.suspect
    return None


@contextmanager
def _repeatable() -> Iterator[None]:
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=range(torch.cuda.device_count() * torch.cuda.is_initialized())),
    ):
        torch.manual_seed(0)
        yield


def _real_results(model: nn.Module, images: Tensor) -> dict[str, deque[Tensor | None]]:
    results: dict[str, deque[Tensor | None]] = defaultdict(deque)
    for path, module in model.named_modules():
        if is_users(module) or module is model:
            module.register_forward_hook(
                lambda _module, _args, result, path=path: results[path].append(
                    result.clone() if isinstance(result, Tensor) else None
                )
            )
    model.eval()
    with _repeatable():
        model(images)
    return results


class _Comparison(fx.Interpreter):
    """Raises at the first difference, with `suspect` naming the module."""

    def __init__(
        self, model: nn.Module, graph: fx.Graph, expected: dict[fx.Node, list[tuple[Call, Tensor]]]
    ) -> None:
        super().__init__(model, graph=graph)
        self.expected, self.suspect = expected, ""
        self.results = dict.fromkeys(call.result.node for pairs in expected.values() for call, _ in pairs)

    def run_node(self, n: fx.Node) -> Any:
        self.suspect = facts(n).path
        result = super().run_node(n)
        if n in self.results:
            self.results[n] = result
        for call, real in self.expected.get(n, ()):
            self.suspect = call.path
            torch.testing.assert_close(
                self.results[call.result.node], real, rtol=1e-2, atol=1e-4, equal_nan=True
            )
        return result
