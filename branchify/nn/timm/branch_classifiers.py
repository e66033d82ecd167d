"""The layers that make a branch's main output: find them, call them as one, and make new ones."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from branchify.core.outputs import main_item
from branchify.errors import BranchifyError
from branchify.nn.layers import GroupedLinear
from branchify.nn.programs.steps import Program, Ref, steps_in
from branchify.nn.programs.subnet import Subnet

_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LINEARS = (nn.Linear, GroupedLinear)


def classifier_steps(branch: Subnet, training: bool) -> list[int]:
    """The steps nearest to the main output that apply a matrix or a kernel, in order."""
    program = branch.program(training)
    found, pending = [], {_main_step(program, program[-1].args[0])}
    while pending:
        pending.remove(index := max(pending))
        step = program[index]
        weights = _member(branch, step.target).parameters() if step.op == "call_module" else ()
        if any(map(_is_matrix, weights)) or _reads_a_matrix(branch, program, index):
            found.append(index)
        elif _passes_values_on(program, index):
            pending.update(steps_in((step.args, step.kwargs)))
    return found[::-1]


def _main_step(program: Program, result: Any) -> int:
    while not isinstance(result, Ref):
        result = main_item(result)
    step = program[result.step]
    is_record = isinstance(step.target, type)  # a named tuple is built by a step of its own
    return _main_step(program, step.kwargs or step.args) if is_record else result.step


def _passes_values_on(program: Program, index: int) -> bool:
    step = program[index]
    return step.target != "size" and not (step.target == "getattr" and step.args[1] in ("shape", "device"))


def _reads_a_matrix(branch: Subnet, program: Program, index: int) -> bool:
    """As `F.linear(x, F.normalize(self.weight))` does."""

    def is_made_of_one(source: int) -> bool:
        step = program[source]
        if step.op == "get_attr":
            return _is_matrix(_member(branch, step.target))
        first = step.args[0] if step.args else None
        return step.op != "call_module" and isinstance(first, Ref) and is_made_of_one(first.step)

    return any(map(is_made_of_one, steps_in((program[index].args[1:], program[index].kwargs))))


def _is_matrix(tensor: object) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.ndim > 1


def _member(branch: Subnet, path: object) -> Any:
    return attrgetter(str(path))(branch)


def classifier_paths(branch: Subnet) -> list[str]:
    steps = [branch.program(False)[index] for index in classifier_steps(branch, training=False)]
    for step in steps:
        if step.op != "call_module" or not isinstance(_member(branch, step.target), _CONVS + _LINEARS):
            raise BranchifyError(
                f"The model's output is made by {step.target}, which is not a linear or conv layer. "
                "Change the source's head, and transform that."
            )
    return list(dict.fromkeys(str(step.target) for step in steps))


def classifier_input(branch: Subnet, training: bool) -> tuple[int, int]:
    """The step of the one classifier, and the step that it reads."""
    program, steps = branch.program(training), classifier_steps(branch, training)
    if len(steps) != 1:
        raise _several([str(program[step].target) for step in steps])
    return steps[0], steps_in(program[steps[0]].args)[0]


def _several(paths: list[str]) -> BranchifyError:
    return BranchifyError(
        f"The model's output is made by {len(paths)} layers ({', '.join(paths)}), so no one tensor is its "
        "classifier's input. Read theirs with register_forward_pre_hook."
    )


def side_by_side(inputs: Sequence[Tensor], is_conv: bool) -> Tensor:
    """The branches' classifier inputs as one tensor. As in timm, maps of one pixel are flattened."""
    joined = torch.cat(list(inputs), 1 if is_conv else -1)
    return joined.flatten(1) if is_conv and all(length == 1 for length in joined.shape[2:]) else joined


def is_conv(layer: object) -> bool:
    return isinstance(layer, _CONVS)


def input_width(layer: Any) -> int:
    return int(layer.in_channels if is_conv(layer) else layer.in_features)


def with_outputs(old: Any, outputs: int) -> nn.Module:
    """A newly drawn layer that reads what `old` does. With no outputs it only records what that is."""
    options = {"bias": old.bias is not None, "device": old.weight.device, "dtype": old.weight.dtype}
    kind: Any = next((kind for kind in _CONVS if isinstance(old, kind)), nn.Linear)
    if is_conv(old):
        geometry = ["kernel_size", "stride", "padding", "dilation", "padding_mode"]
        options |= {name: getattr(old, name) for name in geometry + ["output_padding"] * old.transposed}
    new: nn.Module = kind(input_width(old), max(outputs, 1), **options).train(old.training)
    if not outputs:
        for name, parameter in list(new.named_parameters()):
            setattr(new, name, nn.Parameter(parameter.new_empty([0] * parameter.ndim), requires_grad=False))
    return new


class Classifiers(nn.Module):
    """The branches' own classifiers, seen as one layer that reads their inputs side by side."""

    def __init__(self, branches: Sequence[Subnet], head: Callable[[Tensor], Tensor], classes: int) -> None:
        super().__init__()
        self.paths = classifier_paths(branches[0])
        self.layers = nn.ModuleList(branch.get_submodule(path) for branch in branches for path in self.paths)
        self.head = head
        self.widths = [input_width(branch.get_submodule(self.paths[0])) for branch in branches]
        self.in_features, self.out_features = sum(self.widths), classes

    def forward(self, pre_logits: Tensor) -> Tensor:
        if len(self.paths) != 1:
            raise _several(self.paths)
        first: Any = self.layers[0]
        was_flattened = is_conv(first) and pre_logits.ndim == 2
        if was_flattened:
            pre_logits = pre_logits.reshape(*pre_logits.shape, *(1 for _ in first.kernel_size))
        parts = pre_logits.split(self.widths, 1 if is_conv(first) else -1)
        logits = self.head(torch.stack([layer(part) for layer, part in zip(self.layers, parts, strict=True)]))
        return logits.flatten(1) if was_flattened else logits
