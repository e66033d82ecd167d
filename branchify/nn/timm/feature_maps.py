"""Find each branch's last feature map, where timm divides a network into its features and its head.

It is read from the programs and their shapes, so an ensemble from any file has one.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypedDict

from torch import Tensor, nn

from branchify._utils.dry_run import RunFailed, dry_run
from branchify._utils.introspect import hook_tables, private_copy
from branchify.errors import BranchifyError
from branchify.nn.programs.steps import Program, last_reads, steps_in
from branchify.nn.timm.branch_classifiers import classifier_steps

_BATCH = 11  # unlike any other size that a forward is likely to keep
_ROOMY = 224  # at this length no network has shrunk its maps to one pixel before it pools them


class FeatureMaps(TypedDict):
    """In one mode's program. It is plain data, and is stored with the ensemble."""

    step: int
    axis: int
    widths: list[int]  # of each branch's map
    batch_sizes: list[int]  # earlier steps that give the batch size to later ones
    is_bypassed: bool  # whether later steps read anything else from before


def find_feature_maps(ensemble: nn.Module, input_size: Sequence[int]) -> list[FeatureMaps]:
    """For eval mode, then for train mode."""
    weightless = private_copy(ensemble, "meta")
    channels, *lengths = input_size
    roomy = (channels, *(max(length, _ROOMY) for length in lengths))
    for size in dict.fromkeys([roomy, tuple(input_size)]):
        with suppress(RunFailed):
            return dry_run(weightless, size, _in_both_modes)
    try:
        return dry_run(ensemble, tuple(input_size), _in_both_modes)
    except RunFailed as failure:
        if isinstance(failure.__cause__, BranchifyError):
            raise failure.__cause__ from None
        raise BranchifyError(f"The ensemble does not run at its own input size: {failure}.") from failure


def _in_both_modes(copy: Any, one_input: Tensor) -> list[FeatureMaps]:
    for module in copy.modules():
        hook_tables(module)[1].clear()  # a user's forward hooks would collect these blank maps
    inputs, found = one_input.repeat_interleave(_BATCH, 0), []
    for training in (False, True):
        # The program changes, and the layers stay in eval mode.
        for part in (copy.trunk, *copy.branches):
            part.training = training
        last = max(classifier_steps(copy.branches[0], training), default=1)
        shared = copy.trunk(inputs)
        values = [branch.run_steps(range(last), {0: shared}, range(last)) for branch in copy.branches]
        found.append(_last_map(copy.branches[0].program(training), last, values, inputs.ndim))
    return found


def _last_map(program: Program, classifier: int, values: list[Sequence[Any]], rank: int) -> FeatureMaps:
    first = values[0]
    tensors = [step for step in _sources_of(program, classifier) if _is_batch(first[step])]
    if not tensors:
        raise BranchifyError(
            "Before their classifier the branches compute no features with a row for each input. Choose an "
            "earlier split. If the model folds frames or crops into the batch, read its maps with a hook."
        )
    maps = [step for step in tensors if sum(length > 1 for length in first[step].shape[1:]) > 1]
    last_layer = max((step for step in maps if program[step].op == "call_module"), default=0)
    later = [step for step in maps if step >= last_layer]
    # A map that is flattened on its way to the pooling has another rank. So has a map of tokens.
    candidates = [step for step in later if first[step].ndim == rank] or later or tensors[:1]
    # A pooling such as GeM makes maps of its own, and reads sizes or weights between them.
    step = max([step for step in candidates if not _is_bypassed(program, step, first)] or candidates)
    pooled = next((first[after] for after in tensors if after > step and first[after].ndim == 2), first[step])
    axis = _channel_axis([branch[step] for branch in values], pooled)
    return FeatureMaps(
        step=step,
        axis=axis,
        widths=[branch[step].shape[axis] for branch in values],
        batch_sizes=[other for other in _read_across(program, step) if _is_batch_size(first[other])],
        is_bypassed=_is_bypassed(program, step, first),
    )


def _read_across(program: Program, step: int) -> list[int]:
    """The steps before this one that are read after it."""
    return [earlier for earlier, read in last_reads(program).items() if earlier < step < read]


def _is_bypassed(program: Program, step: int, values: Sequence[Any]) -> bool:
    return not all(_is_batch_size(values[other]) for other in _read_across(program, step))


def _is_batch_size(value: object) -> bool:
    return type(value) is int and value == _BATCH


def _sources_of(program: Program, index: int) -> list[int]:
    """The steps that it depends on, in order."""
    needed = {index}
    for position in reversed(range(index + 1)):
        if position in needed:
            needed.update(steps_in((program[position].args, program[position].kwargs)))
    return sorted(needed - {index})


def _is_batch(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1 and len(value) == _BATCH


def _channel_axis(maps: list[Tensor], pooled: Tensor) -> int:
    """Channels come last in a map of tokens, and in a few networks' maps of pixels."""
    if len({one.shape[1:-1] for one in maps}) > 1:
        return 1
    differ_at_the_end = len({one.shape[-1] for one in maps}) > 1
    ends_in_the_width = pooled.ndim == 2 and maps[0].shape[-1] == pooled.shape[1] != maps[0].shape[1]
    return -1 if differ_at_the_end or ends_in_the_width else 1
