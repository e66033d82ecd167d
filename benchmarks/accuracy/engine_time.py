"""The time of each finished study's models in ONNX Runtime. Run `export`, then `time` on a quiet machine."""

from pathlib import Path
from typing import Literal

import torch
import typer

import branchify
from benchmarks import record
from benchmarks.accuracy import results
from benchmarks.accuracy.folders import folder_of
from benchmarks.accuracy.jobs import Job
from benchmarks.accuracy.studies import ARMS, BRANCHED, DEEP, PLAIN, SEEDS, STUDIES, Arm, Study
from benchmarks.accuracy.training import stack_of, train
from benchmarks.speed.networks import like_trained
from benchmarks.speed.questions import BATCHES, compared, directly
from branchify._utils.introspect import private_copy
from branchify._utils.timing import take_turns

RESULTS = record.RESULTS / "accuracy-time.json"
_SECONDS, _LEAST_TURNS = 3, 9


def file_of(study: Study, arm: str, work: Path) -> Path:
    return work / f"{study.name} {arm}.onnx"


def export(study: Study, data: Path, work: Path) -> None:
    """The networks as `train` builds them. Their time does not depend on what they have learned."""
    size = study.keywords["input_size"]

    def built(arm: Arm) -> torch.nn.Module:
        job, folder = Job(study, arm, study.settings[0]), folder_of(study.data, data, work)
        return like_trained(train(job, folder, work / "untrained" / job.name, epochs=0).model, size)

    models = {arm.name: built(arm) for arm in ARMS}
    # An engine would work out equal members only once.
    models[DEEP] = stack_of([_nudged(models[PLAIN]) for _ in SEEDS])
    for arm, model in models.items():
        branchify.export(model, file_of(study, arm, work), input_size=size)


@torch.no_grad()
def _nudged(model: torch.nn.Module) -> torch.nn.Module:
    copy = private_copy(model)
    for weight in copy.parameters():
        weight.add_(1e-4 * torch.randn_like(weight))
    return copy


def timed(study: Study, work: Path) -> list[record.Row]:
    rows = []
    for batch in BATCHES:
        images = torch.randn(batch, *study.keywords["input_size"])
        calls = {
            arm: directly("onnxruntime", file_of(study, arm, work), images) for arm in (PLAIN, BRANCHED, DEEP)
        }
        times = take_turns(calls, torch.device("cpu"), _SECONDS, _LEAST_TURNS)
        label = {"study": study.name, "batch": batch}
        rows += [label | {"arm": arm} | compared(times[arm], times[PLAIN]) for arm in (BRANCHED, DEEP)]
    return rows


def main(step: Literal["export", "time"], data: Path, work: Path, scores: Path = results.RESULTS) -> None:
    finished = {row["study"] for row in record.read(scores)}
    studies = [study for study in STUDIES if study.name in finished]
    if step == "export":
        for study in studies:
            export(study, data, work)
        return
    rows = [record.rounded(row) for study in studies for row in timed(study, work)]
    record.write(RESULTS, record.environment("onnxruntime") | {"threads": torch.get_num_threads()}, rows)


if __name__ == "__main__":
    typer.run(main)
