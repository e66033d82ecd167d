"""What a forward does to its own module, which happens once in a trace and on every call in a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import fx, nn

from branchify.rewrite.trace.node_facts import Untraceable, is_users


@contextmanager
def stateless(module: nn.Module, stored: Callable[[str], None]) -> Iterator[None]:
    """Refuses a forward that counts its calls or rebinds a buffer. `stored` gets each tensor it keeps."""
    if not is_users(module):
        yield
        return
    attributes, buffers, before = dict(vars(module)), dict(module._buffers), _counters_and_buffers(module)
    try:
        yield
        after = _counters_and_buffers(module)
        kept = [
            name
            for name, value in vars(module).items()
            if isinstance(value, fx.Proxy) and value is not attributes.get(name)
        ]
    finally:
        module._buffers.update(buffers)
        vars(module).update(attributes)
    if changed := [name for name in before if after.get(name, before[name]) != before[name]]:
        raise Untraceable(
            f"assigns to self.{changed[0]}, which a trace would freeze. Update a buffer in place"
        )
    for name in kept:
        stored(name)


def _counters_and_buffers(module: nn.Module) -> dict[str, object]:
    numbers = {name: value for name, value in vars(module).items() if type(value) in (int, float)}
    return numbers | {name: id(buffer) for name, buffer in module._buffers.items()}
