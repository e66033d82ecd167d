"""Import paths and names of earlier releases, which programs and pickles still use. Each leads to today's."""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MODULES = {
    "deploy": "serialization",
    "atomic": "_utils.atomic",
    "cost.bench": "bench.side_by_side",
    "cost.speed": "bench.workloads",
    "cost.timing": "_utils.timing",
    "deploy.files": "serialization.files",
    "deploy.modules": "serialization.modules",
    "deploy.names": "serialization.names",
    "deploy.values": "serialization.values",
    "ensemble": "nn.ensemble",
    "heads": "nn.heads",
    "inference.assembly": "inference.torch_engine",
    "inference.cuda": "inference.torch_engine",
    "inference.merging": "inference.fusing",
    "introspect": "_utils.introspect",
    "layers": "nn.layers",
    "limits": "_utils.checks",
    "meta_kernels": "_utils.meta_kernels",
    "mixture": "nn.stack",
    "operations": "nn.operations",
    "plan": "nn.plan",
    "rehearsal": "_utils.dry_run",
    "rewrite.channels": "rewrite.analyse.channels",
    "rewrite.classifier": "rewrite.trace.classifier",
    "rewrite.cost_model": "rewrite.solve.cost_model",
    "rewrite.decide": "rewrite.solve.decide",
    "rewrite.deviations": "rewrite.solve.deviations",
    "rewrite.emit": "rewrite.build.emit",
    "rewrite.facts": "rewrite.trace.node_facts",
    "rewrite.fidelity": "rewrite.trace.fidelity",
    "rewrite.grouping": "rewrite.solve.grouping",
    "rewrite.inherit": "rewrite.build.inherit",
    "rewrite.initialise": "rewrite.build.initialise",
    "rewrite.proxy": "rewrite.trace.proxy",
    "rewrite.rules": "rewrite.analyse.rules",
    "rewrite.rules.custom": "rewrite.analyse.rules.custom",
    "rewrite.rules.functional": "rewrite.analyse.rules.functional",
    "rewrite.rules.layers": "rewrite.analyse.rules.layers",
    "rewrite.rules.pointwise": "rewrite.analyse.rules.pointwise",
    "rewrite.rules.registry": "rewrite.analyse.rules.registry",
    "rewrite.rules.shapes": "rewrite.analyse.rules.shapes",
    "rewrite.search": "rewrite.solve.search",
    "rewrite.split": "rewrite.analyse.split",
    "rewrite.stages": "rewrite.analyse.stages",
    "rewrite.tracer": "rewrite.trace.tracer",
    "rewrite.whole_modules": "rewrite.analyse.whole_modules",
    "rewrite.widths": "rewrite.analyse.widths",
    "stacking.batches": "nn.batches",
    "stacking.norms": "nn.norms",
    "subnet": "nn.subnet",
    "training.augment": "data.augment",
    "training.datasets": "data.datasets",
    "training.evaluate": "evaluation.evaluate",
    "training.exports": "evaluation.exports",
    "training.folders": "data.folders",
    "training.images": "data.images",
    "training.loss": "nn.loss",
    "training.scoring": "evaluation.scoring",
}

# Classes and functions that were renamed, or that left their module.
NAMES = {
    "cost.report.Comparison": "cost.report.CostPair",
    "cost.speed.Task": "bench.workloads.Workload",
    "models.paper.DenseLayer": "nn.paper_blocks.DenseLayer",
    "models.paper.PreActBlock": "nn.paper_blocks.PreActBlock",
    "rehearsal.rehearse": "_utils.dry_run.dry_run",
    "rewrite.build.Builder": "rewrite.build.builder.Builder",
    "rewrite.decide.Decision": "rewrite.solve.decide.SolvedPlan",
    "rewrite.rules.registry.Rule": "rewrite.analyse.rules.registry.ChannelRule",
    "rewrite.solve.solve_paper": "rewrite.solve.solver.solve_paper",
    "rewrite.solve.solve_parity": "rewrite.solve.solver.solve_parity",
    "rewrite.trace.Trace": "rewrite.trace.graphs.Trace",
    "rewrite.trace.trace": "rewrite.trace.graphs.trace",
    "training.images.Preprocessing": "nn.preprocessing.Preprocessing",
    "training.run_folder.Checkpoint": "training.run_folder.ResumeState",
    "training.run_folder.model_file_of": "serialization.run_files.model_file_of",
}


class _Aliases(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, old = fullname.partition(".")
        return ModuleSpec(fullname, self) if package == "branchify" and old in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        # The import system returns whatever a module leaves under its name.
        sys.modules[module.__name__] = _module(module.__name__.removeprefix("branchify."))


def _module(path: str) -> ModuleType:
    """Today's module for a path below branchify, old or new. The empty path is the package itself."""
    return importlib.import_module(f"branchify.{MODULES.get(path, path)}".rstrip("."))


def _old_attribute(owner: str, name: str) -> Any:
    path = f"{owner}.{name}".lstrip(".")
    if path in MODULES:
        return _module(path)
    if path in NAMES:
        module, _, new_name = NAMES[path].rpartition(".")
        return getattr(_module(module), new_name)
    raise AttributeError(f"module {_module(owner).__name__!r} has no attribute {name!r}")


def install() -> None:
    # First, or a file below an aliased package would be run a second time under its old name.
    sys.meta_path.insert(0, _Aliases())
    for owner in {path.rpartition(".")[0] for path in (*MODULES, *NAMES)}:
        vars(_module(owner))["__getattr__"] = partial(_old_attribute, owner)
