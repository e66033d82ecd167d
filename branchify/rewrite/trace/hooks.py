"""The source's hooks while it is traced.

One that changes a value becomes part of the trace. One that only looks is left for the ensemble to call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

from timm.models import FeatureHooks
from torch import fx, nn

from branchify._utils.closures import rebound
from branchify._utils.introspect import hook_tables
from branchify.nn.programs.operations import expect
from branchify.rewrite.trace.node_facts import DoesNotRun, Untraceable, facts

Hook = Callable[..., Any]


@contextmanager
def hooks_sorted(module: nn.Module, graph: fx.Graph, traced: Callable[[int], None]) -> Iterator[None]:
    """While the module is called, `traced` gets the key of each hook that changes a value."""
    before, after, *backward = tables = hook_tables(module)
    originals = [dict(table) for table in tables]
    for table in (before, after):
        for key, hook in table.items():
            table[key] = partial(_run, hook, table is before, graph, partial(traced, key))
    for table in backward:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, originals, strict=True):
            table.update(hooks)


def _run(hook: Hook, is_pre_hook: bool, graph: fx.Graph, changes: Callable[[], None], *args: Any) -> Any:
    last = next(iter(reversed(graph.nodes)))
    try:
        result = hook(*args)
    except DoesNotRun:
        raise
    except Exception:
        result = None  # it needs real values, as one that logs or stores them does
    added = list(takewhile(lambda node: node is not last, reversed(graph.nodes)))
    given = args[1] if is_pre_hook else args[-1]
    is_handed_back = result is given or (is_pre_hook and len(given) == 1 and result is given[0])
    is_written = any(facts(node).writes for node in added)
    if (result is not None and not is_handed_back) or is_written or is_feature_hook(hook):
        changes()
        return result
    # What it asked about sizes decided nothing.
    for node in added:
        if node.target is expect:
            graph.erase_node(node)
    return None


def is_feature_hook(hook: Hook) -> bool:
    """With these some of timm's backbones collect the maps that they return, so a trace holds their work."""
    return isinstance(getattr(getattr(hook, "func", None), "__self__", None), FeatureHooks)


def run_feature_hooks(layer: nn.Module, args: tuple[Any, ...], result: Any) -> None:
    """For a layer that is recorded as one call, and whose hooks would therefore not run."""
    for hook in filter(is_feature_hook, layer._forward_pre_hooks.values()):
        hook(layer, args)
    for hook in filter(is_feature_hook, layer._forward_hooks.values()):
        hook(layer, args, result)


def originals_of(skeleton: nn.Module, source: nn.Module) -> dict[int, object]:
    """The source's modules and their attributes, by the id of their copies in the skeleton."""
    originals: dict[int, object] = {}
    for copied, module in zip(skeleton.modules(), source.modules(), strict=True):
        originals[id(copied)] = module
        held = ((value, vars(module).get(name)) for name, value in vars(copied).items())
        originals |= {id(twin): value for twin, value in held if _is_record(twin)}
    return originals


def _is_record(value: object) -> bool:
    return isinstance(value, list | dict | set) or hasattr(value, "__dict__")


def bound_to_source(hook: Any, originals: dict[int, object]) -> Any:
    """A hook that the skeleton's forward made would store its gradients where nobody can read them."""
    cells = [cell.cell_contents for cell in getattr(hook, "__closure__", None) or ()]
    held = (*cells, *(getattr(hook, "__defaults__", None) or ()), *getattr(hook, "args", ()))
    if any(isinstance(item, fx.Proxy) for item in held):
        raise Untraceable("gives register_hook a function that holds another tensor. Hook a module instead")
    return rebound(hook, originals)
