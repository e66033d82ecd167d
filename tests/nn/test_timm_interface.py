"""Code written for timm's models takes an ensemble. The source and timm's own clients give the answers."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from timm import create_model
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3
from torch import nn
from torch.testing import assert_close

import branchify
from branchify import BranchifyError
from tests.support import SMALL, Apply, TwoHeads, UNet, copy_weights, randomise_scales, small_net

RELEASED = Path(__file__).parents[1] / "release" / "format1" / "timm_efficientnet.safetensors"


@pytest.fixture(scope="module")
def source():
    torch.manual_seed(0)
    model = create_model("resnet10t", num_classes=4, channels=(8, 8, 32, 48), drop_rate=0.3)
    return randomise_scales(model).eval()


@pytest.fixture(scope="module")
def shared(source):
    return branchify.transform(source, n=2, input_size=SMALL, tolerance=0.1, init="inherit", seed=0)


@pytest.fixture
def branched(shared):
    return copy.deepcopy(shared)


def tiny(model):
    return branchify.transform(model, n=1, input_size=SMALL).eval()


def reloaded(model, folder):
    branchify.save(model, folder / "model.safetensors")
    return branchify.load(folder / "model.safetensors")


def assert_divides_like(source, size):
    ensemble = copy_weights(source, branchify.transform(source, n=1, input_size=size, init="fresh"))
    features = source.forward_features(images := torch.randn(2, *size))
    assert_close(ensemble.forward_features(images), features)
    assert_close(ensemble.forward_head(features), source(images))
    assert ensemble.num_features == source.num_features
    return ensemble, features


def test_one_branch_has_the_sources_features_and_pre_logits(source):
    ensemble, features = assert_divides_like(source, SMALL)  # whose last maps have one pixel
    assert_close(ensemble.forward_head(features, pre_logits=True), source.forward_head(features, True))
    assert ensemble.head_hidden_size == source.head_hidden_size


@pytest.mark.zoo
@pytest.mark.parametrize(
    "name",
    ["mobilenetv3_small_050", "convnext_atto", "vgg11", "dpn48b", "mambaout_femto", "efficientformer_l1"],
)
def test_other_kinds_of_head_divide_where_timm_does(name):
    source = randomise_scales(create_model(name, num_classes=5)).eval()
    with torch.no_grad():
        assert_divides_like(source, source.pretrained_cfg["input_size"])


@pytest.mark.parametrize("training", [False, True])
def test_features_then_head_is_forward(branched, training):
    images, outputs = torch.randn(3, 3, 64, 64), []
    for forward in (branched.train(training), lambda x: branched.forward_head(branched.forward_features(x))):
        torch.manual_seed(1)
        output = forward(images)
        outputs.append((output, torch.autograd.grad(output.square().sum(), list(branched.parameters()))))
    assert_close(*outputs)


def test_features_are_the_branches_maps_side_by_side(branched, tmp_path):
    maps, images = [], torch.randn(2, 3, 64, 64)
    hooks = [b.layer4.register_forward_hook(lambda _, args, out: maps.append(out)) for b in branched.branches]
    logits, features = branched(images), branched.forward_features(images)
    assert_close([features] * 2, [torch.cat(maps[:2], 1), torch.cat(maps[2:], 1)])
    for hook in hooks:
        hook.remove()
    for model in (branched, reloaded(branched, tmp_path)):
        pre_logits = model.forward_head(model.forward_features(images), pre_logits=True)
        assert_close(pre_logits, features.mean((2, 3)))
        assert_close(model.get_classifier()(pre_logits), logits)
        assert model.num_features == model.get_classifier().in_features == features.shape[1]
    assert set(branched.get_classifier().parameters()) == {
        parameter for branch in branched.branches for parameter in branch.fc.parameters()
    }


def test_a_file_from_the_release_has_the_interface():
    model = branchify.load(RELEASED).eval()
    images = torch.randn(2, *model.plan.input_size)
    assert_close(model.forward_head(model.forward_features(images)), model(images))


def flattens_by_the_inputs_batch(m, x):
    batch = x.size(0)
    return m.fc(F.adaptive_max_pool2d(m.body(x), 2).view(batch, -1))


def body():
    return small_net(widths=(8, 8, 8))[:4]


OWN = {
    "an early batch size": lambda: Apply(flattens_by_the_inputs_batch, body=body(), fc=nn.Linear(32, 10)),
    "a conv classifier": lambda: nn.Sequential(
        body(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 10, 1), nn.Flatten()
    ),
    "two heads": TwoHeads,
    "masks": lambda: UNet(widths=(8, 8, 8)),
}


@pytest.mark.parametrize("kind", OWN)
def test_own_networks_divide_and_get_new_classifiers(kind, images):
    ensemble = tiny(OWN[kind]())
    ensemble.reset_classifier(6)
    features, output = ensemble.forward_features(images), ensemble(images)
    assert_close(ensemble.forward_head(features), output)
    logits = output[0] if kind == "two heads" else output
    assert_close(ensemble.get_classifier()(ensemble.forward_head(features, pre_logits=True)), logits)
    assert logits.shape[:2] == (3, 6)


def test_channels_may_come_last(images):
    head = nn.Sequential(nn.Linear(12, 20), nn.ReLU(), nn.Linear(20, 10))
    source = Apply(
        lambda m, x: m.head(m.norm(m.body(x).permute(0, 2, 3, 1)).mean((1, 2))),
        body=small_net(widths=(8, 8, 12))[:4],
        norm=nn.LayerNorm(12),
        head=head,
    )
    ensemble = tiny(source)
    assert (ensemble.num_features, ensemble.head_hidden_size) == (12, 20)
    assert_close(ensemble.forward_head(ensemble.forward_features(images)), ensemble(images))


def test_a_new_classifier_changes_nothing_else_and_is_saved(branched, images, tmp_path):
    branched.class_names, before = list("abcd"), branched.forward_features(images)
    branched.reset_classifier(7, "max")
    loaded = reloaded(branched, tmp_path)
    assert loaded.num_classes == 7 and not hasattr(loaded, "class_names")
    assert_close(loaded.forward_features(images), before)
    assert_close(loaded(images, members=True), branched(images, members=True))
    maps = torch.randn(2, loaded.num_features, 3, 3)
    assert_close(loaded.forward_head(maps, pre_logits=True), maps.amax((2, 3)))
    assert loaded(images, members=True).shape == (2, 3, 7)


@pytest.mark.parametrize("pool", [None, ""])
def test_with_no_classes_it_is_a_backbone_until_it_gets_some(branched, pool, tmp_path):
    features = branched.forward_features(images := torch.randn(2, 3, 64, 64))
    branched.reset_classifier(0, pool)
    loaded = reloaded(branched, tmp_path)
    assert_close(loaded(images), features if pool == "" else features.mean((2, 3)))
    loaded.reset_classifier(5)
    assert loaded(images).shape == (2, 5)
    assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_a_learned_head_is_made_anew(images):
    ensemble = branchify.transform(small_net(), n=2, input_size=SMALL, head="linear")
    ensemble.reset_classifier(3)
    assert ensemble.head.gate.in_features == 6 and ensemble(images).shape == (3, 3)


@pytest.mark.parametrize("after", [nn.BatchNorm1d(10), Apply(lambda _, x: x.view(-1, 10))])
def test_a_reset_that_cannot_work_leaves_the_ensemble_as_it_was(after, images):
    ensemble = tiny(nn.Sequential(small_net(widths=(8, 8, 8)), after))
    before = ensemble(images)
    with pytest.raises(BranchifyError, match="does not work with 20 classes"):
        ensemble.reset_classifier(20)
    assert ensemble.num_classes == 10 and torch.equal(ensemble(images), before)


def test_misuse_is_named(branched, images):
    with pytest.raises(BranchifyError, match="takes what forward_features gives"):
        branched.forward_head(images)
    with pytest.raises(BranchifyError, match="global_pool='catavgmax' cannot be set"):
        branched.reset_classifier(3, "catavgmax")
    auxiliary = tiny(UNet(widths=(8, 8, 8), auxiliary=True))
    with pytest.raises(BranchifyError, match="more than its last feature map"):
        auxiliary.forward_head(auxiliary.forward_features(images))


def rates_and_decays(model):
    groups = create_optimizer_v2(model, "adamw", lr=1, weight_decay=0.1, layer_decay=0.75).param_groups
    settings = {p: (group["lr_scale"], group["weight_decay"]) for group in groups for p in group["params"]}
    return {name: settings[parameter] for name, parameter in model.named_parameters()}


def test_timms_optimizer_treats_each_layer_as_it_does_in_the_source(source, tmp_path):
    source = copy.deepcopy(source)
    source.no_weight_decay = lambda: {"layer4.0.conv*"}
    ensemble = reloaded(
        branchify.transform(source, n=2, input_size=SMALL, tolerance=0.1, init="fresh"), tmp_path
    )
    expected, found = rates_and_decays(source), rates_and_decays(ensemble)
    assert len(set(expected.values())) > 8 and expected["layer4.0.conv1.weight"][1] == 0
    for part in ("trunk", "branches.0", "branches.1"):
        for name, _ in ensemble.get_submodule(part).named_parameters():
            assert found[f"{part}.{name}"] == expected[name]


def test_a_source_may_lack_the_coarse_grouping():
    def group_matcher(coarse=False):
        assert not coarse, "coarse grouping is not implemented"
        return {"early": "^stage[12]"}

    source = small_net(widths=(8, 8, 8))
    source.group_matcher = group_matcher
    found = rates_and_decays(tiny(source))
    assert [found[f"branches.0.{stage}.0.0.weight"][0] for stage in ("stage2", "stage3")] == [0.75, 1]


def test_without_a_matcher_of_its_own_the_rate_decays_by_stage(ensemble):
    rates = {name: rate for name, (rate, _) in rates_and_decays(ensemble).items()}
    for branch in ("branches.0", "branches.2"):
        layers = ["trunk.stage1.0", *(f"{branch}.{path}" for path in ("stage2.1.0", "stage3.0.1", "fc"))]
        assert [rates[f"{layer}.weight"] for layer in layers] == [0.75**3, 0.75**2, 0.75, 1]


def test_timms_moving_average_follows_the_weights(branched, images):
    average, halfway = ModelEmaV3(branched, decay=0.5), copy.deepcopy(branched)
    with torch.no_grad():
        for moved, half in zip(branched.parameters(), halfway.parameters(), strict=True):
            moved.mul_(1.2), half.mul_(1.1)
    average.update(branched)
    assert_close(average(images), halfway(images), rtol=1e-4, atol=1e-4)


def test_grad_cam_of_a_branch_is_that_of_its_own_maps_and_weights(branched):
    from pytorch_grad_cam import GradCAM
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    branch, images = branched.branches[1], torch.randn(1, 3, 128, 128)
    with GradCAM(branched, [branch.layer4]) as cam:
        found = torch.from_numpy(cam(images, [ClassifierOutputTarget(2)]))
    # After average pooling, Grad-CAM is the classifier's weights applied to the maps.
    maps = branched.forward_features(images)[:, -branch.fc.in_features :]
    heat = torch.einsum("bchw,c->bhw", maps, branch.fc.weight[2]).relu().detach()
    heat = F.interpolate(heat[None], size=128, mode="bilinear")[0]
    assert heat.max() > 0
    assert_close(found, (heat - heat.min()) / (heat.max() - heat.min()), atol=1e-3, rtol=0)


def test_a_matcher_that_refuses_to_answer_counts_as_none(ensemble):
    def refuse(coarse=False):
        raise AssertionError("coarse grouping is not implemented")

    source = small_net()
    source.group_matcher = refuse
    assert rates_and_decays(branchify.transform(source, input_size=SMALL, init="fresh")) == rates_and_decays(
        ensemble
    )


def test_a_pooling_that_makes_maps_of_its_own_belongs_to_the_head():
    def gem(pool, x):
        return F.avg_pool2d(x.clamp(min=1e-6).pow(pool.p), (x.size(-2), x.size(-1))).pow(1 / pool.p)

    source, images = small_net().eval(), torch.randn(2, *SMALL)
    source.pool = Apply(gem, p=nn.Parameter(torch.full((1,), 3.0)))
    ensemble = copy_weights(source, tiny(source))
    assert_close(ensemble.forward_features(images), source[:-3](images))
    assert_close(ensemble.forward_head(source[:-3](images)), source(images))


def test_new_classes_are_not_folded_into_the_batch():
    ensemble = tiny(Apply(lambda m, x: m.net(x).view(-1), net=small_net(classes=1)))
    with pytest.raises(BranchifyError, match=r"two inputs give shape \(14,\)"):
        ensemble.reset_classifier(7)
