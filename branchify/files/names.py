"""The classes and functions that a file may name. It can have nothing imported that is not listed here."""

import importlib
import sys
import tomllib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

import timm  # noqa: F401 (its classes are found among the imported modules)
from torch import nn

from branchify.core.task import Task
from branchify.errors import BranchifyError
from branchify.files.own_code import called_by
from branchify.nn import heads, layers, paper_blocks, plan
from branchify.nn.backbone import Backbone
from branchify.nn.detector import Detector
from branchify.nn.early_exit import EarlyExit
from branchify.nn.ensemble import Ensemble
from branchify.nn.hugging_face import HuggingFaceClassifier
from branchify.nn.known_features import KnownFeatures
from branchify.nn.predictor import Predictor
from branchify.nn.programs import subnet
from branchify.nn.programs.operations import function_names, functions
from branchify.nn.programs.steps import Ref
from branchify.nn.stack import Stack

# One line here makes a module or a dataclass of ours saveable. The names are part of the file format: they
# stay, wherever the classes move. A field that is added later needs a default.
_OURS: dict[str, type] = {
    "branchify.Ensemble": Ensemble,
    "branchify.Backbone": Backbone,
    "branchify.Detector": Detector,
    "branchify.HuggingFaceClassifier": HuggingFaceClassifier,
    "branchify.Stack": Stack,
    "branchify.Predictor": Predictor,
    "branchify.KnownFeatures": KnownFeatures,
    "branchify.EarlyExit": EarlyExit,
    "branchify.Task": Task,
    "branchify.Subnet": subnet.Subnet,
    "branchify.Ref": Ref,
    "branchify.Scope": layers.Scope,
    "branchify.GroupedLinear": layers.GroupedLinear,
    "branchify.MeanHead": heads.MeanHead,
    "branchify.LinearHead": heads.LinearHead,
    "branchify.AttentionHead": heads.AttentionHead,
    "branchify.PreActBlock": paper_blocks.PreActBlock,
    "branchify.DenseLayer": paper_blocks.DenseLayer,
    "branchify.Plan": plan.Plan,
    "branchify.Stage": plan.Stage,
    "branchify.Part": plan.Part,
    "branchify.LayerPlan": plan.LayerPlan,
    "branchify.Deviation": plan.Deviation,
    "branchify.FitReport": plan.FitReport,
    "branchify.Cost": plan.Cost,
}
_OUR_NAMES = {kind: name for name, kind in _OURS.items()}
_LIBRARIES = ("torch.nn.modules.", "timm.layers.", "timm.models.", "torchvision.ops.", "torchvision.models.")


class NeedsSource(Exception):
    """The file refers to something that only the user's own model can supply."""


def name_of(item: Any) -> str:
    return _OUR_NAMES.get(item) or function_names().get(item) or f"{item.__module__}.{item.__qualname__}"


def is_ours(kind: type) -> bool:
    if kind not in _OUR_NAMES and kind.__module__.partition(".")[0] == "branchify":
        raise BranchifyError(
            f"The model holds a {kind.__name__}, which a saved file cannot. Remove it first."
        )
    return kind in _OUR_NAMES


def record_class(name: str) -> type:
    return _OURS[name]


@cache
def _listed(section: str) -> frozenset[str]:
    modules = tomllib.loads(files(__package__).joinpath("layers.toml").read_text("utf-8"))[section]
    return frozenset(f"{module}.{name}" for module, names in modules.items() for name in names.split())


def _library_class(name: str, *sections: str) -> type[nn.Module] | None:
    """None if it is not listed, or the installed library lacks it."""
    module, _, attribute = name.rpartition(".")
    is_listed = any(name in _listed(section) for section in sections)
    if is_listed and module.startswith("transformers."):  # no dependency, so it is not imported yet
        with suppress(ImportError):
            importlib.import_module(module)
    return getattr(sys.modules.get(module), attribute, None) if is_listed else None


def settings_class(name: str) -> type | None:
    """A listed class that is no module, and whose objects are nothing but their attributes."""
    return _library_class(name, "settings")


def library_callable(name: str) -> Callable[..., Any] | None:
    """What a module may hold and call: a listed function, or a listed layer class."""
    return None if name == "getattr" else functions().get(name) or _library_class(name, "layers", "functions")


class Names:
    """Library names, and those of the source model that the user passed, if any."""

    def __init__(self, source: nn.Module | None) -> None:
        kinds = {type(module) for module in source.modules()} if source is not None else set()
        called = (
            item for kind in kinds if not kind.__module__.startswith(_LIBRARIES) for item in called_by(kind)
        )
        self._own: dict[str, Any] = {name_of(item): item for item in (*kinds, *called)}

    def module_class(self, name: str) -> type[nn.Module]:
        found = _OURS.get(name) or _library_class(name, "layers", "networks") or self._from_source(name)
        if not issubclass(found, nn.Module):
            raise TypeError(f"{name} is not a module")
        return found

    def output_class(self, name: str) -> type:
        found: type = _library_class(name, "outputs") or self._from_source(name)
        return found

    def own_function(self, name: str) -> Callable[..., Any]:
        found: Callable[..., Any] = self._from_source(name)
        return found

    def _from_source(self, name: str) -> Any:
        if name in self._own:
            return self._own[name]
        # A class defined in a script is __main__.Net in one process and train.Net in the next.
        namesakes = [item for item in self._own.values() if item.__name__ == name.rpartition(".")[2]]
        namesakes = [item for item in namesakes if not item.__module__.startswith(_LIBRARIES)]
        if len(namesakes) != 1:
            raise NeedsSource(name)
        return namesakes[0]
