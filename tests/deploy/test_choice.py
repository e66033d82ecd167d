import pytest

from branchify import BranchifyError
from branchify.workflows.deploy.choice import Candidate, choose


def candidates(score, *rows):
    return [Candidate(name, name, False, None, {score: value}, time, time, 0) for name, value, time in rows]


CLASSIFIERS = candidates(
    "accuracy",
    ("own", 0.90, 1),
    ("stack", 0.93, 3),
    ("exits", 0.925, 1.4),
    ("int8", 0.91, 0.4),
    ("bad", 0.5, 0.2),
)


@pytest.mark.parametrize(
    ("max_drop", "budget", "expected"),
    [(0, None, "stack"), (0.005, None, "exits"), (0.02, None, "int8"), (0, 1, "int8"), (0.5, 3, "stack")],
)
def test_the_fastest_near_the_best_or_the_best_within_the_budget(max_drop, budget, expected):
    assert choose(CLASSIFIERS, max_drop, budget)[0].name == expected


def test_an_error_is_better_when_lower_and_may_grow_by_a_share():
    models = candidates("rmse", ("own", 201, 1), ("stack", 200, 3), ("int8", 204, 0.4))
    assert [choose(models, drop, None)[0].name for drop in (0, 0.005, 0.02)] == ["stack", "own", "int8"]
    assert choose(models, 0, 1)[0].name == "own"


def test_a_budget_that_nothing_meets_names_the_fastest_with_their_scores():
    with pytest.raises(
        BranchifyError, match=r"budget=0\.1.* 0\.20x with accuracy 0\.500 \(bad\); 0\.40x.*int8"
    ):
        choose(CLASSIFIERS, 0, 0.1)
