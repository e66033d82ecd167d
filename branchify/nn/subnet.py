"""The trunk or a branch: layers under their names in the source, and a program that calls them."""

import copy
import keyword
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate

from branchify.errors import BranchifyError
from branchify.nn.operations import Function, functions


@dataclass(frozen=True)
class Ref:
    """The result of an earlier step."""

    step: int


@dataclass(frozen=True)
class Step:
    """One fx node as plain data. A function from `operations` is held by name, any other as itself."""

    op: str
    target: str | Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Program = tuple[Step, ...]


class Subnet(nn.Module):
    """Runs one program in eval mode and another in train mode, over the same layers.

    An fx.GraphModule holds a single graph and is traced anew when unpickled; a program is only data.
    """

    def __init__(self, layers: nn.Module, eval_program: Program, train_program: Program) -> None:
        super().__init__()
        self._modules.update(layers._modules)
        self._parameters.update(layers._parameters)
        self._buffers.update(layers._buffers)
        self._non_persistent_buffers_set.update(layers._non_persistent_buffers_set)
        self._eval_program = eval_program
        self._train_program = None if train_program == eval_program else train_program
        self._generate_code()

    def forward(self, x: Any) -> Any:
        return self._run_train(self, x) if self.training else self._run_eval(self, x)

    def _generate_code(self) -> None:
        self._run_eval = _as_function(self._eval_program, self)
        self._run_train = _as_function(self._train_program, self) if self._train_program else self._run_eval

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_run_eval"], state["_run_train"]
        return state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._generate_code()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Subnet":
        # Programs never change, so a copy shares them and their code.
        memo |= {id(program): program for program in (self._eval_program, self._train_program)}
        twin = memo[id(self)] = Subnet.__new__(Subnet)
        vars(twin).update(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return twin


def _as_function(program: Program, owner: nn.Module) -> Callable[[nn.Module, Any], Any]:
    graph = fx.Graph()
    nodes: list[fx.Node] = []

    def resolve(value: Any) -> Any:
        return map_aggregate(value, lambda item: nodes[item.step] if isinstance(item, Ref) else item)

    for step in program:
        _check_names(step, owner)
        target = step.target
        if step.op == "call_function" and isinstance(target, str):
            target = functions()[target]
        nodes.append(graph.create_node(step.op, target, resolve(step.args), resolve(step.kwargs)))
    code = graph.python_code("self")
    namespace = dict(code.globals)
    exec(compile(code.src, "<branchify program>", "exec"), namespace)
    function: Callable[[nn.Module, Any], Any] = namespace["forward"]
    return function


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
