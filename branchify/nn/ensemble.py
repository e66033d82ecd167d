"""The module that `transform` returns."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.pickling import stored
from branchify.core.answer import Answer
from branchify.core.outputs import main_output, map_outputs, stack_members, with_batch_axis
from branchify.core.records import OutputClasses, as_dicts, as_records
from branchify.core.task import Task
from branchify.errors import BranchifyError
from branchify.nn.heads import MeanHead
from branchify.nn.plan import Plan
from branchify.nn.timm.interface import TimmInterface


@stored
class Ensemble(TimmInterface):
    """A shared trunk, N branches and a head that combines their outputs. Make one with `transform`."""

    noun = "an ensemble"
    gives_features = False
    # How the source is called. The defaults serve ensembles that were stored without these.
    _input_name = "x"
    _defaults: Mapping[str, Any] = {}
    _output_classes = OutputClasses()

    # Present when the source had them.
    pretrained_cfg: dict[str, Any]
    default_cfg: dict[str, Any]
    # Present after `train`.
    class_names: list[str]
    preprocessing: dict[str, Any]  # arguments of timm.data.create_transform
    held_out_from: str | None  # the fingerprint of the data, if `train` had to divide it

    def __init__(
        self, trunk: nn.Module, branches: Iterable[nn.Module], head: nn.Module, plan: Plan, num_classes: int
    ) -> None:
        super().__init__()
        self.trunk = trunk
        self.branches = nn.ModuleList(branches)
        self.head = head
        self.plan = plan
        self.num_classes = num_classes

    @property
    def has_members(self) -> bool:
        """After `reset_classifier(0)` it gives its branches' features side by side, as one tensor."""
        return self.num_classes != 0 or self.gives_features

    def be_called_as(
        self, input_name: str, defaults: dict[str, Any], output_classes: dict[str, type]
    ) -> None:
        """Take the source's name for its input, its other arguments' defaults, and its dataclasses."""
        self._input_name, self._defaults = input_name, defaults
        if output_classes:
            self._output_classes = OutputClasses(output_classes)

    def forward(self, x: Tensor | None = None, members: bool = False, **named: Any) -> Any:
        """What the source returns, be it a tensor, tuple, dict or dataclass, combined over the branches.

        The input may be given by the source's name for it. With `members` nothing is combined, and each
        tensor has a leading axis for the branch.
        """
        if x is None or named:
            x = self._input_among(x, named)
        if not self.has_members:
            if members:
                raise BranchifyError("The ensemble has no classifier. Give it one with reset_classifier.")
            return self._forward_without_classifier(x)
        features, branches = self.trunk(x), self._subnets()
        if not members and self._can_join():
            # The tail is affine, so its result on the mean is the mean of its results.
            reached = [branch(features, to_tail=True) for branch in branches]
            means = (torch.stack(alike).mean(0) for alike in zip(*reached, strict=True))
            return self._as_returned(branches[0].run_tail(*means))
        return self._finish([branch(features) for branch in self.branches], x.shape[0], members)

    def answer(self, x: Tensor, task: Task) -> Answer:
        if not self.has_members:
            return Answer.of(self(x), task, x.shape[0])
        members = self(x, members=True)
        return Answer.of(self.combine(members, x.shape[0]), task, x.shape[0], members)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        try:
            self._require_one_tail(state_dict)
            return super().load_state_dict(state_dict, strict, assign)
        except RuntimeError as error:
            error.add_note(_how_to_load(state_dict))
            raise

    def _input_among(self, x: Tensor | None, named: dict[str, Any]) -> Tensor:
        x = named.pop(self._input_name, None) if x is None else x
        if x is None:
            raise BranchifyError(f"The ensemble needs its input, first or as {self._input_name}=.")
        for name, value in named.items():
            default = self._defaults.get(name, ...)
            is_off = default is None and value is False  # transformers leaves its switches at None
            if isinstance(value, Tensor) or not (value == default or is_off):
                raise BranchifyError(
                    f"The ensemble was made from a call without {name}, and cannot take it now. Leave it "
                    "out, or transform a module whose forward passes it to the source."
                )
        return x

    def _as_returned(self, output: Any) -> Any:
        return as_records(output, self._output_classes) if self._output_classes else output

    def _can_join(self) -> bool:
        branches = self._subnets()
        if not (self.plan and self.plan.tail and isinstance(self.head, MeanHead)):
            return False
        return all(branch.can_join(branches[0]) for branch in branches)

    def _require_one_tail(self, state_dict: Mapping[str, Any]) -> None:
        """torch would load each branch's classifier over the one before."""
        for layer in self.plan.tail.layers if self.plan.tail else ():
            is_one_layer = len({branch.get_submodule(layer.path) for branch in self.branches}) == 1
            if is_one_layer and not _is_shared(state_dict, f"{layer.path}.weight"):
                raise RuntimeError(f"These branches share {layer.path}, and the weights have one for each.")

    def _finish(self, outputs: list[Any], batch: int, members: bool) -> Any:
        is_structure = isinstance(outputs[0], tuple | list | dict)
        stacked = stack_members(outputs) if is_structure else torch.stack(outputs)
        return self._as_returned(stacked) if members else self.combine(stacked, batch)

    def combine(self, members: Any, batch: int) -> Any:
        """The head combines the main output. Any others are averaged."""
        members = as_dicts(members) if self._output_classes else members
        if not isinstance(members, tuple | list | dict):
            return self._apply_head(members, batch)
        main = main_output(members)
        combined = map_outputs(
            lambda one: self._apply_head(one, batch) if one is main else one.mean(0), members
        )
        return self._as_returned(combined)

    def _apply_head(self, members: Tensor, batch: int) -> Any:
        if isinstance(self.head, MeanHead) or not isinstance(members, Tensor):
            return self.head(members)
        # A learned head needs the axes that a final squeeze() takes away.
        shape = with_batch_axis(members[0], batch).shape
        return self.head(members.reshape(-1, *shape)).reshape(members.shape[1:])


def _is_shared(state_dict: Mapping[str, Any], name: str) -> bool:
    first, second = (state_dict.get(f"branches.{index}.{name}") for index in (0, 1))
    return first is None or second is None or first.is_meta or torch.equal(first, second)


def _how_to_load(state_dict: Mapping[str, Any]) -> str:
    """The names of the weights show where their ensemble was split."""
    in_trunk = [name.removeprefix("trunk.") for name in state_dict if name.startswith("trunk.")]
    first = next((name for name in state_dict if name.startswith("branches.0.")), "").split(".")[2:-1]
    around = (".".join(first[:depth]) for depth in range(1, len(first) + 1))
    split = next((path for path in around if not any(name.startswith(f"{path}.") for name in in_trunk)), None)
    place = f', split="{split}"' if split else ""
    return (
        "These weights fit only an ensemble with the plan that they were trained in. Transform with the same "
        f'options as then, and init="fresh"{place}. If this release fitted them, use '
        'init="fit" there; for weights from the first release, add widths="legacy". '
        "branchify.save and load keep the plan with the weights."
    )
