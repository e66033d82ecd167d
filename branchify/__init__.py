"""An ensemble's accuracy and calibration at the cost of one network. These names are the public interface."""

from branchify import _moved, metrics, schedules, stacking
from branchify.cost.audit import audit
from branchify.cost.report import Report
from branchify.errors import BranchifyError
from branchify.evaluation.calibration.calibrate import calibrate
from branchify.evaluation.early_exit import early_exit
from branchify.evaluation.evaluate import evaluate
from branchify.evaluation.prediction.predict import predict, preprocess
from branchify.evaluation.prediction.results import Prediction
from branchify.evaluation.scoring import Evaluation
from branchify.inference.export import export
from branchify.inference.optimize import optimize
from branchify.nn.ensemble import Ensemble
from branchify.nn.loss import SelfDistillationLoss
from branchify.nn.plan import Plan
from branchify.rewrite.analyse.rules.custom import register_rule
from branchify.rewrite.transform import transform
from branchify.serialization.files import load, save
from branchify.training.result import TrainingResult
from branchify.training.train import train

_moved.install()

__all__ = [
    "BranchifyError",
    "Ensemble",
    "Evaluation",
    "Plan",
    "Prediction",
    "Report",
    "SelfDistillationLoss",
    "TrainingResult",
    "audit",
    "calibrate",
    "early_exit",
    "evaluate",
    "export",
    "load",
    "metrics",
    "optimize",
    "predict",
    "preprocess",
    "register_rule",
    "save",
    "schedules",
    "stacking",
    "train",
    "transform",
]
