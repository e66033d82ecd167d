"""Run a subnet one step at a time over many batches, so that a layer can be fitted before it runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from branchify.nn.programs.operations import functions
from branchify.nn.programs.steps import Ref, Step, steps_in
from branchify.nn.programs.subnet import Subnet
from branchify.rewrite.fit.linear_maps import linear_map
from branchify.rewrite.fit.pooling import Pooling, averaged_axis
from branchify.rewrite.trace.node_facts import tensors_in

LiveResults = dict[int, Any]  # for one batch, the results of the steps that are still to be read


def reads(step: Step) -> list[int]:
    return list(dict.fromkeys(steps_in((step.args, step.kwargs))))


class Walk:
    """The eval program. A source's tail and its branches number their steps alike."""

    def __init__(self, subnet: Subnet, pooling: Pooling | None = None) -> None:
        self.subnet, self.steps, self.pooling = subnet, subnet.program(training=False), pooling
        self.batches: list[LiveResults] = []
        self.readers: dict[int, list[int]] = defaultdict(list)
        self.from_input = {0}  # as opposed to the steps that work on weights alone
        for index, step in enumerate(self.steps):
            for earlier in reads(step):
                self.readers[earlier].append(index)
                if earlier in self.from_input:
                    self.from_input.add(index)

    def start(self, features: Iterable[Any]) -> None:
        self.batches = [{0: batch} for batch in features]

    def module(self, index: int) -> nn.Module | None:
        step = self.steps[index]
        return self.subnet.get_submodule(str(step.target)) if step.op == "call_module" else None

    def uses(self, index: int) -> list[int]:
        """The steps that call this one's module, or read its tensors."""
        inside = f"{self.steps[index].target}."
        return [
            position
            for position, step in enumerate(self.steps)
            if step.op in ("call_module", "get_attr") and f"{step.target}.".startswith(inside)
        ]

    def is_only_use(self, index: int) -> bool:
        return self.uses(index) == [index]

    def feeds_a_layer(self, index: int) -> bool:
        """Whether any conv or linear layer depends on this step."""
        later = set(self.readers[index])
        for position in range(index + 1, len(self.steps)):
            if position in later:
                if linear_map(self.module(position)):
                    return True
                later.update(self.readers[position])
        return False

    def inputs(self, index: int) -> list[Tensor]:
        """What a layer is about to be given, batch by batch."""
        source = reads(self.steps[index])[0]
        return [values[source] for values in self.batches]

    def compute(self, index: int, value_of: Callable[[int], Any]) -> Any:
        step = self.steps[index]
        args, kwargs = _resolved((step.args, step.kwargs), value_of)
        if callable(step.target):
            return step.target(*args, **kwargs)
        match step.op:
            case "get_attr":
                return attrgetter(step.target)(self.subnet)
            case "call_module":
                return self.subnet.get_submodule(step.target)(*args, **kwargs)
            case "call_method":
                return getattr(args[0], step.target)(*args[1:], **kwargs)
            case "call_function":
                return functions()[step.target](*args, **kwargs)
        return args[0]

    def advance(self, index: int, seed: int = 0) -> None:
        read = reads(self.steps[index])
        spent = [earlier for earlier in read if self.readers[earlier][-1] == index]
        for number, values in enumerate(self.batches, seed):
            values[index] = self.compute(index, values.__getitem__)
            if self.pooling and index == self.pooling.step:
                values[index] = self.pooling.as_rows(values[read[0]], values[index], number)
            for earlier in spent:
                del values[earlier]

    def run(self, features: Any, seed: int = 0) -> Any:
        """The output for one batch."""
        self.start([features])
        for index in range(1, len(self.steps)):
            self.advance(index, seed)
        return self.batches.pop()[len(self.steps) - 1]

    def survey(self, features: Any) -> tuple[int, Pooling | None]:
        """The most bytes that this batch holds at any step, and the average that all of it passes."""
        self.start([features])
        (values,), peak, pooling = self.batches, 0, None
        for index in range(1, len(self.steps)):
            given = [values[earlier] for earlier in reads(self.steps[index])]
            self.advance(index)
            peak = max(peak, sum(tensor.nbytes for tensor in tensors_in(values)))
            is_alone = {step for step in values if step in self.from_input and self.readers[step]} == {index}
            if given and is_alone and (axis := averaged_axis(given[0], values[index])):
                pooling = Pooling(index, axis)
        self.start([])
        return peak, pooling


def _resolved(value: Any, value_of: Callable[[int], Any]) -> Any:
    """fx's own `map_aggregate` would hand the step immutable lists and dicts."""
    if isinstance(value, Ref):
        return value_of(value.step)
    if isinstance(value, dict):
        return {key: _resolved(item, value_of) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_resolved((value.start, value.stop, value.step), value_of))
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_resolved(item, value_of) for item in value)
    return value
