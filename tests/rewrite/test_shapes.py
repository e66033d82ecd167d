"""Networks that are not image classifiers. Small ones always run, and the named targets are in the zoo."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map, tree_structure

import branchify
from benchmarks.targets import Target, list_targets
from branchify import BranchifyError, stacking
from branchify.rewrite.fit.inputs import Inputs
from tests.support import (
    CLIP,
    SIGNAL,
    SMALL,
    Apply,
    TwoHeads,
    UNet,
    assert_every_parameter_gets_a_gradient,
    assert_parity,
    assert_survives_saving,
    conv_block,
    randomise_scales,
    signal_net,
    small_net,
    video_net,
)

SMALL_NETS = {
    "u-net, two outputs": Target("", partial(UNet, auxiliary=True), SMALL, (3, 16, 24)),
    "3-d u-net, one channel": Target("", partial(UNet, 1, 1, rank=3), (1, 16, 16, 16), (1, 4, 8, 8)),
    "signal": Target("", signal_net, SIGNAL, (2, 37)),
    "video": Target("", video_net, CLIP, (3, 3, 10, 12)),
    "two heads": Target("", TwoHeads, SMALL, (3, 12, 16)),
}


@pytest.fixture(
    scope="module",
    params=[
        *(pytest.param(target, id=name) for name, target in SMALL_NETS.items()),
        *(pytest.param(target, id=name, marks=pytest.mark.zoo) for name, target in list_targets().items()),
    ],
)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def inputs(target):
    """Of another size than the one that the costs are matched at."""
    return torch.randn(2, *target.small_size, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def source(target, inputs):
    """Its norms have seen data, so that its outputs neither vanish nor explode."""
    torch.manual_seed(0)
    model = randomise_scales(target.build())
    stacking.refresh_norms(model, [torch.randn(4, *target.small_size)])
    return model.eval()


@pytest.fixture(scope="module")
def branched(target, source):
    ensemble = branchify.transform(source, input_size=target.input_size, seed=0, init="fresh")
    stacking.refresh_norms(ensemble, [torch.randn(4, *target.small_size)])
    return ensemble.eval()


@torch.no_grad()
def outputs_of(model, inputs, **options):
    return model(inputs, **options)


def assert_close(ours, theirs, share=1e-3):
    """Each tensor, to a share of its largest value."""
    for mine, expected in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        torch.testing.assert_close(mine, expected, rtol=0, atol=share * expected.abs().max().item())


def test_costs_match_and_the_branches_hold_a_real_share(target, source, branched):
    assert branchify.audit(source, branched).ok
    with torch.device("meta"):
        assert_parity(*(copy.deepcopy(model).to("meta") for model in (source, branched)), target.input_size)
    plan = branched.plan
    assert plan.trunk.cost.params < 0.6 * plan.source.params
    assert plan.trunk.cost.macs < 0.9 * plan.source.macs


def test_outputs_keep_their_structure_and_are_the_mean_of_the_members(source, branched, inputs):
    theirs, ours = outputs_of(source, inputs), outputs_of(branched, inputs)
    members = outputs_of(branched, inputs, members=True)
    theirs = dict(theirs) if isinstance(theirs, dict) else theirs  # torchvision's is an OrderedDict
    assert tree_structure(ours) == tree_structure(members) == tree_structure(theirs)
    assert [one.shape for one in tree_leaves(members)] == [(3, *one.shape) for one in tree_leaves(theirs)]
    assert_close(ours, tree_map(lambda one: one.mean(0), members), 1e-6)
    assert not any(torch.equal(one[0], one[1]) for one in tree_leaves(members))


def test_one_inherited_branch_is_the_source(target, source, inputs):
    one = branchify.transform(source, n=1, init="inherit", input_size=target.input_size)
    assert_close(outputs_of(one, inputs), outputs_of(source, inputs))


def test_every_parameter_gets_a_gradient(branched, inputs):
    assert_every_parameter_gets_a_gradient(copy.deepcopy(branched), inputs)


@pytest.mark.filterwarnings("ignore:The ensemble follows its source poorly")
def test_a_fit_comes_closer_to_the_source_than_inherited_weights(target, source, branched):
    data = torch.randn(12, *target.small_size)
    options = {"input_size": target.input_size, "split": branched.plan.split, "seed": 0}
    fitted = branchify.transform(source, init="fit", data=data, **options)
    inherited = branchify.transform(source, init="inherit", **options)
    seen = torch.stack(Inputs(data, source, target.input_size).sample().fitted)  # too few to generalise from
    theirs, *ours = (tree_leaves(outputs_of(model, seen)) for model in (source, fitted, inherited))
    for expected, close, far in zip(theirs, *ours, strict=True):
        assert (close - expected).norm() < (far - expected).norm()


def test_save_and_load_give_the_same_outputs(source, branched, inputs, tmp_path):
    assert_survives_saving(branched, inputs, tmp_path, source)


@pytest.mark.zoo
def test_optimize_gives_the_same_outputs(branched, inputs):
    fast = branchify.optimize(branched, inputs, engine="torch")
    assert_close(fast(inputs.flip(0)), outputs_of(branched, inputs.flip(0)))


@pytest.mark.zoo
def test_an_exported_file_gives_the_same_outputs(target, branched, inputs, tmp_path):
    from onnxruntime import InferenceSession

    file = tmp_path / "ensemble.onnx"
    branchify.export(branched, file, input_size=target.small_size)
    session = InferenceSession(file)
    ours = session.run(None, {session.get_inputs()[0].name: inputs.numpy()})
    file.unlink()
    assert_close(list(map(torch.from_numpy, ours)), outputs_of(branched, inputs))


def test_checkpoints_stack_and_average(branched, inputs, tmp_path):
    other = copy.deepcopy(branched)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter.mul_(1.02)
    files = [tmp_path / "first.pt", tmp_path / "second.pt"]
    for model, file in zip((branched, other), files, strict=True):
        torch.save(model.state_dict(), file)
    has_one_output = tree_leaves(outputs_of(branched, inputs))[0].shape[1] == 1
    stacked = stacking.stack(branched, files, task="multilabel" if has_one_output else None)
    averaged = stacking.average(branched, files)
    for file in files:
        file.unlink()

    def probabilities(model):
        main = tree_leaves(outputs_of(model, inputs))[0]
        return main.sigmoid() if main.shape[1] == 1 else main.softmax(1)

    assert_close(probabilities(stacked), (probabilities(branched) + probabilities(other)) / 2)
    assert tree_structure(outputs_of(stacked, inputs)) == tree_structure(outputs_of(branched, inputs))
    assert_close(list(averaged.parameters()), [1.01 * parameter for parameter in branched.parameters()])


def test_an_encoder_decoder_is_split_in_its_encoder_and_its_skips_cross():
    ensemble = branchify.transform(UNet(), input_size=SMALL)
    assert ensemble.plan.split == "down3"
    crossing = tree_leaves(ensemble.trunk(torch.randn(1, *SMALL)))
    assert {(1, 16, 32, 32), (1, 32, 16, 16)} <= {getattr(one, "shape", None) for one in crossing}
    for branch in ensemble.branches:
        assert branch.up2.in_channels != 64
        assert branch.head.out_channels == 4


@pytest.mark.filterwarnings("ignore:.*its forward stores self")
def test_a_block_may_hand_results_to_its_parent_through_a_shared_list():
    """As the deep supervision of MONAI's DynUNet does."""

    def supervised(block, x):
        block.results[0] = block.head(x.mean((2, 3)))
        return x

    results = [torch.zeros(1)]
    middle = Apply(supervised, head=nn.Linear(48, 3), results=results)
    source = Apply(lambda net, x: (net.body(x), net.results[0]), body=small_net(middle), results=results)
    images = torch.randn(2, *SMALL)
    source(images)  # which leaves a tensor with a history in the list
    one = branchify.transform(source.eval(), n=1, init="inherit", input_size=SMALL)
    assert_close(outputs_of(one, images), outputs_of(source, images))


@pytest.mark.parametrize(
    ("source", "size"), [(signal_net(), SMALL), (video_net(), SMALL), (small_net(), CLIP)]
)
def test_an_input_size_of_the_wrong_rank_is_named(source, size):
    with pytest.raises(BranchifyError, match="input_size"):
        branchify.transform(source, input_size=size)


def pyramid():
    stages = {"first": conv_block(3, 16), "second": conv_block(16, 32, 2), "third": conv_block(32, 64, 2)}
    return Apply(lambda net, x: [middle := net.second(net.first(x)), net.third(middle)], **stages)


@pytest.mark.parametrize("build", [lambda: small_net()[:4], pyramid])
def test_a_network_that_ends_in_feature_maps_is_a_backbone(build):
    with torch.device("meta"):
        model = build()
    assert isinstance(branchify.transform(model, n=1), branchify.Backbone)


def test_a_waveform_reaches_the_convs_as_a_spectrogram():
    def forward(m, x):
        return m.net(torch.stft(x[:, 0], 32, 16, window=m.window, return_complex=True).abs()[:, None])

    source = Apply(forward, net=small_net(channels=1), window=torch.hann_window(32)).eval()
    sounds = torch.randn(2, 1, 400)
    rebuilt = branchify.transform(source, n=1, init="inherit", input_size=(1, 256))
    torch.testing.assert_close(rebuilt(sounds), source(sounds))
    assert_parity(source, branchify.transform(source, input_size=(1, 256)), (1, 256))


def decoder_that_matches_sizes(match, axes=slice(2, None)):
    def forward(m, x):
        skip = m.down(x)
        up = m.up(m.deep(skip))
        if up.shape[axes] != skip.shape[axes]:
            up = match(up, skip)
        return m.head(m.merge(torch.cat([up, skip], 1)))

    deep = nn.Sequential(nn.MaxPool2d(2), conv_block(32, 64), conv_block(64, 64))
    layers = {"down": conv_block(3, 32), "deep": deep, "up": nn.ConvTranspose2d(64, 32, 2, 2)}
    return Apply(forward, **layers, merge=conv_block(64, 32), head=nn.Conv2d(32, 2, 1)).eval()


@pytest.mark.parametrize("axes", [slice(2, None), slice(None)])
def test_a_decoder_that_resizes_only_when_it_must_runs_at_any_size(axes, tmp_path):
    source = decoder_that_matches_sizes(
        lambda up, skip: nn.functional.interpolate(up, skip.shape[2:], mode="bilinear"), axes
    )
    rebuilt = branchify.transform(source, n=1, init="inherit", input_size=(3, 16, 16))
    for size in ((16, 16), (19, 21), (24, 20)):
        images = torch.randn(2, 3, *size)
        torch.testing.assert_close(rebuilt(images), source(images))
    assert_survives_saving(
        branchify.transform(source, input_size=(3, 16, 16)), torch.randn(1, 3, 19, 21), tmp_path
    )


@pytest.mark.parametrize("match", [lambda up, _: nn.functional.pad(up, (0, 1, 0, 1)), lambda up, _: 2 * up])
def test_a_path_for_unequal_sizes_that_changes_the_result_is_not_taken(match):
    source, images = decoder_that_matches_sizes(match), torch.randn(2, 3, 16, 16)
    rebuilt = branchify.transform(source, n=1, init="inherit", input_size=(3, 16, 16))
    torch.testing.assert_close(rebuilt(images), source(images))
    with pytest.raises(BranchifyError, match="this input differs from the traced one"):
        rebuilt(torch.randn(1, 3, 17, 17))
