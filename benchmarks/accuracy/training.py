"""One job, in a worker's process: train, and keep what the model said of each image."""

from contextlib import nullcontext
from math import inf
from pathlib import Path
from typing import Any

import torch
from torch import nn

import branchify
from benchmarks import record
from benchmarks.accuracy.jobs import Job, Outcome, Work
from benchmarks.accuracy.own_samples import with_own_samples
from benchmarks.accuracy.studies import DEEP, PLAIN
from branchify._utils.introspect import best_device
from branchify.core.info import ModelInfo
from branchify.loop import Diverged
from branchify.metrics.evaluation import Evaluation, rank
from branchify.nn.stack import Stack
from branchify.workflows.bench.side_by_side import describe_device


def prepare_process() -> None:
    torch.set_num_threads(1)
    # Otherwise `train` lets cuDNN time its kernels, which means nothing on a GPU that others use too.
    torch.backends.cudnn.deterministic = True


def quickest_precision() -> str:
    """`train` keeps to float32 on a CPU. bfloat16 is quicker on one that has it, and far slower elsewhere."""
    return "bf16-mixed" if torch.cpu._is_avx512_bf16_supported() else "auto"


def train(job: Job, folder: Path, out: Path, **changes: Any) -> branchify.TrainingResult:
    keywords = job.study.keywords | job.study.labels | job.setting._asdict() | job.arm.keywords | changes
    return branchify.train(
        job.study.model,
        folder,
        out,
        n=1 if job.arm.base == PLAIN else None,
        seed=job.seed,
        validate_every=10_000,  # only after the last epoch, which is the result
        precision=quickest_precision(),
        workers=0,
        resume=True,
        **keywords,
    )


def stack_of(models: list[nn.Module]) -> nn.Module:
    """Their mean probabilities."""
    stack = Stack(models, torch.full((len(models),), 1 / len(models)))
    return ModelInfo.of(models[0]).attach_to(stack).eval()


def perform(job: Job, folder: Path, work: Work) -> None:
    about = {"environment": record.environment("lightning") | {"device": describe_device(best_device())}}
    members = [branchify.load(work.run_of(member) / "model.safetensors") for member in job.members]
    ensemble = stack_of(members) if members else None
    if job.arm.name == DEEP:
        work.keep(job, about | {"test": _tested(ensemble, job, folder)})
        return
    try:
        with with_own_samples() if job.arm.has_own_samples else nullcontext():
            result = train(job, folder, work.run_of(job), teacher=ensemble)
    except Diverged:
        work.keep(job, about | {"rank": [inf, inf]})  # a rate that is too high has lost, like any other
        return
    plan = result.model.plan
    outcome = {
        "rank": rank(result.evaluation.scores()),
        "split": plan.split,
        "macs_ratio": plan.ensemble.macs / plan.source.macs,
        "val": _by_image(result.evaluation, job),
        "test": _tested(result.model, job, folder),
    }
    work.keep(job, about | outcome)


def _tested(model: nn.Module, job: Job, folder: Path) -> Outcome:
    return _by_image(
        branchify.evaluate(model.to(best_device()), folder, split="test", **job.study.labels), job
    )


def _by_image(evaluation: Evaluation, job: Job) -> Outcome:
    """The scores, and each image's share in those on which models are compared."""
    tally, (main, nll, *_) = evaluation.scorer.tally, evaluation.scorer.compared
    columns = {"main": tally[main], "nll": tally[nll]}
    accepted = branchify.metrics.accepted_at_risk(evaluation.confidence, tally["error"], job.study.risk)
    return {
        "scores": evaluation.scores() | {"accepted": accepted},
        "images": {name: values.double().tolist() for name, values in columns.items()},
    }
