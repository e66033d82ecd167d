"""Register the source's hooks on the modules that take its modules' places."""

from collections.abc import Callable

from torch import nn

from branchify._utils.introspect import hook_tables
from branchify.nn.layers import GradientHook, Scope
from branchify.rewrite.trace.graphs import Trace
from branchify.rewrite.trace.hooks import is_feature_hook
from branchify.rewrite.trace.node_facts import Region

_HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def copy_hooks(old: nn.Module, new: nn.Module, wanted: Callable[[int], bool] = lambda key: True) -> None:
    """The very same callables, so that what they collect lands where the user looks for it."""
    for old_table, new_table in zip(hook_tables(old), hook_tables(new), strict=True):
        for key, hook in old_table.items():
            # A copy of a module has its own methods for hooks already.
            is_own_method = key in new_table and any(getattr(hook, "__self__", 0) is m for m in old.modules())
            if wanted(key) and not is_own_method:
                new_table[key] = hook
    for name in _HOOK_OPTIONS:
        getattr(new, name).update({key: on for key, on in getattr(old, name).items() if wanted(key)})
    new._is_full_backward_hook = old._is_full_backward_hook


def untraced_hooks(source: nn.Module, path: str, trace: Trace) -> set[int]:
    """The keys of the hooks on a block that its trace does not hold."""
    tables = hook_tables(source.get_submodule(path))
    return {key for table in tables for key in table if (path, key) not in trace.traced_hooks}


def hook_blocks(
    layers: nn.Module, source: nn.Module, trace: Trace, regions: list[Region], split: str, is_trunk: bool
) -> None:
    """Give each of the regions that has hooks a Scope that holds them."""
    for region in regions:
        if not region.path:
            continue
        if region.gradient_hook:
            if (scope := _scope_at(layers, region.path)) is not None:
                scope.register_forward_hook(GradientHook(region.gradient_hook))
            continue
        block, keys = source.get_submodule(region.path), untraced_hooks(source, region.path, trace)
        if split.startswith(f"{region.path}."):
            # The block starts in the trunk and ends in each branch.
            at_start = block._forward_pre_hooks.keys()
            keys = keys & at_start if is_trunk else keys - at_start
        if keys and (scope := _scope_at(layers, region.path)) is not None:
            copy_hooks(block, scope, keys.__contains__)


def hook_layers(layers: nn.Module, source: nn.Module) -> None:
    originals = dict(source.named_modules(remove_duplicate=False))
    for path, module in layers.named_modules():
        if path in originals and not isinstance(module, Scope):
            copy_hooks(originals[path], module)
            for table in hook_tables(module):
                for key in [key for key, hook in table.items() if is_feature_hook(hook)]:
                    del table[key]


def _scope_at(root: nn.Module, path: str) -> Scope | None:
    """None where the path leads into a module that is called as it is."""
    for name in path.split("."):
        if name not in root._modules:
            root.add_module(name, Scope())
        root = root.get_submodule(name)
        if not isinstance(root, Scope):
            return None
    return root if isinstance(root, Scope) else None
