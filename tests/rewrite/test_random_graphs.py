"""Networks drawn at random from adds, concats, splits, depthwise convs and gates."""

import tempfile
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import branchify
from tests.support import (
    Apply,
    assert_every_parameter_gets_a_gradient,
    assert_parity,
    assert_rebuilt_faithfully,
    assert_survives_saving,
    conv_block,
    randomise_scales,
)

SIZE = (3, 16, 16)
widths = st.integers(16, 64)


@st.composite
def blocks(draw, inputs, depth):
    """A block and its output width. Blocks nest, so that constraints pile up on the same channels."""
    kinds = ["conv", "depthwise", "gate", "shuffle"] + ["chain", "add", "concat", "split", "slice"] * depth
    kind = draw(st.sampled_from(kinds[::-1]))
    if kind == "depthwise":
        times = draw(st.integers(1, 2))
        return nn.Conv2d(inputs, inputs * times, 3, padding=1, groups=inputs), inputs * times
    if kind == "gate":
        gate = nn.Sequential(nn.Conv2d(inputs, 8, 1), nn.SiLU(), nn.Conv2d(8, inputs, 1), nn.Sigmoid())
        return Apply(lambda b, x: x * b.gate(x.mean((2, 3), keepdim=True)), gate=gate), inputs
    if kind == "shuffle" and inputs % 2 == 0:
        return Apply(_shuffle), inputs
    if kind in ("split", "slice") and inputs >= 16:
        at = draw(st.integers(8, inputs - 8))
        inner, width = draw(blocks(at, depth - 1))

        def forward(block, x):
            left, right = x.split([at, inputs - at], 1) if kind == "split" else (x[:, :at], x[:, at:])
            return torch.cat([right, block.inner(left)], 1)

        return Apply(forward, inner=inner), inputs - at + width
    if kind in ("chain", "add", "concat"):
        first, width = draw(blocks(inputs, depth - 1))
        if kind == "add":
            inner = first if width == inputs else nn.Sequential(first, nn.Conv2d(width, inputs, 1))
            return Apply(lambda b, x: x + b.inner(x), inner=inner), inputs
        if kind == "concat":
            return Apply(lambda b, x: torch.cat([x, b.inner(x)], 1), inner=first), inputs + width
        second, outputs = draw(blocks(width, depth - 1))
        return nn.Sequential(first, second), outputs
    outputs = draw(widths)
    return conv_block(inputs, outputs), outputs


def _shuffle(_, x):
    batch, channels, height, width = x.shape
    return x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(x.shape)


@st.composite
def networks(draw):
    torch.manual_seed(draw(st.integers(0, 100)))
    width = draw(widths)
    layers = [conv_block(3, width)]
    for scale in (2, 3):
        outputs = scale * draw(widths)
        block, after = draw(blocks(outputs, depth=3))
        layers.append(nn.Sequential(conv_block(width, outputs, stride=2), block))
        width = after
    head = [conv_block(width, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 5)]
    return randomise_scales(nn.Sequential(*layers, *head))


@settings(max_examples=30)
@given(networks())
def test_one_branch_with_copied_weights_is_the_source(source):
    assert_rebuilt_faithfully(source, SIZE)


@settings(max_examples=30)
@given(networks(), st.lists(st.integers(1, 3), min_size=2, max_size=4))
def test_any_groups_reach_parity_train_and_save(source, groups):
    ensemble = branchify.transform(source, groups=groups, input_size=SIZE)
    images = torch.randn(2, *SIZE)
    assert_parity(source, ensemble, SIZE)
    assert_every_parameter_gets_a_gradient(ensemble, images)
    with tempfile.TemporaryDirectory() as folder:
        assert_survives_saving(ensemble, images, Path(folder))
