"""Make the kind of ensemble that is called as its source is."""

import copy
import inspect
from typing import Any

from timm.models import FeatureInfo
from torch import nn

from branchify.core.info import ModelInfo
from branchify.core.outputs import main_output
from branchify.nn.backbone import Backbone
from branchify.nn.ensemble import Ensemble
from branchify.nn.hugging_face import HuggingFaceClassifier
from branchify.rewrite.analyse.predictions import task_in_trace
from branchify.rewrite.trace.classifier import returned
from branchify.rewrite.trace.graphs import Trace
from branchify.zoo.hugging_face import info_of, is_from_transformers

# What heads and decoders ask a backbone, which its class may compute.
_PROPERTIES = ("out_channels", "output_stride", "channels", "out_features", "out_indices", "num_features")
_WIDTHS = ("num_features", "head_hidden_size")  # which any other ensemble works out for itself
_SCALARS = (bool, int, float, str, type(None))


class Kind:
    def __init__(self, source: nn.Module, trace: Trace, gives_features: bool) -> None:
        self.source, self.trace, self.gives_features = source, trace, gives_features
        info = info_of(source).with_changes(input_size=trace.input_size, calibration=None, libraries=None)
        self.info: ModelInfo = (
            info.with_changes(num_classes=0, class_names=None, task=None)
            if gives_features
            else info.with_changes(num_classes=trace.classes, task=info.task or task_in_trace(trace))
        )

    def ensemble(self, *parts: Any) -> Ensemble:
        """From a trunk, branches, a head and a plan."""
        source: Any = self.source
        (first, *others) = inspect.signature(source.forward).parameters.values()
        kind: Any = Ensemble
        if self.gives_features:
            kind = Backbone
        elif is_from_transformers(source) and main_output(returned(self.trace.eval_graph)).ndim == 2:
            kind = HuggingFaceClassifier
        ensemble: Ensemble = self.info.attach_to(kind(*parts, self.info.num_classes))
        defaults = {other.name: other.default for other in others if type(other.default) in _SCALARS}
        if is_from_transformers(source):
            defaults["return_dict"] = source.config.return_dict
        ensemble.be_called_as(first.name, defaults, self.trace.output_classes)
        if self.gives_features:
            own = dir(ensemble)
            vars(ensemble).update(
                {k: v for k, v in _plain_attributes(source).items() if k in _WIDTHS or k not in own}
            )
        if is_from_transformers(source):
            vars(ensemble).update(
                config=copy.deepcopy(source.config), problem_type=source.config.problem_type
            )
        return ensemble


def _plain_attributes(source: nn.Module) -> dict[str, Any]:
    named = vars(source) | {name: getattr(source, name) for name in _PROPERTIES if hasattr(source, name)}
    return {
        name: copy.deepcopy(value) for name, value in named.items() if name[0] != "_" and _is_plain(value)
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, (*_SCALARS, FeatureInfo))
