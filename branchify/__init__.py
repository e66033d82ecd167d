"""An ensemble's accuracy and calibration at the cost of one network. These names are the public interface."""

from branchify import metrics, schedules, stacking
from branchify.cost.audit import audit
from branchify.cost.report import Report
from branchify.deploy.files import load, save
from branchify.ensemble import Ensemble
from branchify.errors import BranchifyError
from branchify.inference.export import export
from branchify.inference.optimize import optimize
from branchify.plan import Plan
from branchify.rewrite.rules.custom import register_rule
from branchify.rewrite.transform import transform
from branchify.training.evaluate import evaluate
from branchify.training.loss import SelfDistillationLoss
from branchify.training.result import TrainingResult
from branchify.training.scoring import Evaluation
from branchify.training.train import train

__all__ = [
    "BranchifyError",
    "Ensemble",
    "Evaluation",
    "Plan",
    "Report",
    "SelfDistillationLoss",
    "TrainingResult",
    "audit",
    "evaluate",
    "export",
    "load",
    "metrics",
    "optimize",
    "register_rule",
    "save",
    "schedules",
    "stacking",
    "train",
    "transform",
]
