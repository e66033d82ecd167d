"""A detector, trained in your own loop. Run it with: python -m examples.detector

The loop is the one that torchvision's detectors always take. Only the call of `transform` is new.
"""

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import Conv2dNormActivation, box_iou

import branchify

STEPS, BATCH, SIDE = 80, 4, 48
torch.manual_seed(0)


def scene() -> tuple[Tensor, dict[str, Tensor]]:
    """Noise of any width, with a red, green or blue rectangle in it. The colour is the class."""
    image = 0.3 * torch.rand(3, SIDE, SIDE + int(torch.randint(16, ())))
    (left, top), (width, height) = torch.randint(20, (2,)).tolist(), torch.randint(16, 28, (2,)).tolist()
    colour = torch.randint(3, (1,))
    image[colour, top : top + height, left : left + width] = 1
    return image, {"boxes": torch.tensor([[left, top, left + width, top + height]]).float(), "labels": colour}


backbone = nn.Sequential(*(Conv2dNormActivation(a, b, stride=2) for a, b in ((3, 16), (16, 32), (32, 64))))
backbone.out_channels = 64
source = FCOS(
    backbone,
    num_classes=3,
    min_size=SIDE,
    anchor_generator=AnchorGenerator(((8,),), ((1.0,),)),
    head=FCOSHead(64, num_anchors=1, num_classes=3, num_convs=1),
)
detector = branchify.transform(source)

optimizer = torch.optim.AdamW(detector.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS)
for _ in range(STEPS):
    images, targets = zip(*(scene() for _ in range(BATCH)), strict=True)
    optimizer.zero_grad()
    sum(detector(images, targets).values()).backward()
    optimizer.step()
    scheduler.step()

images, targets = zip(*(scene() for _ in range(20)), strict=True)
with torch.no_grad():
    detections = detector.eval()(images)
right = sum(
    len(found["boxes"]) > 0
    and bool(found["labels"][0] == target["labels"] and box_iou(found["boxes"][:1], target["boxes"]) > 0.5)
    for found, target in zip(detections, targets, strict=True)
)
print(f"The best box is right in {right} of {len(images)} images. In the first of them:")
print(
    {
        name: values[:1].round(decimals=2).tolist()
        for name, values in detections[0].items()
        if name != "labels"
    }
)
