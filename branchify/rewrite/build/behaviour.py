"""Give a new ensemble what its source does beside computing, and say what it cannot have."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from timm.models import group_parameters
from torch import nn

from branchify._utils.introspect import tensors_of
from branchify.nn.ensemble import Ensemble
from branchify.nn.plan import Deviation, describe_deviations
from branchify.nn.programs.subnet import Subnet
from branchify.rewrite.build.hooks import copy_hooks, untraced_hooks
from branchify.rewrite.trace.graphs import Trace
from branchify.rewrite.trace.node_facts import facts, storage

_THAWED = "frozen in the source, but the branches have their own, which train"
_UNTIED = "used before and after the split, so the trunk and each branch have copies that train apart"


def keep_behaviour(ensemble: Ensemble, source: nn.Module, trace: Trace, *, is_fresh: bool) -> None:
    """`is_fresh` says that the branches' weights were drawn anew, so that nothing in them may be frozen."""
    copy_hooks(source, ensemble, untraced_hooks(source, "", trace).__contains__)
    _keep_optimizer_hints(ensemble, source)
    # A model that is frozen throughout was loaded for inference, which says nothing about training it.
    is_for_inference = not any(parameter.requires_grad for parameter in source.parameters())
    thawed: list[str] = []
    for part in (ensemble.trunk, *ensemble.branches):
        assert isinstance(part, Subnet)
        is_branch = part is not ensemble.trunk
        thawed += _keep_frozen(part, trace.skeleton, thaw_all=is_branch and (is_fresh or is_for_inference))
        thawed += _keep_modes(part, source, trace, is_fresh=is_branch and is_fresh)
        _keep_weight_hooks(part, source)

    notes = [Deviation(path, _THAWED) for path in dict.fromkeys(thawed)]
    losses = [*trace.losses.items(), *((path, _UNTIED) for path in _held_on_both_sides(ensemble, trace))]
    lost = [Deviation(path or "forward", loss) for path, loss in losses]
    for line in describe_deviations(lost if is_fresh or is_for_inference else lost + notes, most_places=3):
        warnings.warn(f"The ensemble differs from its source at {line}.", stacklevel=2)
    ensemble.plan = replace(ensemble.plan, deviations=(*ensemble.plan.deviations, *notes, *lost))


def _keep_optimizer_hints(ensemble: Ensemble, source: Any) -> None:
    """What timm's optimizer factory asks a model. Without an answer, the plan's stages give the depths."""
    numbers: list[dict[str, int]] = []
    with suppress(Exception):  # a model has many ways to say that it has no answer, an assert among them
        for coarse in (False, True):
            numbers.append(group_parameters(source, source.group_matcher(coarse=coarse), reverse=True))
    if numbers:
        ensemble._layer_numbers = numbers[0], numbers[-1]  # some have only the fine grouping
    if callable(getattr(source, "no_weight_decay", None)):
        ensemble._undecayed = tuple(
            sorted(name for name in source.no_weight_decay() if isinstance(name, str))
        )


def _held_on_both_sides(ensemble: Ensemble, trace: Trace) -> list[str]:
    """The source's weights, and the buffers that it updates, which the split has to copy."""
    old = dict(trace.skeleton.named_parameters(remove_duplicate=False))
    written = {storage(tensor) for node in trace.train_graph.nodes for tensor in facts(node).writes}
    buffers = trace.skeleton.named_buffers(remove_duplicate=False)
    changing = old | {
        name: b for name, b in buffers if storage(b) in written or name.endswith("running_mean")
    }
    in_trunk = {id(changing[name]) for name, _ in tensors_of(ensemble.trunk) if name in changing}
    return [name for name, _ in tensors_of(ensemble.branches[0]) if id(changing.get(name)) in in_trunk]


def _keep_frozen(part: Subnet, skeleton: nn.Module, thaw_all: bool) -> Iterator[str]:
    """Yields the layers that train although the source's do not."""
    old = dict(skeleton.named_parameters(remove_duplicate=False))
    for path, module in part.named_modules():
        own = dict(module.named_parameters(path, recurse=False))
        frozen = [parameter for name, parameter in own.items() if not old[name].requires_grad]
        # A layer that lost some of its inputs has to learn to do without them.
        lost_inputs = any(p.shape[1:] != old[name].shape[1:] and p.ndim > 1 for name, p in own.items())
        if not thaw_all and not lost_inputs:
            for parameter in frozen:
                parameter.requires_grad_(False)
        if any(parameter.requires_grad for parameter in frozen):
            yield path or "forward"


def _keep_modes(part: Subnet, source: nn.Module, trace: Trace, is_fresh: bool) -> list[str]:
    """Follow the source's own `train()`, and its present modes. Gives the norms that no longer stay fixed."""
    modules = {path: module for path, module in part.named_modules() if path}
    # New statistics have to be measured before they can be kept.
    unmeasured = {path for path, module in modules.items() if is_fresh and _has_statistics(module)}
    restarted = [path for path, module in modules.items() if path in unmeasured and _restart(module)]
    part.pin_modes(
        [path for path in trace.always_eval if path in modules and path not in unmeasured],
        [path for path in trace.always_train if path in modules],
    )
    part.train(source.training)
    for path, old in source.named_modules():
        if path in modules and path not in unmeasured:
            modules[path].training = old.training
    return [path for path in trace.always_eval if path in unmeasured] + restarted


def _has_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase) and module.running_mean is not None


def _restart(norm: Any) -> bool:
    """A momentum of 0, or tracking that was switched off, would keep new statistics at 0 and 1 for ever."""
    was_stopped = norm.momentum == 0 or not norm.track_running_stats
    if was_stopped:
        norm.momentum, norm.track_running_stats = norm.momentum or 0.1, True
    return was_stopped


def _keep_weight_hooks(part: Subnet, source: nn.Module) -> None:
    old = dict(source.named_parameters(remove_duplicate=False))
    for name, parameter in part.named_parameters():
        has_them = parameter._backward_hooks or parameter._post_accumulate_grad_hooks  # if it is shared
        if has_them or not parameter.requires_grad:
            continue
        for hook in (old[name]._backward_hooks or {}).values():
            parameter.register_hook(hook)
        for hook in (old[name]._post_accumulate_grad_hooks or {}).values():
            parameter.register_post_accumulate_grad_hook(hook)
