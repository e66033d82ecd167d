"""All that is known about a model beside its layers, as one record that travels with it."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from branchify._utils.checks import InputSize, check_input_size
from branchify._utils.introspect import default_input_size
from branchify.core.detectors import is_detector, usual_image_size
from branchify.core.preprocessing import Preprocessing, usual_crop
from branchify.core.seen import SeenImages, all_of
from branchify.core.task import Task
from branchify.errors import BranchifyError

M = TypeVar("M", bound=nn.Module)

INFO_VERSION = 1
_RECORD = "_branchify_info"
_WEIGHTS = "some_weights"  # those that the record of images was true of
_SEEN = ("learned_from", "chosen_by", "calibrated_on")
# Users and timm read and set these as attributes of the model, so that is where they are kept.
_ATTRIBUTES = (
    "num_classes",
    "class_names",
    "preprocessing",
    "held_out_from",
    "pretrained_cfg",
    "default_cfg",
)


@dataclass(frozen=True)
class ModelInfo:
    """`ModelInfo.of(source).attach_to(result)` hands it on. None means that it is not known."""

    num_classes: int | None = None
    class_names: tuple[str, ...] | None = None
    preprocessing: Preprocessing | None = None
    input_size: InputSize | None = None  # that the model was planned for
    task: Task | None = None
    label_columns: tuple[str, ...] | None = None  # those that it learned, if the labels were a CSV file
    mask_values: tuple[int, ...] | None = None  # each class's pixel value in the masks that it learned
    ignored_value: int | None = None  # that of their unlabelled pixels
    calibration: dict[str, Any] | None = None  # what `calibrate` promised, and on how much data
    learned_from: SeenImages | None = None
    learned_more: bool | None = None  # it also owes something to training that kept no such record
    chosen_by: SeenImages | None = None  # the images whose labels picked its epoch, weights or exits
    calibrated_on: SeenImages | None = None
    # Models of formats 1 and 2 have these fingerprints of a whole data set in place of the two records.
    held_out_from: str | None = None  # if `train` had to divide the data
    chosen_on: str | None = None
    pretrained_cfg: dict[str, Any] | None = None
    default_cfg: dict[str, Any] | None = None
    libraries: dict[str, str] | None = None  # the versions that wrote the file that it came from

    @classmethod
    def of(cls, model: nn.Module) -> "ModelInfo":
        own = vars(model)
        attributes = {name: own[name] for name in _ATTRIBUTES if name in own}
        record = own.get(_RECORD, {})
        was_trained_since = _WEIGHTS in record and not _has_weights(model, record[_WEIGHTS])
        return cls.from_dict(record | attributes | ({"learned_more": True} if was_trained_since else {}))

    def attach_to(self, model: M) -> M:
        """Stores plain data alone, so the model can still be pickled and opened without branchify."""
        record = self.to_dict()
        attributes = {name: record.pop(name) for name in _ATTRIBUTES if name in record}
        if self.preprocessing is not None:
            attributes.setdefault("held_out_from", None)
        vars(model).update(attributes | {_RECORD: record})
        return model

    def to_dict(self) -> dict[str, Any]:
        record: dict[str, Any] = asdict(self) | {"version": INFO_VERSION}
        if self.class_names is not None:
            record["class_names"] = list(self.class_names)
        if self.preprocessing is not None:
            record["preprocessing"] = self.preprocessing.timm_arguments()
            record["pixel_range"] = self.preprocessing.pixel_range
        for name in _SEEN:
            record[name] = record[name] and record[name]["text"]
        return {name: value for name, value in record.items() if value is not None}

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "ModelInfo":
        if record.get("version", INFO_VERSION) > INFO_VERSION:
            raise BranchifyError("A newer branchify described this model. Update branchify to use it.")
        known: dict[str, Any] = {field.name: copy.deepcopy(record.get(field.name)) for field in fields(cls)}
        known["class_names"] = _class_names(known["class_names"])
        for name in ("input_size", "label_columns", "mask_values"):
            known[name] = None if known[name] is None else tuple(known[name])
        for name in _SEEN:
            known[name] = None if known[name] is None else SeenImages(known[name])
        known["task"] = known["task"] and Task(**known["task"])
        known["preprocessing"] = _preprocessing(known["preprocessing"], record.get("pixel_range"))
        return cls(**known)

    def with_changes(self, **changes: Any) -> "ModelInfo":
        return replace(self, **changes)

    def having_seen(self, *others: "ModelInfo") -> "ModelInfo":
        """For a model that was made from others too, and so owes something to every image that they saw."""
        infos = self, *others
        return self.with_changes(
            learned_from=all_of(info.learned_from for info in infos),
            learned_more=any(info.learned_more for info in infos) or None,
            chosen_by=all_of(info.chosen_by for info in infos),
        )

    @property
    def records_all_it_learned(self) -> bool:
        return self.learned_from is not None and not self.learned_more


def input_size_of(model: nn.Module) -> InputSize:
    """The size that a model, or one inside it, was trained at, else planned for, else configured with."""
    for module in model.modules():
        info = ModelInfo.of(module) if module is model or _RECORD in vars(module) else ModelInfo()
        planned = getattr(vars(module).get("plan"), "input_size", None)
        if size := info.preprocessing.input_size if info.preprocessing else info.input_size or planned:
            return check_input_size(size)
    return usual_image_size(model) if is_detector(model) else default_input_size(model)


def forget_classes(model: nn.Module) -> None:
    """Drop what was true only of a classifier that has been replaced."""
    vars(model).pop("class_names", None)
    stale = ("calibration", "chosen_on", "chosen_by", "label_columns", "mask_values", "ignored_value")
    vars(model)[_RECORD] = {k: v for k, v in vars(model).get(_RECORD, {}).items() if k not in stale}


def note_libraries(model: M, libraries: dict[str, str]) -> M:
    """Sets that one field, and leaves the attributes of a user's own model exactly as they are."""
    vars(model)[_RECORD] = vars(model).get(_RECORD, {}) | {"libraries": libraries}
    ModelInfo.from_dict(vars(model)[_RECORD])  # refuses a record from a newer version
    return model


def note_weights(model: M) -> M:
    """As a model goes to its user: if their own loop trains it further, its record will show a gap."""
    for module in model.modules():
        if "learned_from" in (record := vars(module).get(_RECORD, {})):
            vars(module)[_RECORD] = {_WEIGHTS: _some_weights(module).tolist()} | record
    return model


def _some_weights(model: nn.Module) -> Tensor:
    """The first few of each of the last tensors, which any training changes."""
    last = [weight for weight in model.parameters() if not weight.is_meta][-4:]
    return torch.cat([torch.empty(0), *(weight.detach().flatten()[:8].float().cpu() for weight in last)])


def _has_weights(model: nn.Module, noted: list[float]) -> bool:
    now, precisions = _some_weights(model), (torch.float32, torch.float16, torch.bfloat16)
    return any(torch.tensor(noted).to(precision).float().equal(now) for precision in precisions)


def plain_attribute(model: nn.Module, name: str) -> Any:
    """Class names or preprocessing that were set as arrays, as data that a file can hold. Else None."""
    return ModelInfo.of(model).to_dict().get(name) if name in ("class_names", "preprocessing") else None


def _without_arrays(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_without_arrays, value))
    return _without_arrays(value.tolist()) if hasattr(value, "tolist") else value


def _class_names(given: Any) -> tuple[str, ...] | None:
    """In the order of the outputs, from a sequence, {index: name} or {name: index}."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        indices = [str(index) for index in range(len(given))]
        # JSON turns the keys of a dict into text, so numbers as values are the surer sign.
        by_value = {str(index): name for name, index in given.items() if isinstance(index, Integral)}
        by_key = {str(index): name for index, name in given.items()}
        for names in (by_value, by_key):
            if names.keys() == set(indices):
                return tuple(_without_arrays(names[index]) for index in indices)
    elif isinstance(given, Iterable) and not isinstance(given, str | set | frozenset):
        return tuple(map(_without_arrays, given))
    raise BranchifyError(
        "The model's class_names do not say which output has which name. Set them to a list in the order of "
        "the outputs, or to a dict whose indices count from 0."
    )


def _preprocessing(arguments: object, pixel_range: object) -> Preprocessing | None:
    """A user's own model may have an attribute of this name that means something else."""
    if not isinstance(arguments, dict) or not {"input_size", "mean", "std"} <= arguments.keys():
        return None
    given = arguments | {"pixel_range": pixel_range}
    values = {field.name: _without_arrays(given.get(field.name)) for field in fields(Preprocessing)}
    size = values["input_size"] = _with_channels(values["input_size"], values["mean"])
    for name in ("mean", "std"):
        if isinstance(values[name], Real):  # one number for every channel
            values[name] = (values[name],) * size[0]
    values["crop_pct"] = values["crop_pct"] or usual_crop(size, values["crop_mode"])
    return Preprocessing(**{name: value for name, value in values.items() if value})


def _with_channels(size: int | InputSize, mean: object) -> InputSize:
    """timm also takes one side, or a height and a width."""
    channels = len(mean) if isinstance(mean, tuple) else 3
    if isinstance(size, int):
        return channels, size, size
    return (channels, *size) if len(size) == 2 and size[0] != channels else size
