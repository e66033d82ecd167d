import copy
from collections import Counter
from functools import partial

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import branchify
from branchify import BranchifyError
from branchify.nn.stack import Stack
from tests.support import SMALL, Apply, conv_block, randomise_scales, same_weights, small_net

optimize = partial(branchify.optimize, engine="torch")


def optimized_faithfully(model, size=SMALL, **options):
    fast = optimize(randomise_scales(model), torch.randn(1, *size), **options)
    images = torch.randn(5, *size)
    with torch.no_grad():
        assert_close(fast(images), model.eval()(images), atol=1e-4, rtol=1e-4)
    return fast


def operations(module, images):
    counts = Counter()

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            counts[function.overloadpacket.__name__] += 1
            return function(*args, **kwargs or {})

    with Count(), torch.no_grad():
        module(images)
    return counts


def between_convs(function, **members):
    return nn.Sequential(conv_block(3, 8), Apply(function, **members), nn.Conv2d(8, 4, 3, 4), nn.Flatten())


@pytest.mark.parametrize("head", ["mean", "linear", "attention"])
def test_an_ensemble_gives_the_same_logits_and_members(head, images):
    ensemble = branchify.transform(small_net(), input_size=SMALL, head=head)
    fast = optimized_faithfully(ensemble)
    assert_close(fast(images, members=True), ensemble(images, members=True), atol=1e-4, rtol=1e-4)
    assert (fast.num_classes, fast.plan) == (10, ensemble.plan)


def test_a_stack_gives_the_same_mixture_and_members(images):
    stack = Stack([small_net(), small_net()], torch.tensor([0.25, 0.75]))
    assert_close(optimized_faithfully(stack)(images, members=True), stack(images, members=True))


@pytest.mark.parametrize(
    "name", ["test_efficientnet", "test_convnext", pytest.param("test_nfnet", marks=pytest.mark.zoo)]
)
def test_depthwise_channels_last_and_standardised_layers(name):
    model = timm.create_model(name, num_classes=10)
    optimized_faithfully(branchify.transform(model, groups=(1, 2), input_size=SMALL, tolerance=0.2))


def test_norms_are_folded(ensemble, images):
    before, after = operations(ensemble, images), operations(optimized_faithfully(ensemble), images)
    assert before["native_batch_norm"] == 13
    assert not {"native_batch_norm", "addcmul"} & set(after)


def write_through_a_view(self, x):
    y = x * 2
    y[:, :3].mul_(-1)
    return self.norm(self.conv(y))


def read_a_view_after_a_write(self, x):
    y = self.conv(x)
    view = y.transpose(2, 3)
    return y.relu_() + view


def use_before_and_after_the_norm(self, x):
    y = self.conv(x)
    return self.norm(y) * y


@pytest.mark.parametrize(
    "function",
    [
        write_through_a_view,
        read_a_view_after_a_write,
        use_before_and_after_the_norm,
        lambda self, x: self.norm(self.conv(x) + x),
        lambda self, x: self.norm(self.conv(x).relu()),
        lambda self, x: self.conv(x).add_(x, alpha=2),
        lambda self, x: self.conv(x) + x.mean((2, 3), keepdim=True),
        lambda self, x: self.conv(x) * self.norm.weight.view(-1, 1, 1) + 3,
        lambda self, x: self.conv(x) * torch.arange(32) / 32,
        lambda self, x: F.leaky_relu(self.conv(x) + x, 0.3, inplace=True),
        lambda self, x: self.conv(x).view(x.shape[0], 2, 4, 32, 32).transpose(1, 2).reshape(x.shape),
        lambda self, x: F.dropout2d(self.conv(x), 0.5, self.training).tanh_(),
    ],
)
def test_only_what_keeps_the_function_is_fused(function):
    optimized_faithfully(between_convs(function, conv=nn.Conv2d(8, 8, 3, padding=1), norm=nn.BatchNorm2d(8)))


def test_the_model_the_input_and_the_generator_are_left_alone(images):
    model = nn.Sequential(nn.ReLU(inplace=True), conv_block(3, 4), nn.Dropout(), nn.Flatten())
    before, given, state = copy.deepcopy(model), images.clone(), torch.get_rng_state()
    fast = optimize(model, images)
    assert model.training and same_weights(model, before) and torch.equal(torch.get_rng_state(), state)
    assert_close(fast.train()(images), before.eval()(given.clone()))
    assert torch.equal(images, given)


def test_a_narrower_dtype_answers_in_the_inputs(images):
    model = between_convs(lambda self, x: x).eval()
    logits = optimize(model, images, dtype=torch.bfloat16)(images)
    assert logits.dtype == torch.float32 and 1e-4 < (logits - model(images)).abs().max() < 0.05


def test_a_variance_beyond_the_range_of_a_half_is_folded_first(images):
    model = nn.Sequential(conv_block(3, 8), nn.Flatten()).eval()
    model[0][1].running_var.fill_(1e6)
    found = optimize(model, 1000 * images, dtype=torch.float16)(1000 * images)
    assert_close(found, model(1000 * images), atol=0.01, rtol=0.01)


def test_a_wider_dtype_and_the_callers_autocast_do_not_fail_the_check(images):
    model = between_convs(lambda self, x: x).eval()
    with torch.autocast("cpu"):
        fast = optimize(model, images, dtype=torch.float64)
    assert_close(fast(images), model(images))


def test_a_model_that_magnifies_its_own_rounding_is_held_to_that(images):
    def cancelling(self, x):
        return self.norm(self.conv(x) + 3e4) - 3e4

    model = between_convs(cancelling, conv=nn.Conv2d(8, 8, 1), norm=nn.BatchNorm2d(8, eps=1e-12)).eval()
    found, exact = optimize(model, images)(images), model.double()(images.double())
    assert_close(found.double(), exact, atol=0.01, rtol=0)


def test_an_autocast_block_in_the_forward_is_followed():
    def in_full_precision(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.conv(x.float())

    optimized_faithfully(between_convs(in_full_precision, conv=nn.Conv2d(8, 8, 1)))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: torch.cat([part * 2 for part in x.split(8)]),
        lambda self, x: x if x.shape[0] <= 8 else -x,
        lambda self, x: -x if x.shape[0] == 9 else x,
    ],
)
def test_another_path_for_larger_batches_is_refused(function, images, tmp_path):
    with pytest.raises(BranchifyError, match="batch of 9"):
        optimize(between_convs(function), images)
    with pytest.raises(BranchifyError, match="batch of 9"):
        branchify.export(between_convs(function), tmp_path / "m.pt2", input_size=SMALL)


def test_a_wrong_result_is_never_returned(images, monkeypatch):
    monkeypatch.setattr(
        "branchify.engines.torch_graph.fuse_conv_bn_weights",
        lambda w, b, *_: (w, nn.Parameter(w.new_zeros(len(w)))),
    )
    with pytest.raises(BranchifyError, match="differs from the model"):
        optimize(randomise_scales(between_convs(lambda self, x: x)), torch.zeros_like(images))


@pytest.mark.parametrize(
    ("function", "example", "message"),
    [
        (lambda self, x: x, torch.zeros(SMALL), r"does not run on.*shape \(32, 32\)"),
        (lambda self, x: x, [torch.zeros(SMALL)], "first axis is the batch; got list"),
        (lambda self, x: x, torch.zeros(1, 5, 32, 32), "does not run on"),
        (lambda self, x: x / 0, torch.zeros(1, *SMALL), "no NaN"),
        (lambda self, x: x if x.sum() > 0 else -x, torch.zeros(1, *SMALL), "must not read a tensor's values"),
        (lambda self, x: torch.stack(list(x)), torch.zeros(1, *SMALL), "loop over the batch|does not run"),
    ],
)
def test_bad_input_is_named(function, example, message):
    with pytest.raises(BranchifyError, match=message):
        optimize(between_convs(function), example)


def test_a_layer_that_assigns_to_its_weights_is_told_so(images):
    class MaxNormConv(nn.Conv2d):
        def forward(self, x):
            self.weight.data = self.weight.data.renorm(2, 0, 1)
            return super().forward(x)

    with pytest.raises(BranchifyError, match="assign to its weights"):
        optimize(nn.Sequential(MaxNormConv(3, 4, 3)), images)


def test_misuse_of_the_result_is_named(images, tmp_path):
    fast = optimize(between_convs(lambda self, x: x), images)
    for misuse, message in (
        (lambda: fast(images[..., :16]), "optimized for batches of 3x32x32"),
        (lambda: fast(images, members=True), "Only an ensemble"),
        (lambda: branchify.save(fast, tmp_path / "fast.safetensors"), "optimize it after loading"),
        (lambda: fast(images.byte()), "in torch.uint8"),
        (lambda: fast(images.numpy()), "got ndarray"),
        (fast.half, "cannot be moved or cast"),
        (fast.cpu().float().state_dict, "cannot be saved"),
        (lambda: optimize(fast, images), "optimized already"),
    ):
        with pytest.raises(BranchifyError, match=message):
            misuse()


@pytest.mark.zoo
def test_compiled(ensemble):
    optimized_faithfully(ensemble, compile=True)


def test_a_model_that_is_random_in_eval_mode_is_named_as_that():
    model = Apply(lambda m, x: m.fc(F.dropout(x.flatten(1))), fc=nn.Linear(12, 3))
    with pytest.raises(BranchifyError, match="other outputs on each call"):
        optimize(model, torch.randn(2, 3, 2, 2))


def test_an_ensemble_without_its_classifier_gives_its_embeddings():
    ensemble = branchify.transform(small_net(), input_size=SMALL)
    ensemble.reset_classifier(0)
    optimized_faithfully(ensemble)
