"""How much a file may declare. Each limit is far above any real network, and is checked before allocating."""

import json
from typing import Any

from branchify._utils.checks import MAX_CLASSES
from branchify.nn.plan import Plan

MAX_CONTAINERS = 5_000_000
MAX_DEPTH = 200
MAX_MODULES = 500_000
MAX_STEPS = 20_000
MAX_VALUES = 2**32

# Attributes by which torch's loading, or our commands, size a loop or a tensor.
_LARGEST = {"num_layers": MAX_STEPS, "num_classes": MAX_CLASSES}
# Operations whose whole numbers are all sizes of their result.
_ALLOCATORS = {
    *(f"torch.{name}" for name in ("zeros", "ones", "empty", "rand", "randn", "eye")),
    *("new_zeros", "new_ones", "new_empty", "repeat", "tile"),
}


class TooLarge(Exception):
    """Its text follows the name of the file or the model."""


def require(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise TooLarge(f"has too many {what}: the limit is {limit:,}")


def parse(text: str) -> Any:
    """JSON, whose size is checked before it is parsed and its nesting before anything recurses into it."""
    require("lists and records", text.count("[") + text.count("{"), MAX_CONTAINERS)
    try:
        document = json.loads(text)
    except RecursionError:
        raise TooLarge(f"has too many levels of nesting: the limit is {MAX_DEPTH}") from None
    level, depth = [document] if isinstance(document, list | dict) else [], 0
    while level:
        depth += 1
        require("levels of nesting", depth, MAX_DEPTH)
        for outer in level:
            if isinstance(outer, list) and len(outer) > MAX_STEPS:
                steps = sum(isinstance(item, dict) and "step" in item for item in outer)
                require("steps in one program", steps, MAX_STEPS)
        inside = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [item for items in inside for item in items if isinstance(item, list | dict)]
    return document


def check_declared_sizes(attributes: dict[str, Any]) -> None:
    for name, limit in _LARGEST.items():
        if isinstance(count := attributes.get(name), int):
            require(name.removeprefix("num_"), count, limit)
    for value in attributes.values():
        record = vars(value) if isinstance(value, Plan) else value
        if isinstance(record, dict) and isinstance(size := record.get("input_size"), tuple | list):
            require("values in its input", _product(size), MAX_VALUES)


def check_allocation(target: object, arguments: list[Any]) -> None:
    if isinstance(target, str) and target in _ALLOCATORS:
        require(f"values in a call of {target}", _product(arguments), MAX_VALUES)


def _product(values: Any) -> int:
    product = 1
    for value in values:
        if isinstance(value, int) and value > 0:
            product = min(product * value, MAX_VALUES + 1)  # huge numbers are slow to multiply
    return product
