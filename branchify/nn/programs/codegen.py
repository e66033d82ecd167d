"""Turn a program into a Python function, in which some of its blocks are calls of their own."""

import keyword
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.utils.checkpoint import checkpoint

from branchify.errors import BranchifyError
from branchify.nn.layers import Scope
from branchify.nn.programs.operations import functions
from branchify.nn.programs.steps import Block, Program, Ref, Step, last_reads, steps_in

# Takes the module that holds the layers, then the values that its steps read.
Code = Callable[..., Any]


def compile_steps(
    program: Program,
    owner: nn.Module,
    blocks: Sequence[Block],
    steps: range,
    given: Sequence[int] = (0,),
    wanted: Sequence[int] | None = None,
) -> Code:
    """The code takes the results of the `given` steps, and returns those `wanted` or the program's output."""
    steps = range(max(steps.start, 1), steps.stop)  # step 0 stands for the input, which is given
    inside = [block for block in blocks if _lies_in(block, steps, given)]
    # Outer blocks first. One without steps goes before the blocks that start where it is.
    inside.sort(key=lambda block: (block.start, block.stop > block.start, -block.stop))
    function = _Function(
        program, owner, last_reads(program, inside) | dict.fromkeys(wanted or (), steps.stop)
    )
    for step in given:
        function.node(step)
    function.write(steps, deque(inside))
    if wanted is not None:
        function.graph.output(tuple(map(function.node, wanted)))
    return function.compiled()


def _lies_in(block: Block, steps: range, given: Sequence[int]) -> bool:
    has_its_inputs = all(step >= steps.start or step in given for step in steps_in(block.args))
    return steps.start <= block.start and block.stop <= steps.stop and has_its_inputs


class _Self:
    """Written as `self`. As a node, fx would set it to None after its last use, though layers need it."""

    def __repr__(self) -> str:
        return "self"


class _Function:
    """One function as it is written. A value that it reads and did not make becomes an argument."""

    def __init__(self, program: Program, owner: nn.Module, last_read: dict[int, int]) -> None:
        self.program, self.owner, self.last_read = program, owner, last_read
        self.graph = fx.Graph()
        self.last_argument = self.graph.placeholder("self")
        self.nodes: dict[int, fx.Node] = {}
        self.inputs: list[int] = []

    def node(self, step: int) -> fx.Node:
        if step not in self.nodes:
            with self.graph.inserting_after(self.last_argument):
                self.nodes[step] = self.last_argument = self.graph.placeholder(f"value_{step:d}")
            self.inputs.append(step)
        return self.nodes[step]

    def write(self, steps: range, blocks: deque[Block]) -> None:
        position = steps.start
        while position < steps.stop:
            if blocks and blocks[0].start <= position:
                block = blocks.popleft()
                if block.start == position and block.stop <= steps.stop:
                    self._write_block(block, blocks)
                    position = block.stop
            else:
                self._write_step(position)
                position += 1

    def _write_step(self, position: int) -> None:
        step = self.program[position]
        _check_names(step, self.owner)
        if not all(0 <= read < position for read in steps_in((step.args, step.kwargs))):
            raise BranchifyError(f"Step {position} of the program reads a result that it does not have yet.")
        target = step.target
        if step.op == "call_function" and isinstance(target, str):
            target = functions()[target]
        args, kwargs = _filled((step.args, step.kwargs), self.node)
        self.nodes[position] = self.graph.create_node(step.op, target, args, kwargs)

    def _write_block(self, block: Block, later_blocks: deque[Block]) -> None:
        steps = range(block.start, block.stop)
        body = _Function(self.program, self.owner, self.last_read)
        body.write(steps, later_blocks)
        read_later = (step for step in steps if self.last_read.get(step, -1) >= block.stop)
        outputs = sorted({*read_later, *steps_in(block.result)})
        for step in steps_in(block.args):
            body.node(step)
        body.graph.output(tuple(map(body.node, outputs)))
        code = body.compiled()
        wrapped = (
            _checkpointed(code) if block.path is None else _through_scope(block, code, body.inputs, outputs)
        )
        arguments: tuple[Any, ...] = (_Self(), *map(self.node, body.inputs))
        call = self.graph.call_function(wrapped, arguments)
        for index, step in enumerate(outputs):
            self.nodes[step] = self.graph.call_function(operator.getitem, (call, index))

    def compiled(self) -> Code:
        code = self.graph.python_code("self")
        namespace = dict(code.globals)
        exec(compile(code.src, "<branchify program>", "exec"), namespace)
        function: Code = namespace["forward"]
        return function


def _checkpointed(body: Code) -> Code:
    def checkpointed(owner: nn.Module, *values: Any) -> Any:
        if not torch.is_grad_enabled():
            return body(owner, *values)
        return checkpoint(lambda *inputs: body(owner, *inputs), *values, use_reentrant=False)

    return checkpointed


def _through_scope(block: Block, body: Code, inputs: list[int], outputs: list[int]) -> Code:
    """The block as a call of its Scope, whose hooks may replace what goes in and what comes out."""

    def through_scope(owner: nn.Module, *values: Any) -> tuple[Any, ...]:
        known = dict(zip(inputs, values, strict=True))

        def forward(*args: Any) -> Any:
            known.update(_matched(block.args, args))
            known.update(zip(outputs, body(owner, *(known[step] for step in inputs)), strict=True))
            return _filled(block.result, known.__getitem__)

        scope = owner.get_submodule(str(block.path))
        assert isinstance(scope, Scope)
        result = scope.call_as(forward, _filled(block.args, known.__getitem__))
        known.update(_matched(block.result, result))
        return tuple(known[step] for step in outputs)

    return through_scope


def _filled(pattern: Any, value_of: Callable[[int], Any]) -> Any:
    if type(pattern) is list:
        return [_filled(item, value_of) for item in pattern]
    if type(pattern) is dict:
        return {key: _filled(item, value_of) for key, item in pattern.items()}
    if type(pattern) is tuple:
        return tuple(_filled(item, value_of) for item in pattern)
    return map_aggregate(pattern, lambda item: value_of(item.step) if isinstance(item, Ref) else item)


def _matched(pattern: Any, value: Any) -> Iterator[tuple[int, Any]]:
    """Each step in the pattern, with what stands at its place in the value."""
    if isinstance(pattern, Ref):
        yield pattern.step, value
    elif isinstance(pattern, tuple | list | dict):
        for key in pattern if isinstance(pattern, dict) else range(len(pattern)):
            yield from _matched(pattern[key], value[key])


def _check_names(step: Step, owner: nn.Module) -> None:
    """fx pastes names into Python source unescaped, so each must be a name and nothing more."""
    names = list(step.kwargs)
    if step.op in ("placeholder", "call_method"):
        names.append(str(step.target))
    valid = all(name.isidentifier() and not keyword.iskeyword(name) for name in names)
    if step.op in ("call_module", "get_attr"):
        path = str(step.target)
        parent, _, name = path.rpartition(".")
        valid &= path.isprintable() and not {'"', "\\"} & set(path)
        valid &= isinstance(getattr(owner.get_submodule(parent), name), nn.Module | Tensor)
    if not valid:
        raise BranchifyError(f"{step.target!r} cannot be written as a Python call. Give it a plain name.")
