"""The smallest model of every family that works, with real weights."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import branchify
from benchmarks import catalogue
from benchmarks.zoo import smallest_of_each_family
from branchify._utils.introspect import private_copy
from tests.support import (
    assert_every_parameter_gets_a_gradient,
    assert_survives_saving,
    copy_weights,
    randomise_scales,
)

pytestmark = pytest.mark.zoo

ONE_OF_EACH_KIND = {
    "timm:dpn48b": "literal slices",
    "timm:fasternet_t0": "literal split",
    "timm:ghostnet_050": "the trunk runs on through a depthwise conv and a concat",
    "timm:rexnet_100": "an add over part of the channels",
    "timm:hrnet_w18_small": "several tensors at the split",
    "timm:skresnet18": "selective kernels",
    "timm:resnest14d": "split attention",
    "timm:nf_regnet_b0": "standardised convs, in-place gains",
    "timm:mixnet_s": "mixed convs",
    "timm:efficientnet_cc_b0_4e": "conditional convs",
    "timm:fastvit_t8": "a depth multiplier on the trunk",
    "timm:convnextv2_atto": "response norm",
    "timm:repvit_m0_9": "a double head",
    "timm:convmixer_1024_20_ks9_p14": "no stages",
    "timm:mobilevit_xxs": "attention",
    "torchvision:shufflenet_v2_x0_5": "chunk and shuffle",
    "torchvision:squeezenet1_1": "a conv classifier",
}


OTHERS = sorted({*smallest_of_each_family("cnn"), *smallest_of_each_family("hybrid")} - set(ONE_OF_EACH_KIND))


@pytest.fixture(scope="module", params=[*ONE_OF_EACH_KIND, *OTHERS])
def source(request):
    torch.manual_seed(0)
    return catalogue.build(request.param).eval()


@pytest.fixture(scope="module")
def branched(source):
    return branchify.transform(source, seed=0)


@pytest.fixture(scope="module")
def images(source, branched):
    """Small ones, unless attention ties the network to its own size."""
    generator = torch.Generator().manual_seed(0)
    is_cnn = catalogue.kind(private_copy(source, "meta")) == "cnn"
    return torch.randn(4, *((3, 96, 96) if is_cnn else branched.plan.input_size), generator=generator)


def test_costs_match(source, branched):
    assert branchify.audit(source, branched).ok


def test_every_parameter_gets_a_gradient(branched, images):
    assert_every_parameter_gets_a_gradient(branched, images)


def test_eval_is_repeatable_and_only_training_moves_the_norms(branched, images):
    def batches_seen():
        return [m.num_batches_tracked.clone() for m in branched.modules() if isinstance(m, nn.BatchNorm2d)]

    before = batches_seen()
    with torch.no_grad():
        assert torch.equal(branched.eval()(images), branched(images))
        assert all(map(torch.equal, before, batches_seen()))
        branched.train()(images + 1)
    assert not any(map(torch.equal, before, batches_seen()))


def test_a_few_steps_lower_the_loss(branched, images):
    def loss():
        torch.manual_seed(0)
        return sum(
            cross_entropy(logits, torch.arange(4)) for logits in branched.train()(images, members=True)
        )

    optimiser, first = torch.optim.Adam(branched.parameters(), 1e-4), None
    for _ in range(3):
        optimiser.zero_grad()
        value = loss()
        value.backward()
        optimiser.step()
        first = first or value.item()
    assert loss().item() < first


def test_save_and_load_give_the_same_logits(branched, images, tmp_path):
    assert_survives_saving(branched, images, tmp_path)


def test_one_branch_with_copied_weights_is_the_source(source, images):
    rebuilt = copy_weights(randomise_scales(source), branchify.transform(source, n=1, init="fresh"))
    with torch.no_grad():
        expected = source(images)
        assert torch.equal(rebuilt(images), expected)
    assert expected.isfinite().all()


def test_one_branch_that_inherits_is_the_source(source, images):
    inherited = branchify.transform(randomise_scales(source), n=1, init="inherit")
    with torch.no_grad():
        expected = source(images)
        torch.testing.assert_close(
            inherited(images), expected, rtol=0, atol=1e-4 * expected.abs().max().item()
        )


def test_branches_inherit_whole_channels(source, images):
    """A norm's scale and shift are drawn at random, so the pair shows which channel it was."""
    ensemble = branchify.transform(randomise_scales(source), init="inherit").train()

    def channels(norm):
        return set(zip(norm.weight.tolist(), norm.bias.tolist(), strict=True))

    for branch in ensemble.branches:
        for path, layer in branch.named_modules():
            if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm) and layer.bias is not None:
                original = source.get_submodule(path)
                assert channels(layer) <= channels(original)
                assert len(channels(layer)) >= min(len(layer.bias), len(original.bias)) / 2
    assert_every_parameter_gets_a_gradient(ensemble, images)
