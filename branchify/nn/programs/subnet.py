"""The trunk or a branch: layers under their names in the source, and a program that calls them."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import nn

from branchify._utils.introspect import hook_tables
from branchify._utils.pickling import stored
from branchify.nn.layers import Scope
from branchify.nn.programs.checkpointing import even_segments
from branchify.nn.programs.codegen import Code, compile_steps
from branchify.nn.programs.steps import Block, Program, infer_block, last_reads

_DERIVED = ("_run_eval", "_run_train", "_run_to_tail", "_run_tail", "_special_code", "_scope_hooks")
Rows = tuple[tuple[Any, ...], ...]


@stored
class Subnet(nn.Module):
    """Runs one program in eval mode and another in train mode, over the same layers.

    An fx.GraphModule holds a single graph and is traced anew when unpickled; a program is only data.
    """

    # The defaults serve ensembles that were stored without these.
    _eval_blocks: Rows | None = None
    _train_blocks: Rows | None = None  # None where they are those of eval mode
    _checkpointing = False
    _always_eval: tuple[str, ...] = ()
    _always_train: tuple[str, ...] = ()
    _tail_start: int | None = None  # the step of the eval program from which all branches are one

    def __init__(
        self,
        layers: nn.Module,
        eval_program: Program,
        train_program: Program,
        eval_blocks: Sequence[Block] = (),
        train_blocks: Sequence[Block] = (),
    ) -> None:
        super().__init__()
        self._modules.update(layers._modules)
        self._parameters.update(layers._parameters)
        self._buffers.update(layers._buffers)
        self._non_persistent_buffers_set.update(layers._non_persistent_buffers_set)
        self._eval_program = eval_program
        self._train_program = None if train_program == eval_program else train_program
        self._eval_blocks = tuple(map(tuple, eval_blocks))
        self._train_blocks = None if train_blocks == eval_blocks else tuple(map(tuple, train_blocks))
        self._checkpointing = any(block.path is None for block in (*eval_blocks, *train_blocks))
        self._generate_code()

    def forward(self, x: Any, to_tail: bool = False) -> Any:
        """With `to_tail`, a tuple of the features that the shared tail reads."""
        if to_tail:
            return self._run_to_tail(self, x)
        if any(self._scope_hooks):
            return self.run_steps(range(len(self.program(self.training))), {0: x})
        return self._run_train(self, x) if self.training else self._run_eval(self, x)

    def run_tail(self, *features: Any) -> Any:
        return self._run_tail(self, *features)

    def share_tail(self, start: int, first: "Subnet") -> None:
        """From this step on, call the very layers of the `first` branch. The steps must be affine."""
        self._tail_start = start
        self._generate_code()
        for path in self.tail_paths():
            self.set_submodule(path, first.get_submodule(path))

    def tail_paths(self) -> list[str]:
        """The layers of the shared tail."""
        steps = self._eval_program[self._tail_start :] if self._tail_start else ()
        return [str(step.target) for step in steps if step.op == "call_module"]

    def can_join(self, first: "Subnet") -> bool:
        """Whether the tail may run once, on the branches' mean. In training each branch needs its own run."""
        if not self._tail_start or self.training or any(self._scope_hooks):
            return False
        return all(self.get_submodule(path) is first.get_submodule(path) for path in self.tail_paths())

    def program(self, training: bool) -> Program:
        return (self._train_program if training else None) or self._eval_program

    def run_steps(self, steps: range, given: Mapping[int, Any], wanted: Sequence[int] | None = None) -> Any:
        """A part of this mode's program. Gives the results of the `wanted` steps, or else its output."""
        hooked = [path for path, scope in self._scopes() if any(hook_tables(scope))]
        key = (self.training, steps.start, steps.stop, tuple(hooked), tuple(given), tuple(wanted or ()))
        if key not in self._special_code:
            program, blocks = self.program(self.training), self._blocks(self.training, hooked)
            self._special_code[key] = compile_steps(program, self, blocks, steps, list(given), wanted)
        return self._special_code[key](self, *given.values())

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        pinned = set(self._always_eval if mode else self._always_train)
        for path, module in self.named_modules() if pinned else ():
            if path in pinned:
                module.training = not mode
        return self

    def pin_modes(self, always_eval: Sequence[str], always_train: Sequence[str]) -> None:
        """Name the modules that `train()` leaves in eval mode, and those that `eval()` leaves training."""
        self._always_eval, self._always_train = tuple(always_eval), tuple(always_train)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self._checkpointing = enable
        self._generate_code()

    def _scopes(self) -> list[tuple[str, Scope]]:
        return [(path, module) for path, module in self.named_modules() if isinstance(module, Scope)]

    def _recorded_blocks(self, training: bool) -> list[Block]:
        rows = self._train_blocks if training and self._train_blocks is not None else self._eval_blocks
        return [Block(*row) for row in rows or ()]

    def _calls_of(self, path: str, training: bool) -> list[Block]:
        recorded = self._recorded_blocks(training)
        if calls := [block for block in recorded if block.path == path]:
            return calls
        if inferred := infer_block(self.program(training), path, recorded):
            return [inferred]
        if self._eval_blocks is None:
            warnings.warn(
                f"The hooks on {path} cannot fire: this ensemble was stored without a record of where its "
                "blocks end. Hook a layer inside the block, or transform the source again.",
                stacklevel=2,
            )
        return []

    def _checkpoints(self, training: bool) -> list[Block]:
        if not self._checkpointing:
            return []
        recorded = [block for block in self._recorded_blocks(training) if block.path is None]
        has_own_choice = any(block.path is None for block in self._recorded_blocks(True))
        return recorded if has_own_choice or not training else even_segments(self.program(True), self)

    def _blocks(self, training: bool, hooked: Sequence[str] = ()) -> list[Block]:
        """Those that must run as calls of their own."""
        calls = [block for path in hooked for block in self._calls_of(path, training)]
        return [block for block in self._checkpoints(training) if not any(map(block.crosses, calls))] + calls

    def _compile(self, training: bool) -> Code:
        program = self.program(training)
        return compile_steps(program, self, self._blocks(training), range(len(program)))

    def _generate_code(self) -> None:
        self._run_eval = self._compile(training=False)
        differs = self._train_program or self._checkpointing
        self._run_train = self._compile(training=True) if differs else self._run_eval
        if start := self._tail_start:
            program = self._eval_program
            features = [step for step, read in last_reads(program).items() if step < start <= read]
            self._run_to_tail = compile_steps(program, self, (), range(start), wanted=features)
            self._run_tail = compile_steps(program, self, (), range(start, len(program)), given=features)
        self._special_code: dict[object, Code] = {}
        # The tables themselves, so that each forward sees at a glance whether any block has a hook.
        self._scope_hooks = [table for _, scope in self._scopes() for table in hook_tables(scope)]

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in _DERIVED}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._generate_code()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Subnet":
        # Programs never change, so a copy shares them and their code.
        shared = (self._eval_program, self._train_program, self._eval_blocks, self._train_blocks)
        memo |= {id(item): item for item in shared}
        twin = memo[id(self)] = Subnet.__new__(Subnet)
        vars(twin).update(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return twin
