"""The files that `branchify evaluate` can write beside its report: predictions and two plots."""

from itertools import chain
from pathlib import Path

from branchify.errors import BranchifyError
from branchify.files.results import check_result, drafting_result, write_result
from branchify.metrics.evaluation import Evaluation
from branchify.report import chart_files
from branchify.report.charts import diversity_charts, reliability_charts
from branchify.report.rows import write_rows
from branchify.workflows.evaluate.predictions import image_rows
from branchify.workflows.train.run_folder import RunFolder


class FurtherFiles:
    """Making one checks the paths, before the slow work."""

    def __init__(
        self,
        run: Path,
        data: str,
        predictions: Path | None,
        reliability: Path | None,
        diversity: Path | None,
        overwrite: bool,
    ) -> None:
        self.predictions = predictions and check_result(predictions, (".csv",), overwrite, [data])
        self.reliability, self.diversity = (
            plot and _checked_plot(plot, Path(data), overwrite) for plot in (reliability, diversity)
        )
        if diversity:
            history = RunFolder(run if run.is_dir() else run.parent).read_checkpoint().history
            self._over_training = diversity_charts(history)

    def write(self, evaluation: Evaluation) -> None:
        if self.predictions:
            first = next(rows := image_rows(evaluation))
            with drafting_result(self.predictions) as file:
                write_rows(file, ".csv", chain([first], rows), first)
        if plot := self.reliability:
            write_result(plot, chart_files.drawn(reliability_charts(evaluation), plot.suffix))
        if plot := self.diversity:
            write_result(plot, chart_files.drawn(self._over_training, plot.suffix))


def _checked_plot(plot: Path, data: Path, overwrite: bool) -> Path:
    plot = check_result(plot, chart_files.SUFFIXES, overwrite)
    if plot.suffix.lower() == ".png" and data.resolve() in plot.resolve().parents[1:]:
        raise BranchifyError(
            f"{plot} lies among the data, and would pass for an image. Choose another place."
        )
    return plot
