"""Modules that released pickles name, and that no longer exist. Newer pickles name only `branchify.X`."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Below branchify: each such module, and the one that has its classes today.
_MOVED = {
    # Format 1.
    "ensemble": "nn.ensemble",
    "heads": "nn.heads",
    "layers": "nn.layers",
    "mixture": "nn.stack",
    "models.paper": "nn.paper_blocks",
    "plan": "nn.plan",
    "subnet": "",
    "training.loss": "nn.loss",
    "training.result": "workflows.train.result",
    "training.scoring": "metrics.evaluation",
    # Format 2.
    "evaluation.prediction.results": "workflows.predict.results",
    "evaluation.scorers.classes": "metrics.scorers.classes",
    "evaluation.scorers.masks": "metrics.scorers.masks",
    "evaluation.scorers.numbers": "metrics.scorers.numbers",
    "evaluation.scorers.tags": "metrics.scorers.tags",
    "evaluation.scoring": "metrics.evaluation",
    "nn.program": "nn.programs.steps",
    "nn.subnet": "",
    "nn.task": "core.task",
}
_THEIR_PACKAGES = ("evaluation", "evaluation.prediction", "evaluation.scorers", "models", "training")


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        is_gone = package == "branchify" and (name in _MOVED or name in _THEIR_PACKAGES)
        return ModuleSpec(fullname, self, is_package=True) if is_gone else None

    def exec_module(self, module: ModuleType) -> None:
        if (new := _MOVED.get(module.__name__.removeprefix("branchify."))) is not None:
            vars(module)["__getattr__"] = partial(_class_in, f"branchify.{new}".rstrip("."))


def _class_in(module: str, name: str) -> Any:
    if not name[:1].isupper():
        raise AttributeError(name)
    return getattr(import_module(module), name)


def install() -> None:
    # First, since a folder of old bytecode in a clone would otherwise pass for a package.
    sys.meta_path.insert(0, _Finder())
