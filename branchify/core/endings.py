"""Whether a model ends in its own softmax or sigmoid, read from a graph of autograd, fx or ONNX."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

N = TypeVar("N")
Link = Literal["softmax", "sigmoid", "unclear"]

# Names are in lower case without underscores, so that one pattern serves the three kinds of graph.
_LINKS: dict[str, Link] = {
    "softmax": "softmax",
    "softmax2d": "softmax",
    "sigmoid": "sigmoid",
    "exp": "unclear",  # a softmax or sigmoid may be written out
    "wrapper": "unclear",
}
# These move, pick, bound or average their first input, so probabilities stay probabilities.
_CARRIERS = re.compile(
    "identity|alias|clone|contiguous|cast|to(copy)?|float|double|half"
    "|(unsafe)?view|reshape.*|flatten|(un)?squeeze|permute|transpose|expand|flip"
    "|getitem|select|slice|narrow|index(select)?|gather|unbind|chunk|split.*"
    "|clamp(min|max)?|clip|(reduce|a)?(mean|max|min)|.*(avg|average|max)pool.*|interpolate|upsampl.*|resize"
)
_JOINS = re.compile("stack|(con)?cat")
# As in p + eps, 1 - p and (p + q) / 2. Not p - c, which makes a bounded logit.
_ARITHMETIC = re.compile("add|rsub|mul|(true)?div|reciprocal|(reduce)?sum")
_ROUNDING = 1e-3  # more than the eps that a model adds to keep a logarithm finite


@dataclass(frozen=True)
class Ending:
    link: Link  # with "unclear", only the values can tell
    is_altered: bool  # by arithmetic, after which the values may be probabilities no longer


def ending_of(last: N, name_of: Callable[[N], str], inputs_of: Callable[[N], Sequence[N]]) -> Ending | None:
    """None if a path to the output meets no softmax or sigmoid, as that of scores under attention does.

    `inputs_of` leaves out constants.
    """

    def name(node: N) -> str:
        return name_of(node).lower().replace("_", "")

    links: set[Link] = set()
    pending, seen, is_altered = [last], {last}, False
    while pending:
        node = pending.pop()
        operation, inputs = name(node), inputs_of(node)
        if operation == "exp" and inputs and name(inputs[0]) in ("logsoftmax", "logsigmoid"):
            operation = name(inputs[0]).removeprefix("log")
        if operation in _LINKS:
            links.add(_LINKS[operation])
            continue
        if _CARRIERS.fullmatch(operation):
            inputs = inputs[:1]
        elif _ARITHMETIC.fullmatch(operation):
            is_altered = True
        elif not _JOINS.fullmatch(operation):
            return None
        pending += [source for source in inputs if source not in seen]
        seen.update(inputs)
    # Of a mixture, as much is known as of its least certain part.
    order: tuple[Link, ...] = "unclear", "sigmoid", "softmax"
    return next((Ending(link, is_altered) for link in order if link in links), None)


def ending_in_history(outputs: Tensor) -> Ending | None:
    return None if outputs.grad_fn is None else ending_of(outputs.grad_fn, _operation_of, _sources_of)


def _operation_of(node: Node) -> str:
    # torch.compile, DDP and backward hooks each hide what came before them.
    return "wrapper" if isinstance(node, BackwardCFunction) else re.sub(r"Backward\d*$", "", node.name())


def _sources_of(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def within_zero_and_one(values: Tensor) -> bool:
    return not values.is_meta and bool(((values >= 0) & (values <= 1 + _ROUNDING)).all())
