"""What a forward does to its own module, which happens once in a trace and on every call in a run."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

from torch import Tensor, fx, nn

from branchify.rewrite.trace.node_facts import Untraceable, facts, is_users, storage

_BOOKKEEPING = vars(nn.Module()).keys()


@contextmanager
def stateless(
    module: nn.Module, stored: Callable[[str], None], undo: list[Callable[[], None]]
) -> Iterator[None]:
    """Refuses a forward that counts its calls or rebinds a buffer. `stored` gets each tensor it keeps.

    The modules around it may still read those, so putting its attributes back is left to `undo`.
    """
    if not is_users(module):
        yield
        return
    attributes, buffers, entered = dict(vars(module)), dict(module._buffers), len(undo)
    contents = {
        name: copy(value)
        for name, value in own_attributes(module).items()
        if type(value) in (list, dict, deque)
    }
    try:
        yield
        changed = [
            name for name, value in own_attributes(module).items() if _counted(attributes.get(name), value)
        ]
        changed += [name for name, old in buffers.items() if not _is_same(old, module._buffers.get(name))]
    finally:
        before = attributes | contents
        kept = [
            name
            for name, value in own_attributes(module).items()
            if _tensor_ids(value) - _tensor_ids(before.get(name))
        ]
        module._buffers.update(buffers)
        refills = [partial(_refill, attributes[name], contents[name]) for name in kept if name in contents]
        # Ahead of the inner modules' entries, so that the oldest state is put back last.
        undo[entered:entered] = [partial(vars(module).update, attributes), *refills]
    if changed:
        raise Untraceable(
            f"assigns to self.{changed[0]}, which a trace would freeze. Update a buffer in place"
        )
    for name in kept:
        stored(name)


def _refill(container: Any, contents: Any) -> None:
    """In place, since several modules may share it."""
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


def own_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def _counted(old: object, new: object) -> bool:
    return {type(old), type(new)} <= {int, float} and new is not old and new != old


def _is_same(old: Tensor | None, new: object) -> bool:
    """`self.count += 1` works in place, and then assigns the buffer to its own name."""
    value = facts(new.node).value if isinstance(new, fx.Proxy) else new
    if isinstance(old, Tensor) and isinstance(value, Tensor):
        return storage(value) == storage(old) and (value.shape, value.stride()) == (old.shape, old.stride())
    return new is old


def _tensor_ids(value: object) -> set[int]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | deque):
        return {key for item in value for key in _tensor_ids(item)}
    is_tensor = isinstance(value, fx.Proxy) and isinstance(facts(value.node).value, Tensor)
    return {id(value)} if is_tensor else set()


def settings(model: nn.Module) -> dict[tuple[str, str], object]:
    """The plain numbers and flags of every module, by its path and their name."""
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in own_attributes(module).items()
        if isinstance(value, int | float | str | None)
    }
