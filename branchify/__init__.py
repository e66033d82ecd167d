"""An ensemble's accuracy and calibration at the cost of one network. These names are the public interface."""

from branchify.cost.audit import audit
from branchify.cost.report import Report
from branchify.deploy.files import load, save
from branchify.ensemble import Ensemble
from branchify.errors import BranchifyError
from branchify.plan import Plan
from branchify.rewrite.rules.custom import register_rule
from branchify.rewrite.transform import transform

__all__ = [
    "BranchifyError",
    "Ensemble",
    "Plan",
    "Report",
    "audit",
    "load",
    "register_rule",
    "save",
    "transform",
]
