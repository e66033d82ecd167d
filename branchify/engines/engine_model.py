"""A model that an engine runs: the result of `optimize`, in floating point or INT8, or an ONNX file."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn, Protocol, Self

from torch import Tensor, nn

from branchify._utils.introspect import format_size, unwrap
from branchify.core.answer import Answer, Answering
from branchify.core.outputs import map_outputs
from branchify.core.task import Task
from branchify.engines.int8_change import Int8Change
from branchify.engines.served import Outputs
from branchify.errors import BranchifyError


class Graph(Protocol):
    """A model inside an engine."""

    engine: str
    milliseconds: dict[str, float]  # of each engine on the example, if several were timed
    refusals: dict[str, str]  # why the other engines could not run it

    def __call__(self, x: Tensor, /) -> Any:
        """Gives `Outputs`."""


class EngineModel(Answering):
    """Called like the model that it was made from. It is bound to its device, dtype and input size."""

    noun = "an optimized module or an ONNX file"
    int8: Int8Change | None = None
    has_only_scaled_logits = False  # as a calibrated ONNX file of format 2 does

    def __init__(self, graph: Graph, example: Tensor, find_task: Callable[[Tensor], Task]) -> None:
        """An axis of length 0 in the example takes any length. `find_task` serves as `shown_task`."""
        super().__init__()
        self._graph, self._find_task = graph, find_task
        # An empty batch. As its one parameter, it tells callers which device to send inputs to.
        self._like = nn.Parameter(example[:0].clone(), requires_grad=False)
        self.engine, self.milliseconds = graph.engine, graph.milliseconds
        self.eval()

    def forward(self, x: Tensor, members: bool = False) -> Any:
        outputs = self._outputs(x)
        if members and outputs.members is None:
            raise BranchifyError("Only an ensemble or a stack has members. Leave out members=True.")
        return map_outputs(
            partial(_like_input, x), outputs.members if members else outputs.decision or outputs.output
        )

    def answer(self, x: Tensor, task: Task) -> Answer:
        decision, output, members, features = self._outputs(x)
        return Answer.of(output, task, len(x), members)._replace(features=features, decision=decision)

    def shown_task(self, inputs: Tensor) -> Task:
        return self._find_task(inputs)

    def _outputs(self, x: Tensor) -> Outputs:
        like = self._like
        if not isinstance(x, Tensor):
            raise BranchifyError(f"Expected a tensor; got {type(x).__name__}.")
        is_same_kind = x.is_floating_point() if like.is_floating_point() else x.dtype == like.dtype
        fits = x.ndim == like.ndim and all(
            n in (0, given) for n, given in zip(like.shape, x.shape, strict=True)
        )
        if not fits or x.device != like.device or not is_same_kind:
            raise BranchifyError(
                f"This model was optimized for batches of {format_size(like.shape[1:])} in {like.dtype} on "
                f"{like.device}; got {tuple(x.shape)} in {x.dtype} on {x.device}. "
                "Optimize or export it again for such inputs."
            )
        if not len(x):
            raise BranchifyError("The batch is empty, and an optimized module needs one input or more.")
        return Outputs(*self._graph(x))

    def extra_repr(self) -> str:
        timed = [f"{name}: {milliseconds:.3g} ms" for name, milliseconds in self.milliseconds.items()]
        refused = [f"{name}: {reason}" for name, reason in self._graph.refusals.items()]
        return "\n".join(
            [f"engine={self.engine!r}", *timed, *refused, *([str(self.int8)] if self.int8 else [])]
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        converted = fn(self._like.detach())
        if (converted.device, converted.dtype) != (self._like.device, self._like.dtype):
            raise BranchifyError("An optimized module cannot be moved or cast. Do that first, then optimize.")
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies share the engine, which nothing changes."""
        twin, shared = object.__new__(type(self)), (self._graph, self._find_task)
        vars(twin).update(deepcopy(vars(self), memo | {id(part): part for part in shared}))
        return twin._apply(lambda like: like.to(self._like.device))

    def __getstate__(self) -> NoReturn:
        raise BranchifyError(
            "An optimized module is tuned to this process and cannot be saved. "
            "Save the model that it was made from, and optimize it after loading."
        )

    def _save_to_state_dict(self, *_: object, **__: object) -> None:
        self.__getstate__()


def _like_input(x: Tensor, y: Tensor) -> Tensor:
    return (y.to(x.dtype) if x.is_floating_point() and y.is_floating_point() else y).contiguous()


def unoptimized(module: nn.Module) -> nn.Module:
    source = unwrap(module)
    if any(isinstance(part, EngineModel) for part in source.modules()):
        raise BranchifyError(
            "The model is optimized already, or holds an optimized module. "
            "Pass the model that it was made from, and calibrate before you optimize."
        )
    return source
