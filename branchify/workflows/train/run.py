"""One run from start to end: prepare it, take the folder, train each network, and save what came of it."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import cast

import torch
from lightning.fabric import Fabric

from branchify.core.info import ModelInfo
from branchify.data.datasets import locate
from branchify.files.saving import load, save
from branchify.metrics.evaluation import Evaluation
from branchify.nn.ensemble import Ensemble
from branchify.nn.predictor import Predictor
from branchify.workflows.train.calibration import calibrate_result, why_not_calibrated
from branchify.workflows.train.loop import Trainer
from branchify.workflows.train.networks import Branching, make_network, with_fitted_outputs
from branchify.workflows.train.options import TrainingOptions
from branchify.workflows.train.prepare import Prepared, prepare
from branchify.workflows.train.processes import on_first_process, own_torch_state
from branchify.workflows.train.progress import announce
from branchify.workflows.train.result import TrainingResult
from branchify.workflows.train.run_folder import PLAIN, RunFolder


@dataclass
class TrainingJob:
    """One network of the run, in a folder of its own."""

    folder: RunFolder
    branching: Branching
    network: Ensemble | None = None  # None while it is in the folder's checkpoint
    best_epoch: int | None = None


def run(options: TrainingOptions, fabric: Fabric) -> TrainingResult:
    folder = RunFolder(options.out)
    folder.check_usable(options.resume, options.overwrite)
    with own_torch_state(fabric.device), ExitStack() as held:
        prepared = prepare(options, folder)
        jobs = _make_jobs(options, prepared, fabric.device)
        fabric.launch()
        claim = folder.claimed(options.resume, options.overwrite)
        on_first_process(fabric, partial(held.enter_context, claim))
        on_first_process(fabric, partial(announce, prepared.course, prepared.source))
        evaluation, *plain = (_train(job, options, prepared, fabric) for job in jobs)

        model = cast(Ensemble, jobs[0].network)
        predictor, reason = None, why_not_calibrated(model, prepared.course)
        if reason is None:
            on_first_process(fabric, partial(calibrate_result, model, prepared.course, folder))
            predictor = cast(Predictor, load(folder.predictor_file, prepared.source.own_layers))
    plain_evaluation = plain[0] if plain else None
    return TrainingResult(
        model.cpu(),
        evaluation,
        plain_evaluation,
        fabric.is_global_zero,
        jobs[0].best_epoch,
        predictor,
        reason,
    )


def _make_jobs(options: TrainingOptions, prepared: Prepared, device: torch.device) -> list[TrainingJob]:
    source, branching = prepared.source, prepared.branching
    jobs = [TrainingJob(RunFolder(options.out), branching)]
    if options.compare:
        # One plain branch is the source with every benefit that the ensemble has, such as rescaled weights.
        init = "inherit" if source.is_trained and branching.init == "fresh" else branching.init
        jobs.append(
            TrainingJob(
                RunFolder(options.out / PLAIN), replace(branching, groups=(1,), init=init, head="mean")
            )
        )
    if new := [job for job in jobs if not (options.resume and job.folder.checkpoint_file.exists())]:
        model = with_fitted_outputs(source, prepared.course, device)
        for job in new:
            job.network = make_network(model, source.is_trained, job.branching, prepared.course, options.seed)
    return jobs


def _train(job: TrainingJob, options: TrainingOptions, prepared: Prepared, fabric: Fabric) -> Evaluation:
    folder, own_layers = job.folder, prepared.source.own_layers
    precision = fabric.strategy.precision.precision
    settings = {**prepared.settings, **asdict(job.branching), "precision": precision}
    on_first_process(fabric, partial(folder.start, settings, locate(options.data), options.resume))
    if job.network is None or folder.checkpoint_file.exists():
        job.network = cast(Ensemble, load(folder.checkpoint_file, own_layers))

    trainer = Trainer(fabric, job.network, prepared.course, options, folder)
    evaluation = trainer.fit("plain" if job.branching.groups == (1,) else "ensemble")
    job.best_epoch = trainer.best_epoch
    if options.patience is not None and job.best_epoch is not None:
        best = load(folder.best_file, own_layers)
        job.network.load_state_dict(best.state_dict())
        ModelInfo.of(best).attach_to(job.network)
        evaluation = trainer.validate()
    job.network.to(memory_format=torch.contiguous_format).eval().zero_grad()
    on_first_process(fabric, partial(save, job.network, folder.model_file))
    return evaluation
