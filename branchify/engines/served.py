"""Any model as one pass that gives all that an engine or a file must carry."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from branchify.core.answer import Decision
from branchify.core.outputs import as_rows, main_output
from branchify.nn.ensemble import Ensemble
from branchify.nn.predictor import Predictor, class_logits
from branchify.nn.stack import Stack, logits_of


class Outputs(NamedTuple):
    """An `Answer` in the network's own terms, such as a dict, or probabilities. A file keeps this order."""

    decision: Decision | None
    output: Any
    members: Any = None


def network_of(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, Predictor) else model


def has_members(model: nn.Module) -> bool:
    """Without its classifier an ensemble gives its branches' features as one tensor."""
    network = network_of(model)
    return isinstance(network, Stack) or (isinstance(network, Ensemble) and network.num_classes != 0)


class Served(nn.Module):
    def __init__(self, model: nn.Module, members: bool) -> None:
        super().__init__()
        self.model, self.members = model, members
        self.eval()

    def forward(self, images: Tensor) -> Outputs:
        output, members = self._run_network(images)
        if not isinstance(self.model, Predictor):
            return Outputs(None, output, members)
        rows = as_rows(main_output(output), self.model.outputs)
        if members is not None:
            members = _finite(main_output(members).reshape(-1, *rows.shape))
        return Outputs(self.model.decide(self.model.logits_from(rows)), _finite(rows), members)

    def _run_network(self, images: Tensor) -> tuple[Any, Any]:
        network = network_of(self.model)
        if not self.members:
            output = network(images)
            return output if has_members(network) else logits_of(output), None
        members = network(images, members=True)
        if isinstance(network, Stack):
            return network.combine(members), members
        assert isinstance(network, Ensemble)
        return network.combine(members, images.shape[0]), members


def _finite(rows: Tensor) -> Tensor:
    """A predictor takes classes that are masked with -inf, on which no engine could be checked."""
    return rows if rows.shape[-1] == 1 else class_logits(rows)
