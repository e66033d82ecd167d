"""What `transform` makes of a dense detector: RetinaNet, FCOS, SSD or SSDlite."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.ssd import SSD
from torchvision.models.detection.transform import resize_boxes
from torchvision.ops import clip_boxes_to_image

from branchify._utils.pickling import stored
from branchify.nn.backbone import Backbone
from branchify.nn.plan import Plan

Maps = dict[str, Tensor]  # the head's outputs by name: (B, anchors, values)
MAP_SIZES = "map_sizes"


@stored
class Detector(nn.Module):
    """The source's own code for resizing, anchors, losses and NMS, around a branched backbone and head.

    It has the source's attributes, such as `score_thresh` and `transform`. `backbone` is the ensemble, which
    reaches through the head, and `head` keeps only what the losses need.
    """

    backbone: Backbone
    plan: Plan

    def __init__(self, source: nn.Module, ensemble: Backbone) -> None:
        """It takes `source` apart."""
        super().__init__()
        vars(self).update(vars(source))
        self.backbone = ensemble
        for holder in list(self.get_submodule("head").modules()):
            for name, child in list(holder.named_children()):
                if child.state_dict() and not hasattr(child, "compute_loss"):
                    delattr(holder, name)
        self.source_code = _blank(type(source))
        self.train(source.training)

    def forward(self, images: Sequence[Tensor], targets: Sequence[dict[str, Tensor]] | None = None) -> Any:
        """In train mode the source's losses, each the mean of the branches' own.

        In eval mode the source's detections, from the mean of the branches' raw maps. Each box also has the
        standard deviation over the branches of its score, `score_spread`, and of its corners in pixels,
        `box_spread`.
        """
        return _Pass(self).run(images, targets)


def _blank(kind: type[nn.Module]) -> Any:
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    return module


class _Pass:
    """One call. The source's forward runs on a stand-in for the source, and so leaves no state behind."""

    def __init__(self, detector: Detector) -> None:
        self.ensemble, self.kind = detector.backbone, type(detector.get_submodule("source_code"))
        self.members: list[Maps] = []
        self.resized: list[tuple[int, int]] = []
        head = copy.copy(detector.get_submodule("head"))
        vars(head)["forward"] = lambda features: self.mean
        self.source = _blank(self.kind)
        vars(self.source).update(
            vars(detector),
            backbone=self.run_branches,
            head=head,
            compute_loss=self.losses,
            postprocess_detections=self.detections,
        )

    def run(self, images: Sequence[Tensor], targets: Any) -> Any:
        try:
            result, resized = self.source.forward(images, targets), self.resized
        finally:
            vars(self).clear()  # the stand-in refers back to this, which would keep the maps in memory
        for found, image, size in zip(result, images, resized, strict=False):
            found["box_spread"] = resize_boxes(found["box_spread"], size, image.shape[-2:])
        return result

    def run_branches(self, batch: Tensor) -> dict[str, Tensor]:
        """The anchors need only the sizes of the feature maps, so that is all that these have."""
        outputs = self.ensemble.each_branch(batch)
        self.members = [
            {name: one[name].transpose(1, 2) for name in one if name != MAP_SIZES} for one in outputs
        ]
        self.mean = {
            name: torch.stack([one[name] for one in self.members]).mean(0) for name in self.members[0]
        }
        levels = enumerate(outputs[0][MAP_SIZES])
        return OrderedDict((str(level), batch.new_zeros(1, 1, *size)) for level, size in levels)

    def losses(self, targets: Any, _: Maps, *rest: Any) -> dict[str, Tensor]:
        each = [self.kind.compute_loss(self.source, targets, maps, *rest) for maps in self.members]  # type: ignore[attr-defined]
        return {name: torch.stack([losses[name] for losses in each]).mean() for name in each[0]}

    def detections(self, maps: Any, anchors: Any, sizes: list[tuple[int, int]]) -> list[dict[str, Tensor]]:
        results: list[dict[str, Tensor]] = self.kind.postprocess_detections(self.source, maps, anchors, sizes)  # type: ignore[attr-defined]
        self.resized = sizes
        for image, found in enumerate(results):
            own = anchors[image] if isinstance(anchors[image], Tensor) else torch.cat(anchors[image])
            made_by = self._anchors_of(found, image, own, sizes[image])
            each = [self._decoded(maps, image, made_by, own, sizes[image]) for maps in self.members]
            boxes, scores = (torch.stack(alike) for alike in zip(*each, strict=True))
            labels = found["labels"][None, :, None].expand(len(each), -1, 1)
            found["score_spread"], found["box_spread"] = (
                _spread(scores.gather(2, labels)[..., 0]),
                _spread(boxes),
            )
        return results

    def _anchors_of(
        self, found: dict[str, Tensor], image: int, anchors: Tensor, size: tuple[int, int]
    ) -> Tensor:
        """The source's NMS does not say which anchor made a box. It is the one with that box and score."""
        scores = self._scores({name: values[image] for name, values in self.mean.items()})
        least = torch.cat([found["scores"], scores.new_ones(1)]).min()
        is_likely = scores.amax(1) >= 0.99 * least
        likely = torch.cat([is_likely.nonzero()[:, 0], found["labels"].new_zeros(1)])  # never none
        boxes, scores = self._decoded(self.mean, image, likely, anchors, size)
        gaps = (scores[:, found["labels"]] - found["scores"]).abs()
        for corner in range(4):
            gaps = gaps + (boxes[:, corner, None] - found["boxes"][:, corner]).abs() / 1000
        return likely[gaps.argmin(0)]

    def _decoded(
        self, maps: Maps, image: int, rows: Tensor, anchors: Tensor, size: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        """The box at each of these anchors, and its score for each class."""
        picked, coder = {name: values[image][rows] for name, values in maps.items()}, self.source.box_coder
        decode = getattr(coder, "decode_single", coder.decode)
        return clip_boxes_to_image(decode(picked["bbox_regression"], anchors[rows]), size), self._scores(
            picked
        )

    def _scores(self, maps: Maps) -> Tensor:
        if isinstance(self.source, SSD):
            return maps["cls_logits"].softmax(-1)
        scores = maps["cls_logits"].sigmoid()
        return (scores * maps["bbox_ctrness"].sigmoid()).sqrt() if "bbox_ctrness" in maps else scores


def _spread(members: Tensor) -> Tensor:
    """`std` warns where there are no boxes."""
    return (members - members.mean(0)).square().mean(0).sqrt()
