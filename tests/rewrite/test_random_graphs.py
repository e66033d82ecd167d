"""Random classifiers and U-Nets of any rank, from adds, concats, splits, depthwise convs and gates."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import interpolate
from torch.utils._pytree import tree_leaves

import branchify
from tests.support import (
    Apply,
    assert_every_parameter_gets_a_gradient,
    assert_parity,
    assert_rebuilt_faithfully,
    assert_survives_saving,
    conv_block,
    randomise_scales,
    with_slow,
)

SIZES = {1: (3, 64), 2: (3, 16, 16), 3: (3, 8, 8, 8)}
widths = st.integers(16, 64)


def layer(name, rank, *args, **options):
    return getattr(nn, f"{name}{rank}d")(*args, **options)


@st.composite
def blocks(draw, inputs, depth, rank):
    """A block and its output width. Blocks nest, so that constraints pile up on the same channels."""
    kinds = ["conv", "depthwise", "gate", "shuffle"] + ["chain", "add", "concat", "split", "slice"] * depth
    kind = draw(st.sampled_from(kinds[::-1]))
    if kind == "depthwise":
        times = draw(st.integers(1, 2))
        return layer("Conv", rank, inputs, inputs * times, 3, padding=1, groups=inputs), inputs * times
    if kind == "gate":
        gate = nn.Sequential(
            layer("Conv", rank, inputs, 8, 1), nn.SiLU(), layer("Conv", rank, 8, inputs, 1), nn.Sigmoid()
        )
        return Apply(
            lambda b, x: x * b.gate(x.mean(tuple(range(2, 2 + rank)), keepdim=True)), gate=gate
        ), inputs
    if kind == "shuffle" and inputs % 2 == 0:
        return Apply(_shuffle), inputs
    if kind in ("split", "slice") and inputs >= 16:
        at = draw(st.integers(8, inputs - 8))
        inner, width = draw(blocks(at, depth - 1, rank))

        def forward(block, x):
            left, right = x.split([at, inputs - at], 1) if kind == "split" else (x[:, :at], x[:, at:])
            return torch.cat([right, block.inner(left)], 1)

        return Apply(forward, inner=inner), inputs - at + width
    if kind in ("chain", "add", "concat"):
        first, width = draw(blocks(inputs, depth - 1, rank))
        if kind == "add":
            inner = first if width == inputs else nn.Sequential(first, layer("Conv", rank, width, inputs, 1))
            return Apply(lambda b, x: x + b.inner(x), inner=inner), inputs
        if kind == "concat":
            return Apply(lambda b, x: torch.cat([x, b.inner(x)], 1), inner=first), inputs + width
        second, outputs = draw(blocks(width, depth - 1, rank))
        return nn.Sequential(first, second), outputs
    outputs = draw(widths)
    return conv_block(inputs, outputs, rank=rank), outputs


def _shuffle(_, x):
    batch, channels, *extent = x.shape
    return x.view(batch, 2, channels // 2, *extent).transpose(1, 2).reshape(x.shape)


@st.composite
def encoders(draw, rank, depth):
    """Three stages, and the width of each."""
    sizes = [draw(widths)]
    stages = [conv_block(3, sizes[0], rank=rank)]
    for scale in (2, 3):
        outputs = scale * draw(widths)
        block, after = draw(blocks(outputs, depth, rank))
        stages.append(nn.Sequential(conv_block(sizes[-1], outputs, 2, rank), block))
        sizes.append(after)
    return stages, sizes


@st.composite
def classifiers(draw, rank):
    stages, sizes = draw(encoders(rank, depth=3))
    pool = layer("AdaptiveAvgPool", rank, 1)
    return nn.Sequential(*stages, conv_block(sizes[-1], 64, rank=rank), pool, nn.Flatten(), nn.Linear(64, 5))


class Rise(nn.Module):
    """A decoder's stage. It doubles the resolution, and joins a skip by a concat or an add."""

    def __init__(self, rank, inputs, skipped, outputs, upsampling, adds):
        super().__init__()
        self.resizes = upsampling == "interpolate"
        if upsampling == "transposed":
            self.up = layer("ConvTranspose", rank, inputs, outputs, 2, 2)
        else:
            doubling = nn.Identity() if self.resizes else nn.Upsample(scale_factor=2)
            self.up = nn.Sequential(conv_block(inputs, outputs, rank=rank), doubling)
        self.lateral = layer("Conv", rank, skipped, outputs, 1) if adds else None
        self.merge = conv_block(outputs if adds else outputs + skipped, outputs, rank=rank)

    def forward(self, x, skip):
        x = interpolate(self.up(x), skip.shape[2:]) if self.resizes else self.up(x)
        return self.merge(torch.cat([x, skip], 1) if self.lateral is None else x + self.lateral(skip))


@st.composite
def encoder_decoders(draw, rank):
    """With a mask alone, or in a tuple or a dict beside a coarse mask or a label."""
    stages, (fine, middle, coarse) = draw(encoders(rank, depth=2))
    styles = st.tuples(st.sampled_from(["transposed", "interpolate", "module"]), st.booleans())
    first, second = draw(widths), draw(widths)
    structure = draw(st.sampled_from(["tensor", "tuple", "dict"]))

    def forward(net, x):
        skips = [x := stage(x) for stage in net.encoder]
        halfway = net.rise1(x, skips[1])
        mask = net.head(net.rise2(halfway, skips[0]))
        if structure == "tuple":
            return mask, net.extra(halfway)
        return {"out": mask, "label": net.extra(x.flatten(2).mean(2))} if structure == "dict" else mask

    extras = {"tuple": layer("Conv", rank, first, 2, 1), "dict": nn.Linear(coarse, 3)}
    return Apply(
        forward,
        encoder=nn.ModuleList(stages),
        rise1=Rise(rank, coarse, middle, first, *draw(styles)),
        rise2=Rise(rank, first, fine, second, *draw(styles)),
        head=layer("Conv", rank, second, draw(st.integers(1, 4)), 1),
        extra=extras.get(structure),
    )


@st.composite
def networks(draw):
    """A network and its input size."""
    torch.manual_seed(draw(st.integers(0, 100)))
    rank = draw(st.sampled_from([2, 1, 3]))
    return randomise_scales(draw(classifiers(rank) | encoder_decoders(rank))), SIZES[rank]


@pytest.mark.parametrize("examples", with_slow([3, 30], 30))
def test_one_branch_with_copied_or_inherited_weights_is_the_source(examples):
    @settings(max_examples=examples)
    @given(networks())
    def check(network):
        source, size = network
        assert_rebuilt_faithfully(source, size)
        source = randomise_scales(source).eval()
        inherited, inputs = (
            branchify.transform(source, 1, input_size=size, init="inherit"),
            torch.randn(2, *size),
        )
        torch.testing.assert_close(inherited(inputs), source(inputs), rtol=1e-3, atol=1e-4)

    check()


@pytest.mark.parametrize("examples", with_slow([3, 30], 30))
def test_any_groups_reach_parity_train_and_save(examples):
    @settings(max_examples=examples)
    @given(networks(), st.lists(st.integers(1, 3), min_size=2, max_size=4))
    def check(network, groups):
        source, size = network
        ensemble = branchify.transform(source, groups=groups, input_size=size, init="fresh")
        inputs = torch.randn(2, *size)
        assert_parity(source, ensemble, size)
        shapes = [[output.shape for output in tree_leaves(model(inputs))] for model in (source, ensemble)]
        assert shapes[0] == shapes[1]
        assert_every_parameter_gets_a_gradient(ensemble, inputs)
        with tempfile.TemporaryDirectory() as folder:
            assert_survives_saving(ensemble, inputs, Path(folder))

    check()
