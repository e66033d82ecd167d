"""Code that a naive trace gets silently wrong is kept as it is, or refused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import transforms
from torchvision.transforms import v2

import branchify
from benchmarks.catalogue import build
from branchify import BranchifyError
from tests.support import SMALL, Apply, assert_rebuilt_faithfully, copy_weights, small_net


def double_tensors(_, x):
    return x * 2 if type(x) is torch.Tensor else x


def add_constant(block, x):
    return x + torch.tensor([1.0]).to(next(block.parameters()).device)


@pytest.mark.parametrize(
    "first",
    [
        v2.Normalize([0.5] * 3, [0.2] * 3),
        transforms.Normalize([0.5] * 3, [0.2] * 3),
        v2.Resize((16, 16)),
        Apply(double_tensors),
        Apply(lambda _, x: x + 1 if x.device.type == "cpu" else x),
        Apply(add_constant, unused=nn.Parameter(torch.ones(1), requires_grad=False)),
    ],
)
def test_preprocessing_survives(first):
    source = nn.Sequential(first, small_net())
    assert_rebuilt_faithfully(source, SMALL)


def test_a_network_that_normalises_its_input_is_audited():
    source = nn.Sequential(transforms.Normalize([0.5] * 3, [0.2] * 3), small_net())
    assert branchify.audit(source, branchify.transform(source, input_size=SMALL)).ok


def test_type_test_in_the_top_level_forward_is_refused():
    source = Apply(lambda m, x: m.net(double_tensors(m, x)), net=small_net())
    with pytest.raises(BranchifyError, match="another result when traced"):
        branchify.transform(source, input_size=SMALL)


@pytest.mark.parametrize(
    "extra", [lambda m, features: features, lambda m, features: m.aux(features)], ids=["features", "aux"]
)
def test_train_mode_keeps_the_logits_wherever_they_are_returned(extra, images):
    def forward(m, x):
        features = m.body(x)
        return (extra(m, features), m.fc(features)) if m.training else m.fc(features)

    source = Apply(forward, body=small_net()[:-1], fc=nn.Linear(96, 10), aux=nn.Linear(96, 10))
    rebuilt = copy_weights(source, branchify.transform(source, n=1, input_size=SMALL))
    assert torch.equal(rebuilt(images), source(images)[1])


class RunningMean(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update, self.calls = update, 0
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.update(self, x.detach().mean())
            return x
        return x - self.mean - self.calls


UPDATES = {
    "in place": lambda m, value: m.mean.mul_(0.9).add_(value),
    "rebinding": lambda m, value: setattr(m, "mean", 0.9 * m.mean + value),
    "counter": lambda m, value: setattr(m, "calls", m.calls + 1),
}


@pytest.mark.parametrize("update", UPDATES)
def test_state_that_forward_updates_keeps_moving(update, images):
    source = small_net(RunningMean(UPDATES[update]))
    rebuilt = copy_weights(source, branchify.transform(source, n=1, input_size=SMALL))
    for model in (source, rebuilt) * 3:
        model(images)
    assert torch.equal(rebuilt.eval()(images), source.eval()(images))


def test_a_buffer_is_a_constant_whatever_its_name():
    prior = Apply(lambda m, x: x + m.bias)
    prior.register_buffer("bias", torch.randn(10))
    ensemble = branchify.transform(nn.Sequential(small_net(), prior), input_size=SMALL)
    assert torch.equal(ensemble.branches[2].get_submodule("1").bias, prior.bias)


@pytest.mark.parametrize(
    "kernel", [lambda x: x.size(3), lambda x: (x.size(2), x.size(3)), lambda x: x.shape[2:]]
)
def test_pooling_by_the_maps_own_size_runs_at_any_size(kernel):
    def forward(m, x):
        maps = m.body(x)
        return m.fc(F.avg_pool2d(maps, kernel(maps)).flatten(1))

    source, larger = Apply(forward, body=small_net()[:4], fc=nn.Linear(96, 10)), torch.randn(2, 3, 64, 64)
    rebuilt = copy_weights(source, branchify.transform(source, n=1, input_size=SMALL))
    assert torch.equal(rebuilt(larger), source(larger))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: Apply(lambda m, x: m.net(x).argmax(1), net=small_net()), "cannot be averaged"),
        (lambda: Apply(lambda m, x: m.net(x).T, net=small_net()), "first axis must be the batch"),
        (lambda: type("Two", (nn.Sequential,), {"forward": lambda s, x, y: x})(small_net()), "images alone"),
    ],
)
def test_other_outputs_and_inputs_are_refused_for_what_they_are(source, message):
    with pytest.raises(BranchifyError, match=message):
        branchify.transform(source(), input_size=SMALL)


def test_a_wrapped_network_without_a_classifier_is_a_backbone():
    source = nn.Sequential(build("resnet10t", num_classes=0))
    assert isinstance(branchify.transform(source, input_size=SMALL), branchify.Backbone)


def test_plan_reports_a_final_softmax_and_frozen_layers():
    source = nn.Sequential(small_net(), nn.LogSoftmax(1))
    source[0].fc.requires_grad_(False)
    plan = str(branchify.transform(source, input_size=SMALL).plan)
    assert "1: ends in LogSoftmax" in plan
    assert "0.fc: frozen in the source" in plan


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * 2 if torch.is_tensor(x) else x,
        lambda x: x * 2 if torch.jit.isinstance([x], list[torch.Tensor]) else x,
        lambda x: torch.as_tensor(x, dtype=torch.float64).float() + torch.as_tensor(x),
    ],
)
def test_torchs_own_type_tests_see_a_tensor(step):
    assert_rebuilt_faithfully(Apply(lambda m, x: m.net(step(x)), net=small_net()), SMALL)


def test_a_model_that_runs_is_not_said_to_have_the_wrong_input_size():
    source = Apply(lambda m, x: m.net(x if type(x) is torch.Tensor else x[:, :1]), net=small_net())
    with pytest.raises(BranchifyError, match="runs at input size 3x32x32, but not when traced"):
        branchify.transform(source, input_size=SMALL)


def test_a_refusal_names_the_unused_layers_that_swell_the_budget():
    source = Apply(lambda m, x: m.net(x), net=small_net(), spare=nn.Linear(2000, 2000))
    with pytest.raises(BranchifyError, match="do not depend on 96% of the source's parameters, in spare"):
        branchify.transform(source, input_size=SMALL)


def test_numpy_numbers_are_constants():
    source = Apply(lambda m, x: m.net(x).view(-1, np.int64(10)) * np.float32(0.5), net=small_net())
    assert_rebuilt_faithfully(source, SMALL)
