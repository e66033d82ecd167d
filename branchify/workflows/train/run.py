"""One run from start to end: prepare it, take the folder, train each network, and save what came of it."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import cast

import torch
from lightning.fabric import Fabric

from branchify.core.info import note_weights
from branchify.data.datasets import locate
from branchify.files.saving import load
from branchify.nn.ensemble import Ensemble
from branchify.nn.predictor import Predictor
from branchify.workflows.train.calibration import why_not_calibrated, write_predictor
from branchify.workflows.train.comparison_page import write_comparison
from branchify.workflows.train.messages import announce
from branchify.workflows.train.options import Branching, TrainingOptions
from branchify.workflows.train.result import TrainingResult
from branchify.workflows.train.run_folder import RunFolder
from branchify.workflows.train.setup.networks import choose_branching, described, fitted_start, make_network
from branchify.workflows.train.setup.prepare import Settings, Setup, prepare
from branchify.workflows.train.setup.settings import settings_of
from branchify.workflows.train.setup.short_runs import recipe_for
from branchify.workflows.train.steps.processes import on_first_process, own_torch_state
from branchify.workflows.train.steps.trainer import Trainer


@dataclass(frozen=True)
class TrainingJob:
    """One network of the run."""

    branching: Branching
    network: Ensemble


def run(options: TrainingOptions, fabric: Fabric) -> TrainingResult:
    home = RunFolder(options.out)
    home.check_usable(options.resume, options.overwrite)
    folder = home.to_resume() if options.resume else home
    earlier = folder.read_settings() if options.resume and folder.settings_file.exists() else {}
    with own_torch_state(fabric.device), ExitStack() as held:
        torch.default_generator.manual_seed(options.seed)
        setup = prepare(options, folder, earlier)
        job, *plain_jobs = _make_jobs(options, setup, folder, earlier, fabric.device)

        fabric.launch()
        if not earlier:
            setup = replace(setup, recipe=fabric.broadcast(recipe_for(job.network, setup, options)))
        on_first_process(fabric, partial(held.enter_context, home.claimed(options.resume, options.overwrite)))
        if options.overwrite and fabric.broadcast(home.settings_file.exists()):
            folder = home.replacement
        on_first_process(fabric, partial(announce, setup))
        trainer = _trainer(job, folder, options, setup, fabric)
        evaluation, model = trainer.fit(), trainer.model
        reason = _calibrate(model, setup, folder, fabric)
        plain, plain_evaluation = None, None
        for plain_job in plain_jobs:
            plain = _trainer(plain_job, folder.plain, options, setup, fabric)
            plain_evaluation = plain.fit()
            _calibrate(plain.model, setup, folder.plain, fabric)
        if folder is not home:
            on_first_process(fabric, home.take_replacement)
        predictor = None if reason else cast(Predictor, load(home.predictor_file, setup.start.own_layers))
        result = TrainingResult(
            note_weights(model.cpu()),
            evaluation,
            plain_evaluation,
            fabric.is_global_zero,
            trainer.best_epoch,
            predictor,
            reason,
            trainer.fell_behind,
            plain is not None and plain.fell_behind,
        )
        if plain:
            write = partial(write_comparison, result, plain.model.cpu(), setup, home, options.data)
            on_first_process(fabric, write)
    return result


def _calibrate(model: Ensemble, setup: Setup, folder: RunFolder, fabric: Fabric) -> str | None:
    """Gives the reason, if the folder is left without a predictor."""
    if fabric.broadcast(folder.predictor_file.exists()):
        return None  # a finished run that is resumed keeps its own, which the user may have made
    if (reason := why_not_calibrated(model, setup)) is None:
        on_first_process(fabric, partial(write_predictor, model, setup, folder))
    return reason


def _make_jobs(
    options: TrainingOptions, setup: Setup, folder: RunFolder, earlier: Settings, device: torch.device
) -> list[TrainingJob]:
    """The ensemble, and with `compare` the plain model."""
    start = cache(partial(fitted_start, setup, device))

    def network(own_folder: RunFolder, branching: Branching) -> Ensemble:
        if options.resume and (saved := own_folder.latest_network()):
            return cast(Ensemble, load(saved, setup.start.own_layers))
        return make_network(start(), branching, setup, options.seed)

    branching = choose_branching(options, setup, earlier)
    jobs = [TrainingJob(branching, network(folder, branching))]
    if options.compare:
        # One plain branch is the source with every benefit that the ensemble has, such as rescaled weights.
        init = "inherit" if setup.start.is_trained and branching.init == "fresh" else branching.init
        plain = replace(branching, groups=(1,), init=init, head="mean")
        split = jobs[0].network.plan.split if init == "fit" else plain.split  # the one that the fit chose
        jobs.append(TrainingJob(plain, network(folder.plain, replace(plain, split=split))))
    return jobs


def _trainer(
    job: TrainingJob, folder: RunFolder, options: TrainingOptions, setup: Setup, fabric: Fabric
) -> Trainer:
    precision = fabric.strategy.precision.precision
    settings = settings_of(options, setup) | asdict(job.branching) | {"precision": precision}
    on_first_process(fabric, partial(folder.start, settings, locate(options.data), options.resume))
    network = job.network
    if saved := folder.latest_network():  # read again, since another process may have gone on meanwhile
        network = cast(Ensemble, load(saved, setup.start.own_layers))
    if saved == folder.checkpoint_file:
        described(
            network, setup, setup.dataset.splits["train"]
        )  # that of an earlier release has no record of its images
    return Trainer(fabric, network, setup, options, folder)
