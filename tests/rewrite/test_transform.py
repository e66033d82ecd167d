"""The options of `transform`, what it leaves alone, and what it refuses."""

import copy
import pickle

import pytest
import torch
from torch import nn

import branchify
from benchmarks.catalogue import build
from branchify import BranchifyError
from tests.support import SMALL, assert_parity, macs_of, params_of, randomise_scales, same_weights, small_net


@pytest.fixture(scope="module")
def resnet():
    return build("resnet18")


@pytest.fixture(scope="module")
def small_resnet():
    return build("resnet10t", channels=(16, 32, 64, 128), num_classes=10)


@pytest.mark.parametrize(
    "options",
    [{"shared_groups": 2}, {"split": "layer3.0.conv2", "groups": [3, 8]}, {"head": "attention"}],
    ids=str,
)
def test_options_keep_parity_in_a_small_resnet(small_resnet, options):
    ensemble = branchify.transform(small_resnet, input_size=SMALL, **options)
    assert_parity(small_resnet, ensemble, SMALL)
    assert [branch.layer4[0].conv2.groups for branch in ensemble.branches] == options.get("groups", [1, 2, 3])
    assert ensemble.trunk.layer2[0].conv2.groups == options.get("shared_groups", 1)
    assert next(ensemble.branches[0].named_parameters())[0].startswith(options.get("split", "layer3"))


@pytest.mark.parametrize(
    "options",
    [
        {"n": 1, "groups": (4,)},
        {"n": 2},
        {"n": 6},
        {"groups": [3, 3, 3, 8]},
        {"split": "layer2"},
        {"split": "layer4"},
        {"split": "layer3.1"},
        {"split": "layer3.0.conv2"},
        {"shared_groups": 2},
        {"shared_groups": 3, "groups": (2, 3, 4)},
        {"input_size": (3, 32, 96)},
        {"tolerance": 0.001},
        {"head": "linear"},
        {"head": "attention"},
    ],
    ids=str,
)
@pytest.mark.zoo
def test_options_keep_parity(resnet, options):
    ensemble = branchify.transform(resnet, **options)
    size, tolerance = options.get("input_size", (3, 224, 224)), options.get("tolerance", 0.02)
    assert params_of(ensemble) == ensemble.plan.ensemble.params == pytest.approx(11_689_512, rel=tolerance)
    assert macs_of(ensemble, size) == ensemble.plan.ensemble.macs
    assert ensemble.plan.ensemble.macs == pytest.approx(macs_of(resnet, size), rel=tolerance)
    groups = options.get("groups", range(1, options.get("n", 3) + 1))
    assert [branch.layer4[1].conv2.groups for branch in ensemble.branches] == list(groups)
    assert ensemble.trunk.layer1[1].conv2.groups == options.get("shared_groups", 1)
    assert next(ensemble.branches[0].named_parameters())[0].startswith(options.get("split", "layer3"))


@pytest.mark.parametrize(
    ("options", "size"),
    [({"output_stride": 8}, None), ({}, (3, 16, 16)), ({"in_chans": 1, "num_classes": 1}, None)],
)
@pytest.mark.zoo
def test_default_split_is_the_last_two_stages(options, size):
    assert branchify.transform(build("resnet18", **options), input_size=size).plan.split == "layer3"


def test_default_input_size_comes_from_the_model():
    assert branchify.transform(
        build("resnet10t", in_chans=5, channels=(8, 8, 8, 8)), n=1
    ).plan.input_size == (5, 176, 176)
    assert branchify.transform(small_net()).plan.input_size == (3, 224, 224)


def test_source_is_untouched_and_shares_nothing(small_resnet):
    source = randomise_scales(copy.deepcopy(small_resnet))
    before = copy.deepcopy(source)
    ensemble = branchify.transform(source, n=2, input_size=SMALL, init="fresh")
    with torch.no_grad():
        for tensor in ensemble.state_dict().values():
            tensor.add_(1)
    ensemble.pretrained_cfg["mean"] = None
    assert same_weights(source, before) and source.pretrained_cfg == before.pretrained_cfg
    for now, then in zip(source.modules(), before.modules(), strict=True):
        assert (vars(now).keys(), now.training) == (vars(then).keys(), then.training)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_trunk_keeps_weights_frozen_flags_and_dtype(dtype, images):
    source = randomise_scales(small_net()).to(dtype).requires_grad_(False)
    source.stage1[1].eval().weight.requires_grad_()
    ensemble = branchify.transform(source, input_size=SMALL, head="linear", init="fresh")
    assert same_weights(ensemble.trunk.stage1, source.stage1)
    assert [p.requires_grad for p in ensemble.trunk.parameters()] == [False, True, False]
    assert ensemble.trunk.training and not ensemble.trunk.stage1[1].training
    assert all(p.requires_grad and p.dtype == dtype for p in ensemble.branches.parameters())
    assert ensemble(images.to(dtype)).dtype == dtype


def test_a_model_on_the_meta_device_stays_there():
    with torch.device("meta"):
        source = small_net()
    assert all(tensor.is_meta for tensor in branchify.transform(source).state_dict().values())


def test_result_is_trainable_when_made_under_inference_mode(images):
    source = small_net()
    with torch.inference_mode():
        ensemble = branchify.transform(source, input_size=SMALL)
    ensemble(images).sum().backward()
    assert ensemble.trunk.stage1[0].weight.grad.any()


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, lambda m: torch.compile(nn.DataParallel(m), backend="eager")]
)
def test_wrapped_models_just_work(wrap):
    source = small_net()
    plain, wrapped = (branchify.transform(m, input_size=SMALL, seed=0) for m in (source, wrap(source)))
    assert same_weights(plain, wrapped) and pickle.loads(pickle.dumps(wrapped)).plan == plain.plan
    assert branchify.audit(wrap(source), wrap(wrapped)).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 2, "groups": (1, 2, 3)}, r"n=2 and groups=\(1, 2, 3\) disagree"),
        ({"n": 0}, "n must be a whole number from 1 to 64"),
        ({"n": 10**9}, "from 1 to 64"),
        ({"n": 2.5}, "whole number"),
        ({"n": True}, "whole number"),
        ({"groups": 3}, "groups must be a sequence"),
        ({"groups": ()}, "one entry for each branch"),
        ({"groups": range(1, 10**9)}, "from 1 to 64"),
        ({"groups": (1, 2, 257)}, "from 1 to 256"),
        ({"shared_groups": 0}, "shared_groups must be"),
        ({"split": "layer5"}, "Valid splits include .*layer1, layer2, layer3, layer4"),
        ({"split": "conv1"}, "after the first conv"),
        ({"split": 3}, "module path"),
        ({"input_size": (1, 3, 32, 32)}, "no batch dimension"),
        ({"input_size": (3, 8193, 32)}, "height in input_size .* 8,192"),
        ({"input_size": (1, 32, 32)}, "does not run at input size 1x32x32: conv1"),
        ({"tolerance": 2}, "0.02 for 2%"),
        ({"tolerance": float("nan")}, "tolerance must be"),
        ({"widths": "equal"}, "'parity' or 'paper'"),
        ({"head": "max"}, "'mean' or 'linear' or 'attention'"),
        ({"init": "zeros"}, "init must be 'fresh'"),
        ({"seed": "a"}, "seed must be"),
        ({"split": "fc"}, r"budget cannot be met.* 1\.08\d+x parameters.*earlier split"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_options_are_named(resnet, options, message):
    with pytest.raises(BranchifyError, match=message):
        branchify.transform(resnet, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build("vit_tiny_patch16_224"), "vision transformer"),
        (lambda: build("torchvision:swin_t"), "vision transformer"),
        (lambda: build("torchvision:raft_small"), "images alone.*Supported are"),
        (lambda: nn.Linear(3, 3), "no nn.Conv2d"),
        (lambda: small_net(nn.LazyBatchNorm2d()), "Run the model once"),
        (lambda: "resnet18", "Expected a torch.nn.Module, got str"),
        (lambda: branchify.transform(small_net()), "already an ensemble"),
    ],
)
def test_unsuitable_models_are_named(make, message):
    with torch.device("meta"):
        model = make()
    with pytest.raises(BranchifyError, match=message):
        branchify.transform(model)
