"""Table 1 of the paper."""

import pytest
from ptflops import get_model_complexity_info

import branchify
from benchmarks.catalogue import build
from branchify.zoo.paper import NETWORKS
from tests.support import params_of

NO_FUNCTIONS = {"count_functional": False}


def test_wide_resnet_row_is_exact():
    source = NETWORKS["wrn28_10"]()
    ensemble = branchify.transform(source, widths="paper")
    report = branchify.audit(source, ensemble)
    assert (report.params.original, report.params.ensemble) == (36_546_980, 36_842_574)
    assert (report.macs.original, report.macs.ensemble) == (5_951_175_168, 6_007_170_216)
    assert [branch.layer3[0].conv1.weight.shape[:2] for branch in ensemble.branches] == [
        (369, 184),
        (522, 130),
        (639, 106),
    ]
    assert ensemble.trunk.layer1[3].conv2.weight.equal(source.layer1[3].conv2.weight[:156, :156])
    assert "narrowed from 160 to 156" in str(ensemble.plan)


@pytest.mark.parametrize(
    ("name", "row"), [("resnet18", [11.22, 0.73, 11.50, 0.75]), ("resnet34", [21.34, 1.33, 21.55, 1.35])]
)
def test_resnet_rows_match_to_the_tables_precision(name, row):
    source = NETWORKS[name]()
    measured = []
    for model in (source, branchify.transform(source, widths="paper")):
        # The table's MACs include norms and biases, as this backend's do.
        macs, _ = get_model_complexity_info(
            model,
            (3, 32, 32),
            print_per_layer_stat=False,
            as_strings=False,
            backend_specific_config=NO_FUNCTIONS,
        )
        measured += [round(params_of(model) / 1e6, 2), round(macs / 1e9, 2)]
    assert measured == row


def test_single_densenet_has_the_tables_parameters():
    assert round(params_of(NETWORKS["densenet169"]()) / 1e6, 2) == 12.66


@pytest.mark.zoo
def test_formula_misses_parity_on_bottlenecks_as_table_4_does():
    source = build("resnet50")
    report = branchify.audit(source, branchify.transform(source, widths="paper"))
    assert report.params_ratio == pytest.approx(1.56, abs=0.015) and not report.ok
