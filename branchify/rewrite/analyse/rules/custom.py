"""The public hook: a rule for a user's layer, written as a table of where it holds its widths."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from operator import attrgetter
from typing import Any, Literal

from torch import Tensor, nn

from branchify._utils.introspect import tensors_of
from branchify.errors import BranchifyError
from branchify.nn.programs.operations import function_names
from branchify.rewrite.analyse.rules.pointwise import channel_counts_in, tie_broadcast
from branchify.rewrite.analyse.rules.registry import Connection, Dims, Op, ResizableLayer, rule
from branchify.rewrite.analyse.widths import Dim, fix, new_width, size_of

Side = Literal["in", "out"]


def register_rule(
    layer: type[nn.Module] | Callable[..., Any],
    *,
    tensors: Mapping[str, Sequence[Side | None]] | None = None,
    attributes: Mapping[str, Side] | None = None,
    axis: int = 1,
) -> None:
    """Tell `transform` how to resize a layer that it would otherwise keep at its width.

    Args:
        layer: A module class, whose subclasses are covered too, or a function. It is called as it is, never
            traced into, and returns one tensor.
        tensors: For each parameter or buffer that depends on a width, what its leading axes count: "in" for
            the input's channels, "out" for the output's, None for anything else.
        attributes: The attributes that hold a channel count, and which one.
        axis: The channel axis of the input and the output.

    If nothing is marked "out", the output has the input's channels. Names may reach into the layer's own
    modules, as in "norm.weight".
    """
    tensors, attributes = tensors or {}, attributes or {}
    _check_arguments(layer, tensors, attributes, axis)
    makes_channels = "out" in (*attributes.values(), *(side for axes in tensors.values() for side in axes))

    def apply(op: Op) -> Dims:
        sides = _sides(op, axis, makes_channels)
        shapes = {} if op.module is None else _shapes(op, tensors, sides)
        if op.module is not None:
            for name, side in attributes.items():
                _require_match(op, name, _attribute(op, name), side, sides)
            link = Connection(sides["in"], sides["out"]) if makes_channels else None
            op.layer = ResizableLayer(shapes, {name: sides[side] for name, side in attributes.items()}, link)
        if macs := op.measure_macs():
            # Taken to grow as the largest tensor does.
            largest = max(shapes.values(), key=lambda dims: prod(map(size_of, dims)), default=(sides["in"],))
            widths = channel_counts_in(largest)
            op.mac_factors = (*widths, round(macs / prod(map(size_of, widths))))
        return tuple(sides["out"] if i == axis % len(op.shape) else n for i, n in enumerate(op.shape))

    # One of torch's functions is also a method of tensors.
    name = function_names().get(layer, "").rpartition(".")[2]
    rule(layer, name)(apply)


def _check_arguments(layer: object, tensors: object, attributes: object, axis: object) -> None:
    is_class = isinstance(layer, type)
    if not callable(layer) or isinstance(layer, nn.Module) or is_class != _is_module_class(layer):
        raise BranchifyError(f"register_rule takes a module class or a function; got {layer!r}.")
    if not is_class and (tensors or attributes):
        raise BranchifyError("A function has no tensors or attributes. Register the module that holds them.")
    if not isinstance(tensors, Mapping) or not all(
        isinstance(axes, tuple | list) and all(side in ("in", "out", None) for side in axes)
        for axes in tensors.values()
    ):
        raise BranchifyError(f"tensors must look like {{'weight': ('out', 'in', None)}}; got {tensors!r}.")
    if not isinstance(attributes, Mapping) or not all(side in ("in", "out") for side in attributes.values()):
        raise BranchifyError(f"attributes must look like {{'in_channels': 'in'}}; got {attributes!r}.")
    if type(axis) is not int:
        raise BranchifyError(f"axis must be a whole number, such as 1 or -1; got {axis!r}.")


def _is_module_class(item: object) -> bool:
    return isinstance(item, type) and issubclass(item, nn.Module)


def _sides(op: Op, axis: int, makes_channels: bool) -> dict[str, Dim]:
    """The input's and the output's channels. Other inputs with as many channels change with the first."""
    if not all(-len(dims) <= axis < len(dims) for dims in (op.input, op.shape)):
        raise _misfit(op, f"its input or output has no axis {axis}")
    inputs = op.input[axis]
    for node in op.node.all_input_nodes:
        value, dims = op.concrete(node), op.symbolic(node)
        if isinstance(value, Tensor) and value.ndim == len(op.input) and value.shape[axis] == size_of(inputs):
            (inputs,) = tie_broadcast([(inputs,), (dims[axis],)], (size_of(inputs),))
            dims = [dim for index, dim in enumerate(dims) if index != axis % value.ndim]
        fix(channel_counts_in(dims))
    if not makes_channels and op.shape[axis] != size_of(inputs):
        raise _misfit(op, f"it turns {size_of(inputs)} channels into {op.shape[axis]}, and nothing is 'out'")
    return {"in": inputs, "out": new_width(op.shape[axis]) if makes_channels else inputs}


def _shapes(op: Op, tensors: Mapping[str, Sequence[Side | None]], sides: dict[str, Dim]) -> dict[str, Dims]:
    shapes: dict[str, list[Dim]] = {name: list(tensor.shape) for name, tensor in tensors_of(op.module)}
    for name, axes in tensors.items():
        if _attribute(op, name) is None:
            continue  # such as an absent bias
        if name not in shapes or len(axes) > len(shapes[name]):
            raise _misfit(op, f"{name} is not a tensor with {len(axes)} axes or more")
        for index, side in enumerate(axes):
            if side:
                _require_match(op, f"axis {index} of {name}", shapes[name][index], side, sides)
                shapes[name][index] = sides[side]
    return {name: tuple(dims) for name, dims in shapes.items()}


def _attribute(op: Op, name: str) -> Any:
    try:
        return attrgetter(name)(op.module)
    except AttributeError:
        raise _misfit(op, f"it has no {name}") from None


def _require_match(op: Op, what: str, value: object, side: str, sides: dict[str, Dim]) -> None:
    if value != size_of(sides[side]):
        raise _misfit(op, f"{what} is {value}, but {side!r} is {size_of(sides[side])} channels")


def _misfit(op: Op, cause: str) -> BranchifyError:
    return BranchifyError(f"The rule registered for {op.place} does not fit it: {cause}. Correct the rule.")
