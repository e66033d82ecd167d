import pytest
import torch

import branchify
from branchify.rewrite import latency
from tests.support import SMALL, macs_of, params_of, small_net


@pytest.mark.parametrize("fixed", [0.3, 0.5, 0.7])
@pytest.mark.parametrize("power", [0.5, 1])
def test_the_search_ends_near_equal_time(fixed, power):
    share, slowdown = latency.search(lambda share: fixed + 0.9 * share**power, tolerance=0.02)
    assert slowdown == fixed + 0.9 * share**power == pytest.approx(1, abs=0.02)


def test_a_fast_ensemble_keeps_its_whole_budget():
    assert latency.search(lambda share: 0.8, tolerance=0.02) == (1, 0.8)


def test_no_budget_is_given_up_for_next_to_nothing():
    assert latency.search(lambda share: 1.29 + share / 100, tolerance=0.02)[0] == 1


@pytest.fixture
def timed_by_macs(monkeypatch):
    """A device on which the source takes 1, and an ensemble its share of the MACs and an overhead."""

    def use(overhead):
        def take_turns(ways, device, seconds):
            plan = ways["trial"].func.plan
            return {"trial": [plan.ensemble.macs / plan.source.macs + overhead] * 5, "source": [1] * 5}

        monkeypatch.setattr(latency, "optimize", lambda model, images: model)
        monkeypatch.setattr(latency, "take_turns", take_turns)

    return use


def test_the_branches_give_up_what_the_overhead_takes(timed_by_macs):
    timed_by_macs(0.3)
    source = small_net()
    ensemble = branchify.transform(source, input_size=SMALL, widths="latency")
    assert macs_of(ensemble, SMALL) / macs_of(source, SMALL) == pytest.approx(0.7, abs=0.025)
    assert params_of(ensemble) == ensemble.plan.ensemble.params < 0.75 * params_of(source)
    assert torch.equal(ensemble.trunk.stage1[0].weight, source.stage1[0].weight)
    assert "the source's time on cpu at batches of 1 and 16" in str(ensemble.plan)


def test_an_overhead_beyond_reach_is_reported(timed_by_macs):
    timed_by_macs(2)
    with pytest.warns(UserWarning, match=r"No widths reached the source's time.*spend \d%.*2\.\d\dx"):
        branchify.transform(small_net(), input_size=SMALL, widths="latency")


def test_a_model_without_weights_cannot_be_timed():
    with pytest.raises(branchify.BranchifyError, match="not on meta"):
        branchify.transform(small_net().to("meta"), input_size=SMALL, widths="latency")
