"""Any model as one pass that gives all that an engine or a file must carry."""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

from torch import Tensor, nn

from branchify.core.answer import Decision
from branchify.core.features import features_read_by
from branchify.core.outputs import as_rows, main_output
from branchify.nn.ensemble import Ensemble
from branchify.nn.predictor import Predictor, class_logits
from branchify.nn.stack import Stack, logits_of


class Outputs(NamedTuple):
    """An `Answer` in the network's own terms, such as a dict, or probabilities. A file keeps this order."""

    decision: Decision | None
    output: Any
    members: Any = None
    features: Tensor | None = None


def network_of(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, Predictor) else model


def has_members(model: nn.Module) -> bool:
    """Without its classifier an ensemble gives its branches' features as one tensor."""
    network = network_of(model)
    return isinstance(network, Stack) or (isinstance(network, Ensemble) and network.has_members)


class Served(nn.Module):
    def __init__(self, model: nn.Module, members: bool, feature_paths: Sequence[str] = ()) -> None:
        """With `feature_paths` it gives the features. A predictor reads its own, and gives its decisions."""
        super().__init__()
        self.model, self.members = model, members
        self.feature_paths = model.feature_paths if isinstance(model, Predictor) else feature_paths
        self.eval()

    def forward(self, images: Tensor) -> Outputs:
        with features_read_by(network_of(self.model), self.feature_paths) as read:
            output, members = self._run_network(images)
        features, members = read(images.shape[0]), members if self.members else None
        if not isinstance(self.model, Predictor):
            return Outputs(None, output, members, features)
        rows = as_rows(main_output(output), self.model.outputs)
        if members is not None:
            members = _finite(main_output(members).reshape(-1, *rows.shape))
        return Outputs(self.model.decide(self.model.logits_from(rows), features), _finite(rows), members)

    def _run_network(self, images: Tensor) -> tuple[Any, Any]:
        network = network_of(self.model)
        # A classifier that the branches share reads other features when it serves each, as in `answer`.
        if not (self.members or (self.feature_paths and has_members(network))):
            output = network(images)
            return output if has_members(network) else logits_of(output), None
        members = network(images, members=True)
        if isinstance(network, Stack):
            return network.combine(members), members
        assert isinstance(network, Ensemble)
        return network.combine(members, images.shape[0]), members


class Deciding(nn.Module):
    """What a predictor does after its model: a small graph that can follow any other."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = copy(predictor)
        self.predictor._modules = {name: part for name, part in predictor._modules.items() if name != "model"}
        self.eval()

    def forward(self, outputs: Tensor, features: Tensor | None = None) -> Decision:
        return self.predictor.decide(self.predictor.logits_from(outputs), features)


class WithFeatures(nn.Module):
    """A stage of early exit, with what the network's classifiers in it read as its last output."""

    def __init__(self, stage: nn.Module, network: nn.Module, feature_paths: Sequence[str]) -> None:
        super().__init__()
        path_in_stage = {module: path for path, module in stage.named_modules()}
        self.stage, self.paths = stage, [path_in_stage[network.get_submodule(path)] for path in feature_paths]
        self.eval()

    def forward(self, images: Tensor) -> tuple[Any, ...]:
        with features_read_by(self.stage, self.paths) as read:
            outputs = self.stage(images)
        return *outputs, read(images.shape[0])


def _finite(rows: Tensor) -> Tensor:
    """A predictor takes classes that are masked with -inf, on which no engine could be checked."""
    return rows if rows.shape[-1] == 1 else class_logits(rows)
