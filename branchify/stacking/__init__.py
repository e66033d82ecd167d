"""Turn the checkpoints of any classifier into a better model. These names are the public interface."""

from branchify.core.norms import refresh_norms
from branchify.nn.stack import Stack
from branchify.stacking.collect import Collector, cyclic
from branchify.stacking.combine import average, stack
from branchify.stacking.comparison import Candidate, Comparison
from branchify.stacking.distilling import distil
from branchify.stacking.outputs import Outputs, run
from branchify.stacking.reading import recorded_losses
from branchify.stacking.trials import compare
from branchify.stacking.weighting import weights

__all__ = [
    "Candidate",
    "Collector",
    "Comparison",
    "Outputs",
    "Stack",
    "average",
    "compare",
    "cyclic",
    "distil",
    "recorded_losses",
    "refresh_norms",
    "run",
    "stack",
    "weights",
]
