import pytest
import torch

import branchify
from branchify.engines.stopwatch import Stopwatch
from branchify.rewrite import latency
from tests.support import SMALL, macs_of, params_of, small_net


@pytest.mark.parametrize("fixed", [0.3, 0.5, 0.7])
@pytest.mark.parametrize("power", [0.5, 1])
def test_narrowing_ends_just_inside_the_allowed_time(fixed, power):
    share = latency.largest_share(lambda share: fixed + 0.9 * share**power, allowed=1.04)
    assert 1 <= fixed + 0.9 * share**power <= 1.04


def test_no_budget_is_given_up_for_next_to_nothing():
    assert latency.largest_share(lambda share: 1.29 + share / 100, allowed=1.04) == 1


@pytest.fixture
def on_a_device_with(monkeypatch):
    """The source takes 1, and an ensemble its share of the MACs and an overhead that depends on its plan."""

    def transform(overhead, source, **options):
        def slowdown(_, trial):
            return trial.plan.ensemble.macs / trial.plan.source.macs + overhead(trial.plan)

        monkeypatch.setattr(Stopwatch, "__init__", lambda *_, **__: None)
        monkeypatch.setattr(Stopwatch, "__str__", lambda _: "there")
        monkeypatch.setattr(Stopwatch, "slowdown", slowdown)
        return branchify.transform(source, input_size=SMALL, widths="latency", **options)

    return transform


def has_groups(plan):
    return any(layer.groups > 1 for branch in plan.branches for layer in branch.layers)


def test_a_default_plan_that_is_fast_enough_is_kept(on_a_device_with):
    found = on_a_device_with(lambda plan: 0, small_net())
    assert found.plan.branches == branchify.transform(small_net(), input_size=SMALL).plan.branches


def test_slow_groups_are_given_up_before_any_parameter(on_a_device_with):
    source = small_net()
    found = on_a_device_with(lambda plan: 0.3 * has_groups(plan), source)
    assert not has_groups(found.plan) and found.plan.split == "stage2"
    assert params_of(found) == pytest.approx(params_of(source), rel=0.02)


def test_the_split_moves_unless_the_user_chose_it(on_a_device_with):
    source, overhead = small_net(), lambda plan: 0.2 * (plan.split == "stage2")
    moved, kept = on_a_device_with(overhead, source), on_a_device_with(overhead, source, split="stage2")
    assert (moved.plan.split, kept.plan.split) == ("stage3", "stage2") and has_groups(moved.plan)
    assert params_of(kept) < 0.98 * params_of(source) <= params_of(moved)


def test_the_branches_give_up_what_the_overhead_takes(on_a_device_with):
    source = small_net()
    ensemble = on_a_device_with(lambda plan: 0.3, source, split="stage2")
    assert macs_of(ensemble, SMALL) / macs_of(source, SMALL) == pytest.approx(0.72, abs=0.025)
    assert params_of(ensemble) == ensemble.plan.ensemble.params < 0.75 * params_of(source)
    assert torch.equal(ensemble.trunk.stage1[0].weight, source.stage1[0].weight)


def test_an_overhead_beyond_reach_is_reported(on_a_device_with):
    with pytest.warns(UserWarning, match=r"No widths reached the source's time.*spend \d+%.*2\.\d\dx"):
        on_a_device_with(lambda plan: 2, small_net(), split="stage2")


def test_what_cannot_be_timed_is_refused():
    with pytest.raises(branchify.BranchifyError, match="not on meta"):
        branchify.transform(small_net().to("meta"), input_size=SMALL, widths="latency")
    with pytest.raises(branchify.BranchifyError, match="leave engine out"):
        branchify.transform(small_net(), engine="openvino")
