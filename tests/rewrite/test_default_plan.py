import pytest
from torch import nn

import branchify
from benchmarks.catalogue import build_weightless
from tests.release.write_format1 import FIXTURES, SIZE, sources


def test_every_group_is_whole_blocks_of_sixteen_channels():
    convs = [
        m for m in branchify.transform(build_weightless("resnet18")).modules() if isinstance(m, nn.Conv2d)
    ]
    grouped = [conv for conv in convs if conv.groups > 1]
    assert {conv.groups for conv in grouped} == {2, 3}
    assert not any(count % (16 * c.groups) for c in grouped for count in (c.in_channels, c.out_channels))


@pytest.mark.parametrize(("widths", "split"), [("parity", "blocks.5"), ("paper", "blocks.3")])
def test_a_depthwise_network_branches_its_last_stage_except_by_the_papers_rule(widths, split):
    assert branchify.transform(build_weightless("mobilenetv2_100"), widths=widths).plan.split == split


def test_a_densenet_branches_from_its_last_transition_since_its_last_block_cannot_meet_the_budget():
    source = build_weightless("timm:densenet121")
    assert branchify.transform(source).plan.split == "features.transition3"


def test_legacy_widths_load_a_state_dict_of_the_first_release():
    stored = branchify.load(FIXTURES / "timm_efficientnet.safetensors")
    options = {"groups": (1, 2), "input_size": SIZE, "tolerance": 0.2}
    rebuilt = branchify.transform(sources()["timm_efficientnet"], widths="legacy", **options)
    rebuilt.load_state_dict(stored.state_dict())
    assert (rebuilt.plan.split, rebuilt.plan.branches) == (stored.plan.split, stored.plan.branches)
