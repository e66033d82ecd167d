"""An ensemble's accuracy and calibration at the cost of one network.

The public names are listed in `__init__.pyi`. Each is imported when it is first used, so that the command
can print its help without loading torch.
"""

import lazy_loader

from branchify import _moved

__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)

__all__ = [
    "BranchifyError",
    "EarlyExit",
    "Ensemble",
    "Evaluation",
    "Plan",
    "Prediction",
    "Predictor",
    "Report",
    "SelfDistillationLoss",
    "Stack",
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

_moved.install()
