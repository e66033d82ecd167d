import pytest
from scipy import stats

from benchmarks import paired, record
from benchmarks.report.pages import measured_on


def test_a_row_keeps_the_machine_and_commit_that_measured_it(tmp_path):
    file = tmp_path / "results.json"
    first, second = {"commit": "aaa", "hardware": "old"}, {"commit": "bbb", "hardware": "new"}
    record.write(file, first, [{"seed": 0}])
    record.write(file, second, [*record.read(file), {"seed": 1}])
    assert record.read(file) == [{"seed": 0, "environment": first}, {"seed": 1, "environment": second}]
    assert measured_on(file) == "commit aaa and bbb, old and new"


def test_a_machine_without_git_still_gets_its_results(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "commit" not in record.environment() and "torch" in record.environment()


def test_a_difference_pairs_the_seeds_that_both_arms_have():
    ours, theirs = [0.80, 0.83, 0.79], [0.78, 0.82, 0.75]
    rows = [{"seed": seed, "accuracy": value} for seed, value in enumerate([*ours, 0.1])]
    baseline = [{"seed": seed, "accuracy": value} for seed, value in enumerate(theirs)][::-1]
    found = paired.difference(rows, baseline, "accuracy")
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())
    assert found.text() == "+2.3 (-1.5 to +6.1)"
    with pytest.raises(ValueError, match="occurs twice"):
        paired.difference(rows * 2, baseline, "accuracy")
