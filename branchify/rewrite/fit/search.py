"""Fit an ensemble, at the earliest split from which it still follows its source."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from branchify._utils.introspect import first_weight
from branchify.core.task import Task
from branchify.core.task_finding import task_of
from branchify.errors import BranchifyError
from branchify.nn.ensemble import Ensemble
from branchify.nn.plan import FitReport
from branchify.rewrite.analyse.learning import looks_trained
from branchify.rewrite.build.assembly import Assembler
from branchify.rewrite.fit.features import Trunks
from branchify.rewrite.fit.fitter import Fitter
from branchify.rewrite.fit.following import follows, is_poor
from branchify.rewrite.fit.generated import generated_sample
from branchify.rewrite.fit.inputs import Inputs
from branchify.rewrite.options import Options
from branchify.rewrite.solve.scheme import Scheme


@dataclass
class Candidate:
    scheme: Scheme
    ensemble: Ensemble
    fitter: Fitter
    report: FitReport


class SplitSearch:
    def __init__(self, assembler: Assembler, inputs: Inputs | None) -> None:
        """Without `inputs` it generates some."""
        self.assembler, source = assembler, assembler.source
        with self._working():
            sample = inputs.sample() if inputs else generated_sample(source, assembler.trace.input_size)
        self.trunks, self.has_data = Trunks(sample), inputs is not None
        self.task = Task("regression")
        if not assembler.planner.gives_features:
            self.task = task_of(source, torch.stack([sample.fitted[0]] * 2), assumed="multiclass")
        self._best: Candidate | None = None

    def best(self, options: Options) -> Scheme:
        """Late splits are the likeliest to follow and the quickest to fit, so it works back from those."""
        planner = self.assembler.planner
        if options.split is not None or options.is_source:
            return planner.default()
        rungs, first = planner.ladder()
        if not self.has_data:
            return rungs[first]  # generated inputs cannot show that an earlier split is safe
        missed: dict[Scheme, FitReport] = {}
        with self._working():
            # The trunk is most of the work, and few searches go back beyond the last stage.
            self.trunks.keep(self.assembler.builder(planner.last_stage_in(rungs[first:])))
            for scheme in rungs[first:]:
                if not self._try(scheme, missed) and (self._best or len(missed) > 1):
                    break
            for scheme in () if self._best else reversed(rungs[:first]):
                if self._try(scheme, missed):
                    break
        if self._best:
            return self._best.scheme
        nearest = max(missed, key=lambda candidate: missed[candidate].explained_variance)
        if options.must_follow and looks_trained(self.assembler.source):
            raise _refusal(nearest.split, missed[nearest])
        return nearest

    def fitted(self, scheme: Scheme) -> Ensemble:
        with self._working():
            best = self._best if self._best and self._best.scheme == scheme else self._fitted(scheme)
            best.fitter.finish(best.ensemble, best.report)
        return best.ensemble

    def _try(self, scheme: Scheme, missed: dict[Scheme, FitReport]) -> bool:
        candidate = self._fitted(scheme)
        # A head ignores much of what varies in its features, so the latest split of a backbone needs less.
        is_backbone = candidate.fitter.builder.split.gives_features
        if follows(candidate.report) or (is_backbone and not self._best and not is_poor(candidate.report)):
            self._best = candidate
        else:
            missed[scheme] = candidate.report
        return follows(candidate.report)

    def _fitted(self, scheme: Scheme) -> Candidate:
        """Tuning is slow and gains little, so it is only for a fit that falls short when no other serves."""
        candidate = self._solved(scheme)
        if self.has_data and not self._best and not follows(candidate.report):
            candidate.report = candidate.fitter.tune(candidate.ensemble, candidate.report)
        return candidate

    def _solved(self, scheme: Scheme) -> Candidate:
        self.assembler.planner.decide(scheme)  # a budget that cannot be met is refused before any work
        builder = self.assembler.builder(scheme)
        fitter = Fitter(builder, self.trunks.at(builder), self.task)
        inherited = self.assembler.inherit(scheme, fitter.importance)
        ensemble = self.assembler.assemble(scheme, inherited).eval()
        fitter.solve(ensemble, inherited)
        return Candidate(scheme, ensemble, fitter, fitter.report(ensemble))

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Without gradients, and without a caller's autocast, which would round the sums."""
        device = first_weight(self.assembler.source).device
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield


def _refusal(split: str, report: FitReport) -> BranchifyError:
    return BranchifyError(
        f"The ensemble follows its source from no split. The nearest, from {split}, was {report.summary()}. "
        f'Give more inputs as data, use fewer branches or groups, or pass split="{split}" to have that one '
        "and fine-tune it."
    )
