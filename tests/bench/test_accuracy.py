"""The benchmark of when branching pays: what it chooses on, what it publishes, and its intervals."""

import numpy as np
import pytest

from benchmarks import record
from benchmarks.accuracy import jobs, results
from benchmarks.accuracy.__main__ import run
from benchmarks.accuracy.differences import difference
from benchmarks.accuracy.folders import folder_of
from benchmarks.accuracy.studies import BRANCHED, DEEP, PLAIN, Arm, Setting, Study
from tests.training.support import FACTORY, make_folder

LOW, HIGH = Setting(0.01, 0), Setting(0.1, 0)
TAUGHT = Arm("taught", BRANCHED, is_taught=True)
STUDY = Study("toy", "colours", FACTORY, {"epochs": 2, "batch_size": 12}, (LOW, HIGH), (TAUGHT,))


def outcome(job):
    """Validation favours the high rate for the branched model alone, and the test images the other one."""
    is_good = (job.setting == HIGH) == (job.arm.base == BRANCHED)

    def scored(right):
        return {"scores": {"accuracy": right}, "images": {"main": [right] * 4, "nll": [1 - right] * 4}}

    return {"rank": [-is_good], "val": scored(is_good), "test": scored(not is_good), "environment": {}}


def test_each_side_chooses_on_validation_and_only_a_finished_study_is_published(tmp_path):
    work, file, order = jobs.Work(tmp_path), tmp_path / "results.json", []
    while job := next(jobs.ready([STUDY], work), None):
        assert file.exists() == (DEEP in order)
        assert work.has_done(*job.members)
        work.keep(job, outcome(job))
        results.write([STUDY], work, file)
        order.append(job.arm.name)
    assert order == [BRANCHED] * 4 + [PLAIN] * 4 + [DEEP] + ["taught"] * 3
    tested = {(row["arm"], row["lr"]) for row in record.matching(record.read(file), {"kind": "test"})}
    assert tested == {(BRANCHED, HIGH.lr), (PLAIN, LOW.lr), (DEEP, LOW.lr)}

    before = file.read_bytes()
    results.write([STUDY], jobs.Work(tmp_path / "empty"), file)
    assert file.read_bytes() == before


@pytest.mark.parametrize("between_runs", [0, 0.03])
def test_an_interval_holds_the_true_difference_nineteen_times_in_twenty(between_runs):
    random = np.random.default_rng(0)

    def arm(hardness, mean):
        return (
            hardness
            + random.normal(mean, 0.2, 300)
            + random.normal(random.normal(0, between_runs, (3, 1)), 0.3, (3, 300))
        )

    hits = 0
    for _ in range(600):
        hardness = random.normal(0, 1, 300)
        _, low, high = difference(arm(hardness, 0.05), arm(hardness, 0))
        hits += low < 0.05 < high
    assert 0.92 < hits / 600 < 0.98


def test_undivided_photos_are_each_put_in_one_split(tmp_path):
    make_folder(tmp_path / "data/trashnet", 20)
    folder = folder_of("trashnet", tmp_path / "data", tmp_path / "work")
    splits = [{link.resolve() for link in (folder / split).glob("*/*")} for split in ("train", "val", "test")]
    assert list(map(len, splits)) == [36, 9, 15] and len(set.union(*splits)) == 60


@pytest.mark.zoo
def test_a_study_runs_through_train(tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        make_folder(tmp_path / "colours" / split, 12, seed=seed)
    work, file = jobs.Work(tmp_path / "work"), tmp_path / "results.json"
    assert not run([STUDY], tmp_path, work, file, processes=1, seconds=0) and not file.exists()
    assert run([STUDY], tmp_path, work, file, processes=1, seconds=600)
    kinds = [row["kind"] for row in record.read(file)]
    assert [kinds.count(kind) for kind in ("tuning", "test", "difference", "trial")] == [4, 7, 3, 1]
