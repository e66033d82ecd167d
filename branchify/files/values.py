"""A module's attributes as JSON. Whatever is not a JSON scalar or list is an object with one key, its tag."""

import dataclasses
import math
from functools import partial
from typing import Any

import numpy as np
import torch
from timm.layers import Format

from branchify.core.records import OutputClasses
from branchify.files.names import Names, is_ours, library_callable, name_of, record_class, settings_class
from branchify.nn.programs.steps import Step

_TORCH_CONSTANTS = torch.dtype | torch.memory_format | torch.layout
_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}


class NotData(Exception):
    """A value that a file cannot hold."""


def encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        return encode(value.item())
    if isinstance(value, Format):
        return {"format": value.value}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    for tag, kind in _SEQUENCES.items():
        if type(value) is kind:
            return {tag: [encode(item) for item in value]}
    if isinstance(value, OutputClasses):
        return {"outputs": {name: name_of(kind) for name, kind in value.items()}}
    if isinstance(value, dict):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, slice):
        return {"slice": encode([value.start, value.stop, value.step])}
    if value is ...:
        return {"ellipsis": None}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, Step):
        return {"step": _encode_step(value)}
    if settings_class(name_of(type(value))) is type(value):
        return {
            "settings": [name_of(type(value)), {name: encode(item) for name, item in vars(value).items()}]
        }
    if dataclasses.is_dataclass(value) and is_ours(type(value)):
        return {"record": [name_of(type(value)), {name: encode(item) for name, item in vars(value).items()}]}
    if isinstance(value, partial):
        return {"partial": encode([value.func, value.args, value.keywords])}
    if (
        hasattr(value, "__qualname__")
        and hasattr(value, "__module__")
        and library_callable(name_of(value)) is value
    ):
        return {"callable": name_of(value)}
    raise NotData(type(value).__name__)


def encode_anchors(anchors: list[torch.Tensor]) -> list[Any]:
    """torchvision's anchor generators hold a plain list of small tensors."""
    return [{"numbers": [one.tolist(), encode(one.dtype)]} for one in anchors]


def decode(data: Any, names: Names) -> Any:
    if isinstance(data, list):
        return [decode(item, names) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, body),) = data.items()
    match tag:
        case _ if tag in _SEQUENCES:
            return _SEQUENCES[tag](decode(body, names))
        case "format":
            return Format(body)
        case "float":
            return float(body)
        case "dict":
            return dict(decode(body, names))
        case "slice":
            return slice(*decode(body, names))
        case "ellipsis":
            return ...
        case "torch" if isinstance(vars(torch).get(body), _TORCH_CONSTANTS):
            return vars(torch)[body]
        case "device":
            return torch.device(body)
        case "step":
            return _decode_step(body, names)
        case "record" if dataclasses.is_dataclass(kind := record_class(body[0])):
            return kind(**{name: decode(item, names) for name, item in body[1].items()})
        case "outputs":
            return OutputClasses({key: names.output_class(name) for key, name in body.items()})
        case "settings" if listed := settings_class(body[0]):
            return _with_attributes(listed, {name: decode(item, names) for name, item in body[1].items()})
        case "numbers":
            return torch.tensor(body[0], dtype=decode(body[1], names), device="cpu")
        case "partial":
            function, args, keywords = decode(body, names)
            return partial(function, *args, **keywords)
        case "callable" if library_callable(body):
            return library_callable(body)
    raise ValueError(f"{tag} {body!r:.80} is not a value that a file may hold")


def _with_attributes(kind: type, attributes: dict[str, Any]) -> object:
    if any(callable(getattr(kind, name, None)) for name in attributes):
        raise ValueError(f"a method of {kind.__name__} is replaced")
    settings: object = object.__new__(kind)
    vars(settings).update(attributes)
    return settings


def _encode_step(step: Step) -> list[Any]:
    target = step.target if isinstance(step.target, str) else {"source": name_of(step.target)}
    kwargs = {key: encode(item) for key, item in step.kwargs.items()}
    return [step.op, target, encode(list(step.args)), kwargs]


def _decode_step(body: list[Any], names: Names) -> Step:
    """Only data so far: `programs.check_programs` decides whether it may run."""
    op, target, args, kwargs = body
    if isinstance(target, dict):
        target = names.own_function(target["source"])
    kwargs = {key: decode(item, names) for key, item in kwargs.items()}
    return Step(op, target, tuple(decode(args, names)), kwargs)
