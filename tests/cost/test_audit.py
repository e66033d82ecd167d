import copy
import pickle

import ptflops
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import branchify
from benchmarks.catalogue import build
from branchify import BranchifyError
from tests.support import SMALL, Apply, macs_of, params_of, same_weights, small_net


class OwnConv(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight * 2, padding=1)


def test_conv_subclass_is_counted_even_when_frozen_and_under_inference_mode():
    conv = OwnConv(8, 8, 3, padding=1, bias=False).requires_grad_(False)
    with torch.inference_mode():
        report = branchify.audit(conv, conv, input_size=(8, 4, 4))
    assert (report.params.original, report.macs.original, report.activation_bytes.original) == (
        576,
        9216,
        512,
    )


@pytest.mark.parametrize("spec", ["nf_resnet26", "tf_efficientnet_b0", "convnext_atto"])
def test_counts_are_torchs(spec):
    model = build(spec)
    report = branchify.audit(model, model, input_size=(3, 64, 64))
    assert (report.params.ensemble, report.macs.ensemble) == (params_of(model), macs_of(model, (3, 64, 64)))


def test_attention_is_counted():
    attend = Apply(lambda m, x: F.scaled_dot_product_attention(x, x, m.fc(x)), fc=nn.Linear(8, 8))
    assert branchify.audit(attend, attend, input_size=(1, 5, 8)).macs.original == 5 * 8 * 8 + 2 * 5 * 5 * 8


def test_model_that_needs_values_is_run_for_real():
    model = small_net(Apply(lambda _, x: x if x.sum() > 0 else -x))
    assert branchify.audit(model, small_net(), input_size=SMALL).macs_ratio == 1


def test_verdict_needs_both_costs_and_includes_the_bound():
    def ok(other, tolerance):
        reference = nn.Conv2d(1, 100, 1, bias=False)
        return branchify.audit(reference, other, input_size=(1, 4, 4), tolerance=tolerance).ok

    assert ok(nn.Conv2d(1, 102, 1, bias=False), 0.02) and not ok(nn.Conv2d(1, 97, 1, bias=False), 0.02)
    assert not ok(nn.Conv2d(1, 100, 1, stride=2, bias=False), 0.5)
    assert not ok(nn.Conv2d(1, 100, 1, bias=True), 0.5)


def test_audit_changes_nothing_and_prints_nothing(capsys):
    source = small_net()
    before, ensemble = copy.deepcopy(source), branchify.transform(source, input_size=SMALL)
    assert branchify.audit(source, ensemble).input_size == SMALL
    assert source.training and ensemble.training and same_weights(pickle.loads(pickle.dumps(source)), before)
    assert capsys.readouterr() == ("", "")


def test_audit_counts_the_module_and_not_its_plan(ensemble):
    ensemble.branches.append(copy.deepcopy(ensemble.branches[0]))
    assert branchify.audit(small_net(), ensemble).params_ratio > 1.3


def test_rows_add_up_and_match_the_modules():
    source = build("resnet18")
    ensemble = branchify.transform(source, head="linear")
    document = branchify.audit(source, ensemble).to_dict()
    rows = {(row["stage"], row["part"]): row for row in document["stages"]}
    assert rows["layer3", "source"]["params"] == params_of(source.layer3)
    assert rows["layer3", "source"]["macs"] == macs_of(source.layer3, (128, 28, 28))
    assert rows["layer4", "branches.2"]["params"] == params_of(ensemble.branches[2].layer4)
    for measure in ("params", "macs", "activation_bytes"):
        for side, is_source in (("original", True), ("ensemble", False)):
            parts = (row[measure] for row in rows.values() if (row["part"] == "source") == is_source)
            assert sum(parts) == document[measure][side]


def test_users_names_stay_text():
    source = nn.Sequential()
    for name, layer in small_net().named_children():
        source.add_module(name.replace("stage3", "[red]a|b<i>"), layer)
    report = branchify.audit(source, branchify.transform(source, input_size=SMALL))
    assert "[red]a|b<i>" in str(report)
    assert r"| \[red\]a\|b\<i\> | source |" in report.to_markdown()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.BatchNorm2d(3), "0 MACs"),
        (nn.ReLU(), "0 parameters"),
        (nn.Conv2d(4, 4, 1), "does not run at .* 3x32x32"),
    ],
)
def test_what_cannot_be_counted_is_an_error(model, message, capsys):
    with pytest.raises(BranchifyError, match=message):
        branchify.audit(model, model, input_size=SMALL)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("answer", "message"), [(None, "None MACs"), (1000, "counters disagree")])
def test_a_wrong_answer_from_ptflops_is_an_error(answer, message, monkeypatch):
    real = ptflops.get_model_complexity_info
    monkeypatch.setattr(ptflops, "get_model_complexity_info", lambda *a, **k: (answer, real(*a, **k)[1]))
    with pytest.raises(BranchifyError, match=message):
        branchify.audit(small_net(), small_net(), input_size=SMALL)
