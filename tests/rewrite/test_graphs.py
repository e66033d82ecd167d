"""Hand-written forwards: each kind of operation is rebuilt faithfully and resized."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from timm import layers
from timm.layers.grn import GlobalResponseNorm
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import branchify
from benchmarks.catalogue import build
from branchify import BranchifyError
from tests.support import (
    SMALL,
    Apply,
    assert_every_parameter_gets_a_gradient,
    assert_parity,
    assert_rebuilt_faithfully,
    assert_survives_saving,
    copy_weights,
    randomise_scales,
    small_net,
    with_quick,
)


def shuffle(_, x):
    batch, channels, height, width = x.shape
    return x.view(batch, 4, channels // 4, height, width).transpose(1, 2).reshape(batch, -1, height, width)


def literal_split(block, x):
    left, right = torch.split(x, [16, 32], dim=1)
    return torch.cat([block.conv(left), right], 1)


def assign_to_slice(block, x):
    y = x.clone()
    y[:, :16] += block.conv(x[:, 32:])
    return y


def unused_in_place(block, x):
    y = block.conv(x)
    y.mul_(0.5)
    alias = y
    y += x
    return alias


def noisy_when_training(block, x):
    if block.training:
        x = x + torch.randn_like(x)
    return F.dropout(x, 0.5, block.training)


def learned(*shape):
    return nn.Parameter(torch.randn(shape))


def self_attention(block, x):
    batch, _, height, width = x.shape
    tokens = block.qkv(x).view(batch, 3, 2, 24, -1).transpose(-1, -2)
    return (
        F.scaled_dot_product_attention(*tokens.unbind(1)).transpose(-1, -2).reshape(batch, 48, height, width)
    )


def heads_sized_by_the_input(block, x):
    batch, channels, height, width = x.shape
    queries = block.query(x).view(batch, 2, channels // block.divisor, height, width)
    return x * queries.mean((1, 2))[:, None].sigmoid()


def routed(block, x):
    return block.conv(x, block.router(x.mean((2, 3))).sigmoid())


def shortcut_padded_with_zeros(block, x):
    batch, _, height, width = x.shape
    narrow = block.conv(x)
    return x + torch.cat([narrow, torch.zeros(batch, x.size(1) - narrow.size(1), height, width)], 1)


class LenAndIsinstance(nn.Module):
    def forward(self, x):
        assert x.shape[1] == 48
        return x * x.view(len(x), 48, -1).mean(2)[..., None, None] if isinstance(x, torch.Tensor) else x


BLOCKS = {
    "shuffle": lambda: Apply(shuffle),
    "literal split": lambda: Apply(literal_split, conv=nn.Conv2d(16, 16, 3, padding=1)),
    "chunk": lambda: Apply(lambda _, x: torch.cat(x.chunk(2, 1)[::-1], 1)),
    "slice assignment": lambda: Apply(assign_to_slice, conv=nn.Conv2d(16, 16, 1)),
    "in place": lambda: Apply(unused_in_place, conv=nn.Conv2d(48, 48, 1)),
    "bare parameter": lambda: Apply(
        lambda b, x: x * b.scale.view(1, 48, 1, 1), scale=nn.Parameter(torch.ones(48))
    ),
    "constants": lambda: Apply(
        lambda b, x: x * b.half_.view(1) + torch.tensor(2.0), half_=torch.tensor([0.5])
    ),
    "module made in forward": lambda: Apply(lambda _, x: nn.Tanh()(x)),
    "called twice": lambda: Apply(lambda b, x: b.conv(b.conv(x)), conv=nn.Conv2d(48, 48, 3, padding=1)),
    "mode-dependent": lambda: Apply(noisy_when_training),
    "functional drop path": lambda: Apply(lambda b, x: layers.drop_path(x, 0.5, b.training)),
    "builtins": LenAndIsinstance,
    "depth multiplier": lambda: nn.Sequential(
        nn.Conv2d(48, 96, 3, padding=1, groups=48), nn.Conv2d(96, 48, 1)
    ),
    "few wide groups": lambda: nn.Conv2d(48, 48, 3, padding=1, groups=2),
    "group norm": lambda: nn.GroupNorm(16, 48),
    "frozen norm": lambda: FrozenBatchNorm2d(48),
    "layer norm 2d": lambda: layers.LayerNorm2d(48),
    "prelu": lambda: nn.PReLU(48),
    "blur pool": lambda: layers.BlurPool2d(48, stride=1),
    "eca": lambda: layers.EcaModule(48),
    "global context": lambda: layers.GlobalContext(48),
    "response norm": lambda: GlobalResponseNorm(48, channels_last=False),
    "evo norm": lambda: layers.EvoNorm2dS0(48, groups=4),
    "split attention": lambda: layers.SplitAttn(48, radix=2),
    "conditional conv": lambda: Apply(routed, conv=layers.CondConv2d(48, 48), router=nn.Linear(48, 4)),
    "functional conv": lambda: Apply(
        lambda b, x: F.conv2d(x, b.kernel, b.shift, padding=1),
        kernel=learned(48, 48, 3, 3),
        shift=learned(48),
    ),
    "functional depthwise conv": lambda: Apply(
        lambda b, x: F.conv2d(x, b.kernel, None, 1, 1, 1, 48), kernel=learned(48, 1, 3, 3)
    ),
    "functional linear": lambda: Apply(
        lambda b, x: F.linear(x.transpose(1, 3), F.normalize(b.matrix)).transpose(1, 3),
        matrix=learned(48, 48),
    ),
    "functional group norm": lambda: Apply(lambda b, x: F.group_norm(x, 3, b.scale), scale=learned(48)),
    "functional instance norm": lambda: Apply(
        lambda b, x: F.instance_norm(x, weight=b.scale), scale=learned(48)
    ),
    "zeros of a computed size": lambda: Apply(shortcut_padded_with_zeros, conv=nn.Conv2d(48, 32, 1)),
    "zeros of a given size": lambda: Apply(
        lambda _, x: x + torch.zeros((x.shape[0], 1, 1, 1), device=x.device)
    ),
    "shortcut padded by a literal": lambda: Apply(
        lambda b, x: x + F.pad(b.conv(x), (0, 0, 0, 0, 8, 8)), conv=nn.Conv2d(48, 32, 1)
    ),
    "device of the weights": lambda: Apply(
        lambda b, x: b.conv(x.to(next(b.parameters()).device).to(b.conv.weight.device).type(x.dtype)),
        conv=nn.Conv2d(48, 48, 1),
    ),
    "heads sized by the input": lambda: Apply(
        heads_sized_by_the_input, query=nn.Conv2d(48, 48, 1), divisor=2
    ),
    "narrow heads sized by the input": lambda: Apply(
        heads_sized_by_the_input, query=nn.Conv2d(48, 12, 1), divisor=8
    ),
    "self-attention": lambda: Apply(self_attention, qkv=nn.Conv2d(48, 144, 1)),
}


# One for each family of rules.
QUICK = ["shuffle", "literal split", "slice assignment", "mode-dependent", "group norm", "functional conv"]
QUICK += ["heads sized by the input", "narrow heads sized by the input"]


@pytest.mark.parametrize(
    "kind", with_quick(BLOCKS, *QUICK, "in place", "constants", "builtins", "called twice")
)
def test_rebuilt_network_is_the_source(kind):
    assert_rebuilt_faithfully(randomise_scales(small_net(BLOCKS[kind]())), SMALL)


@pytest.mark.parametrize("kind", with_quick(BLOCKS, *QUICK))
def test_block_is_resized_trained_and_saved(kind, images, tmp_path):
    source = small_net(BLOCKS[kind]())
    ensemble = branchify.transform(source, split="stage2", input_size=SMALL)
    assert min(branch.stage3[0][0].in_channels for branch in ensemble.branches) < 48
    assert_parity(source, ensemble, SMALL)
    assert_every_parameter_gets_a_gradient(ensemble, images)
    assert_survives_saving(ensemble, images, tmp_path)


def test_literal_size_in_view_before_a_linear_layer(images):
    flatten = Apply(lambda _, x: F.max_pool2d(x, 4).view(-1, 96 * 2 * 2))
    source = nn.Sequential(*small_net()[:4], flatten, nn.Linear(384, 64), nn.ReLU(), nn.Linear(64, 10))
    ensemble = branchify.transform(source, input_size=SMALL)
    branch = ensemble.branches[0]
    assert branch.get_submodule("5").in_features == 4 * branch.get_submodule("3.1.0").out_channels < 384
    assert ensemble(images).shape == (3, 10)


@pytest.mark.parametrize(
    ("block", "name"),
    [
        (lambda: Apply(lambda _, x: torch.roll(x, 1, 1)), "roll"),
        (lambda: nn.utils.spectral_norm(nn.Conv2d(48, 48, 1)), "Conv2d"),
    ],
)
def test_unknown_operation_keeps_its_width_and_is_reported(block, name):
    source = small_net(block())
    ensemble = branchify.transform(source, input_size=SMALL)
    assert [branch.stage3[0][0].in_channels for branch in ensemble.branches] == [48] * 3
    assert f"middle: no rule resizes this {name}" in str(ensemble.plan)
    assert branchify.audit(source, ensemble).ok
    assert_rebuilt_faithfully(source, SMALL)


def test_attention_with_a_literal_scale_keeps_the_width_it_was_computed_from():
    def attend(block, x):
        query, key = block.query(x).flatten(2), block.key(x).flatten(2)
        return (x.flatten(2) @ (query.transpose(1, 2) @ key * 16**-0.5).softmax(1)).view_as(x)

    source = small_net(
        Apply(attend, query=nn.Conv2d(48, 16, 1), key=nn.Conv2d(48, 16, 1)), widths=(24, 48, 384)
    )
    ensemble = branchify.transform(source, input_size=SMALL, tolerance=0.1)
    assert [branch.middle.query.out_channels for branch in ensemble.branches] == [16] * 3
    assert ensemble.branches[0].middle.query.in_channels < 48
    assert "middle: no rule resizes this matmul" in str(ensemble.plan)


def test_depth_multiplier_on_the_trunk_shrinks_in_the_branches():
    widen = nn.Sequential(nn.Conv2d(48, 192, 3, padding=1, groups=48), nn.Conv2d(192, 48, 1))
    ensemble = branchify.transform(small_net(widen), split="middle", input_size=SMALL)
    first = ensemble.branches[0].middle[0]
    assert first.groups == first.in_channels == 48
    assert first.out_channels in (48, 96, 144)


def test_a_branch_cannot_overwrite_what_the_next_one_reads(images):
    source = small_net(nn.SiLU(inplace=True))
    ensemble = branchify.transform(source, n=2, split="middle", input_size=SMALL).eval()
    alone = [branch(ensemble.trunk(images)) for branch in ensemble.branches]
    assert torch.equal(ensemble(images, members=True), torch.stack(alone))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.zoo
def test_modes_switch_whichever_mode_the_source_was_in(training):
    source = build("efficientnet_b0", drop_rate=0.2, drop_path_rate=0.1).train(training)
    ensemble = branchify.transform(source, input_size=(3, 64, 64))
    assert {module.training for module in ensemble.modules()} == {training}
    images = torch.randn(4, 3, 64, 64)
    assert torch.equal(ensemble.eval()(images), ensemble(images))
    assert not torch.equal(ensemble.train()(images), ensemble(images))
    assert all(m.running_mean.any() for m in ensemble.modules() if isinstance(m, nn.BatchNorm2d))


@pytest.mark.zoo
def test_same_padding_runs_at_another_size():
    source, images = randomise_scales(build("tf_efficientnet_b0")).eval(), torch.randn(2, 3, 65, 65)
    rebuilt = copy_weights(source, branchify.transform(source, n=1, input_size=(3, 64, 64), init="fresh"))
    assert torch.equal(rebuilt(images), source(images))


@pytest.mark.zoo
def test_auxiliary_heads_are_dropped_and_reported():
    source = build("torchvision:googlenet", aux_logits=True, init_weights=False)
    ensemble = branchify.transform(source)
    ensemble(torch.randn(2, 3, 64, 64), members=True).sum().backward()
    assert all(parameter.grad is not None for parameter in ensemble.parameters())
    assert "aux1, aux2: dropped as an auxiliary head" in str(ensemble.plan)
    assert branchify.audit(source, ensemble).ok
    rebuilt, images = copy_weights(source, branchify.transform(source.eval(), n=1)), torch.randn(1, 3, 64, 64)
    assert torch.equal(rebuilt(images), source(images))


def test_block_that_chooses_by_size_takes_both_paths():
    def halve_if_large(block, x):
        return block.conv(F.avg_pool2d(x, 2) if x.shape[-1] > 16 else x)

    source = small_net(Apply(halve_if_large, conv=nn.Conv2d(48, 48, 1))).eval()
    rebuilt = copy_weights(source, branchify.transform(source, n=1, input_size=SMALL))
    large = torch.randn(1, 3, 64, 64)
    assert torch.equal(rebuilt(large), source(large))


def test_size_that_takes_an_untraced_path_is_refused_not_guessed(images):
    source = Apply(lambda m, x: m.net(x / 2 if x.shape[-1] > 32 else x), net=small_net())
    ensemble = branchify.transform(source, input_size=SMALL)
    assert "depends on the input's size" in str(ensemble.plan)
    assert ensemble(images[..., :30]).shape == (3, 10)
    with pytest.raises(BranchifyError, match="Transform again with this input_size"):
        ensemble(torch.randn(1, 3, 64, 64))


@torch.fx.wrap
def negate_if_positive(x):
    return -x if x.sum() > 0 else x


class Hidden(nn.Module):
    def forward(self, x):
        return negate_if_positive(x)


@pytest.mark.parametrize(
    "function",
    [lambda _, x: -x if x.sum() > 0 else x, lambda _, x: x / x.max().item(), lambda _, x: x * int(x.sum())],
)
def test_data_dependent_control_flow_names_the_module_and_a_way_round(function):
    with pytest.raises(BranchifyError, match=r"middle \(Apply\) has data-dependent.*torch.fx.wrap"):
        branchify.transform(small_net(Apply(function)), input_size=SMALL)


def test_the_way_round_works(images, tmp_path):
    source = small_net(Hidden()).eval()
    rebuilt = copy_weights(source, branchify.transform(source, n=1, input_size=SMALL))
    assert torch.equal(rebuilt(images), source(images))
    branchify.save(rebuilt, tmp_path / "m")
    assert torch.equal(branchify.load(tmp_path / "m", model=source)(images), source(images))


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_randomness_that_a_trace_would_freeze_is_refused(draw):
    with pytest.raises(BranchifyError, match="random numbers"):
        branchify.transform(small_net(Apply(lambda _, x: x * draw())), input_size=SMALL)


def test_a_block_that_draws_from_torch_apart_from_its_input_goes_on_drawing():
    assert_rebuilt_faithfully(small_net(Apply(lambda _, x: x * torch.rand(()))), SMALL)


@pytest.mark.parametrize("half", [lambda c: int(c / 2), lambda c: round(c * 0.5)])
def test_a_shuffle_sized_by_true_division_is_resized(half):
    def interleave(_, x):
        batch, channels, height, width = x.shape
        return x.reshape(batch, 2, half(channels), height, width).transpose(1, 2).reshape(x.shape)

    branch = branchify.transform(small_net(Apply(interleave)), input_size=SMALL).branches[0]
    seen = []
    branch.stage2.register_forward_hook(lambda _, args, result: seen.append(result))
    branch.stage3.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    branch(torch.randn(2, 24, 8, 8))
    assert seen[0].shape[1] < 48
    assert torch.equal(seen[1], F.channel_shuffle(seen[0], 2))


def test_loop_over_the_batch_is_refused_where_it_cannot_be_kept():
    source = Apply(lambda m, x: m.net(torch.stack([x[i] for i in range(x.size(0))])), net=small_net())
    with pytest.raises(BranchifyError, match="depends on its batch size"):
        branchify.transform(source, input_size=SMALL)


def test_layer_with_a_hidden_width_is_named():
    class Stubborn(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(-1, 48, 16, 16)

    with pytest.raises(BranchifyError, match=r"does not run once resized: branches\.0\.middle"):
        branchify.transform(small_net(Stubborn(48, 48, 1)), input_size=SMALL)
