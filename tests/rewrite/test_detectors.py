"""torchvision's detectors, against the source and torchvision's own decoding."""

import copy
import pickle
import runpy
from collections import OrderedDict
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import detection, get_model, list_models
from torchvision.models.detection import anchor_utils, faster_rcnn, ssd
from torchvision.ops import MultiScaleRoIAlign

import branchify
from branchify import BranchifyError
from tests.support import Apply, assert_same_outputs, conv_block, params_of, with_quick

SIDE = 64


class Levels(nn.Module):
    out_channels = 64

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv_block(3, 16, 2), conv_block(16, 32, 2))
        self.fine = nn.Sequential(conv_block(32, 96, 2), conv_block(96, 64))
        self.coarse = nn.Sequential(conv_block(64, 96, 2), conv_block(96, 64))

    def forward(self, x):
        fine = self.fine(self.stem(x))
        return OrderedDict([("0", fine), ("1", self.coarse(fine))])


def tiny(kind):
    anchors = anchor_utils.AnchorGenerator(((16,), (32,)), ((1.0,),) * 2)
    if kind == "SSD":
        (levels := Levels()).out_channels = [64, 64]
        return ssd.SSD(levels, anchor_utils.DefaultBoxGenerator([[2], [2]]), (SIDE, SIDE), num_classes=3)
    if kind != "FasterRCNN":
        return getattr(detection, kind)(Levels(), 3, SIDE, anchor_generator=anchors, score_thresh=0.005)
    heads = {
        "box_roi_pool": MultiScaleRoIAlign(["0", "1"], 3, 2),
        "box_head": faster_rcnn.TwoMLPHead(64 * 9, 32),
        "box_predictor": faster_rcnn.FastRCNNPredictor(32, 3),
    }
    return detection.FasterRCNN(Levels(), min_size=SIDE, rpn_anchor_generator=anchors, **heads)


def real(name):
    options = {"weights_backbone": None, "num_classes": 3, "min_size": 96, "max_size": 160}
    few = {"rpn_post_nms_top_n_test": 20, "box_detections_per_img": 3, "box_batch_size_per_image": 8}
    if name.startswith("ssd"):
        return get_model(name, weights_backbone=None, num_classes=3)
    return get_model(name, **options, **(few if "rcnn" in name else {"score_thresh": 0.005}))


TINY = ["RetinaNet", "FCOS", "SSD", "FasterRCNN"]


@pytest.fixture
def scenes():
    images = [torch.rand(3, 50, 70), torch.rand(3, 90, 60)]
    target = {"boxes": torch.tensor([[5.0, 8, 40, 45]]), "labels": torch.tensor([1])}
    target["keypoints"] = torch.tensor([20.0, 20, 1]).repeat(1, 17, 1)
    return images, [
        target | {"masks": torch.ones(1, *image.shape[1:], dtype=torch.uint8)} for image in images
    ]


def run(detector, training, *inputs):
    torch.manual_seed(1)
    return copy.deepcopy(detector).train(training)(*inputs)


@pytest.mark.parametrize("kind", with_quick([*TINY, *list_models(detection)], *TINY))
def test_a_detector_is_called_as_its_source_is(kind, scenes, tmp_path):
    source, (images, targets) = tiny(kind) if kind in TINY else real(kind), scenes
    single, expected = branchify.transform(source, n=1, init="inherit"), run(source, False, images)
    assert any(len(found["boxes"]) for found in expected) or kind not in TINY
    for ours, theirs in zip(run(single, False, images), expected, strict=True):
        torch.testing.assert_close({name: ours[name] for name in theirs}, theirs)
    torch.testing.assert_close(run(single, True, images, targets), run(source, True, images, targets))

    detector = branchify.transform(source)
    assert params_of(detector) == pytest.approx(params_of(source), rel=0.02)
    assert branchify.audit(source, detector).ok
    sum(detector.train()(images, targets).values()).backward()
    assert [name for name, p in detector.named_parameters() if p.grad is None or p.grad.isnan().any()] == []
    branchify.save(detector.eval(), tmp_path / "detector")
    for twin in (branchify.load(tmp_path / "detector"), pickle.loads(pickle.dumps(detector))):
        assert twin.plan == detector.plan
        assert_same_outputs(twin(images), detector(images))
        assert_same_outputs(run(twin, True, images, targets), run(detector, True, images, targets))


@pytest.mark.parametrize("kind", ["RetinaNet", "FasterRCNN"])
def test_the_audit_counts_a_real_pass_at_its_full_load(kind):
    source = tiny(kind).eval()
    if kind == "FasterRCNN":
        source.rpn._post_nms_top_n["testing"] = 10
    detector = branchify.transform(source)
    report = branchify.audit(source, detector, input_size=(3, 100, 150))
    for model, macs in ((source, report.macs.original), (detector, report.macs.ensemble)):
        with FlopCounterMode(display=False) as counter:
            model([torch.rand(3, 100, 150)])
        assert macs == counter.get_total_flops() // 2


def alone(detector, index):
    member = copy.deepcopy(detector)
    member.backbone.branches = member.backbone.branches[index : index + 1]
    return member


@pytest.mark.parametrize("kind", TINY[:3])
def test_each_branch_has_its_own_loss_and_each_box_their_spread(kind, scenes):
    (images, targets), detector = scenes, branchify.transform(tiny(kind))
    each = [run(alone(detector, index), True, images, targets) for index in range(3)]
    means = {name: sum(losses[name] for losses in each) / 3 for name in each[0]}
    torch.testing.assert_close(run(detector, True, images, targets), means)

    # Maps that differ only in class 1 at one anchor, by known amounts.
    detector.eval().score_thresh = 0.4
    for index, branch in enumerate(detector.backbone.branches):

        def one_object(_, __, maps, index=index):
            maps = maps | {name: torch.zeros_like(maps[name]) for name in maps if name != "map_sizes"}
            maps["cls_logits"] -= 9
            maps["cls_logits"][:, 0] += 9 * (kind == "SSD")
            maps["cls_logits"][:, 1, 27], maps["bbox_regression"][:, :, 27] = 1 + index, 0.3 + 0.1 * index
            return maps

        branch.register_forward_hook(one_object)
    (found,), members = detector(images[:1]), [alone(detector, index)(images[:1])[0] for index in range(3)]
    assert len(found["boxes"]) == 1
    torch.testing.assert_close(found["scores"], members[1]["scores"])
    for spread, name in (("score_spread", "scores"), ("box_spread", "boxes")):
        expected = torch.stack([member[name] for member in members]).std(0, correction=0)
        assert expected.any()
        torch.testing.assert_close(found[spread], expected, atol=1e-4, rtol=1e-4)
    detector.score_thresh = 1
    assert detector(images)[0]["box_spread"].shape == (0, 4)


@pytest.mark.filterwarnings("ignore:The ensemble follows")
@pytest.mark.parametrize("kind", ["RetinaNet", "FasterRCNN"])
def test_a_detector_is_fitted_on_the_batches_of_its_training_loop(kind, scenes):
    source, (images, targets) = tiny(kind).eval(), scenes
    data = [([torch.rand_like(image) for image in images], targets) for _ in range(8)]
    fitted = branchify.transform(source, data=data, split="backbone.coarse")
    inherited = branchify.transform(source, init="inherit", split=fitted.plan.split, input_size=(3, 50, 70))

    def error(detector):
        batch = source.transform(images)[0].tensors
        if kind == "FasterRCNN":
            return (detector.backbone(batch)["1"] - source.backbone(batch)["1"]).norm()
        theirs = source.head(list(source.backbone(batch).values()))["bbox_regression"]
        return (detector.backbone(batch)["bbox_regression"].mT - theirs).norm()

    assert fitted.plan.fit.fitted_inputs + fitted.plan.fit.held_out_inputs == 16
    assert error(fitted) < 0.5 * error(inherited)


@pytest.mark.parametrize("kind", with_quick([*TINY, *list_models(detection)], "FCOS"))
def test_an_exported_detector_finds_the_same_boxes(kind, scenes, tmp_path):
    detector = branchify.transform(tiny(kind) if kind in TINY else real(kind))
    if kind.startswith("ssdlite"):  # with untrained norms its signal dies out, and every score ties
        update_bn([scenes[0][:1]], Apply(lambda m, _: m.net(*scenes), net=detector))
    detector.eval()
    branchify.export(detector, tmp_path / "detector.onnx", input_size=(3, 50, 70))
    session, image = onnxruntime.InferenceSession(tmp_path / "detector.onnx"), torch.rand(3, 50, 70)
    (expected,), names = detector([image]), [output.name for output in session.get_outputs()]
    assert names == list(expected) and (len(expected["boxes"]) or kind not in TINY)
    scores, boxes = map(torch.from_numpy, session.run(["scores", "boxes"], {"image": image.numpy()}))
    torch.testing.assert_close(scores[:5], expected["scores"][:5], atol=1e-4, rtol=1e-3)
    assert (torch.cdist(boxes[:1], expected["boxes"]) < 0.1).any() or not len(boxes)
    with pytest.raises(BranchifyError, match=r"to \.onnx"):
        branchify.export(detector, tmp_path / "detector.pt2")


def test_verbs_that_read_scores_point_to_the_example(tmp_path):
    data = Path(__file__).parents[1] / "release/format2/data"
    branchify.save(detector := branchify.transform(tiny("FCOS")), file := tmp_path / "detector")
    for verb in (
        lambda: branchify.calibrate(detector, [(torch.rand(200, 3, 8, 8), torch.arange(200) % 2)]),
        lambda: branchify.evaluate(file, data),
        lambda: list(branchify.predict(file, data)),
        lambda: branchify.train(tiny("SSD"), data, out=tmp_path / "first"),
        lambda: branchify.train("torchvision:fcos_resnet50_fpn", data, out=tmp_path / "second"),
    ):
        with pytest.raises(BranchifyError, match=r"examples/detector\.py"):
            verb()


def test_the_example_learns_to_find_its_rectangles():
    assert runpy.run_module("examples.detector")["right"] >= 16
