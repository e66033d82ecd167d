"""What other libraries' trained models keep when their CNN is branched, and nothing is trained again.

Each has a control: the same split with inherited weights, and no fit. A run that is stopped resumes.
"""

import copy
import io
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import typer
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.ops import box_convert

import branchify
from benchmarks import record
from branchify.core.outputs import map_outputs

RESULTS = record.RESULTS / "backbones.json"
DETR, RESNET = "facebook/detr-resnet-50", "microsoft/resnet-50"
COCO_SIDE = 384  # the short side of the photos
STREET_SIZE, STREET_CLASSES, DECODER_EPOCHS = (224, 160), 11, 5


@dataclass(frozen=True)
class Client:
    model: nn.Module
    part: str | None
    data: Iterable[Any]  # to fit on
    test: Iterable[Tensor]
    metric: str
    read: Callable[[Any], Any]  # what is kept of the output for a batch
    score: Callable[[list[Any]], float]


def detr(folder: Path) -> Client:
    from transformers import AutoImageProcessor, DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained(DETR).eval()
    processor = AutoImageProcessor.from_pretrained(
        DETR, size={"shortest_edge": COCO_SIDE, "longest_edge": 1333}
    )
    train, val = (sorted((folder / "coco/images" / split).iterdir()) for split in ("train2017", "val2017"))

    def inputs(file: Path) -> Tensor:
        return processor(Image.open(file).convert("RGB"), return_tensors="pt").pixel_values

    # YOLO numbers COCO's 80 classes without the gaps.
    named = sorted(index for index, name in model.config.id2label.items() if name != "N/A")
    categories = [index for index in named if index not in (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]

    def score(outputs: list[Any]) -> float:
        found, truth = [], []
        for image, (file, output) in enumerate(zip(val, outputs, strict=True)):
            size = Image.open(file).size
            (boxes,) = processor.post_process_object_detection(output, 0, [size[::-1]])
            corners = box_convert(boxes["boxes"], "xyxy", "xywh").tolist()
            for box, label, sure in zip(
                corners, boxes["labels"].tolist(), boxes["scores"].tolist(), strict=True
            ):
                found.append({"image_id": image, "category_id": label, "bbox": box, "score": sure})
            for label, box in yolo_boxes(folder / "coco/labels/val2017" / f"{file.stem}.txt", size):
                truth.append({"image_id": image, "category_id": categories[label], "bbox": box})
        return mean_average_precision(found, truth, len(val), categories)

    return Client(
        model,
        "model.backbone.model",
        map(inputs, train),
        map(inputs, val),
        "mAP",
        lambda output: output,
        score,
    )


def yolo_boxes(file: Path, size: tuple[int, int]) -> Iterator[tuple[int, list[float]]]:
    for line in file.read_text().splitlines() if file.exists() else ():
        label, *box = map(float, line.split())
        yield int(label), box_convert(torch.tensor(box) * torch.tensor(size * 2), "cxcywh", "xywh").tolist()


def mean_average_precision(found: list[dict], truth: list[dict], images: int, categories: list[int]) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with redirect_stdout(io.StringIO()):
        labelled = COCO()
        labelled.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(images)],
            "categories": [{"id": category} for category in categories],
            "annotations": [
                box | {"id": number, "iscrowd": 0, "area": box["bbox"][2] * box["bbox"][3]}
                for number, box in enumerate(truth, 1)
            ],
        }
        labelled.createIndex()
        evaluation = COCOeval(labelled, labelled.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def segmenter(folder: Path) -> Client:
    """The decoder is trained here, on the frozen source."""
    import segmentation_models_pytorch as smp

    torch.manual_seed(0)
    widths = {"decoder_pyramid_channels": 64, "decoder_segmentation_channels": 32}
    model = smp.FPN("tu-resnet18.a1_in1k", classes=STREET_CLASSES, **widths).eval()
    (images, masks), (test_images, test_masks) = (
        streets(folder / "camvid", split) for split in ("train", "test")
    )
    maps = [(model.encoder(batch), own) for batch, own in zip(images.split(4), masks.split(4), strict=True)]
    optimizer = torch.optim.AdamW([*model.decoder.parameters(), *model.segmentation_head.parameters()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=DECODER_EPOCHS * len(maps))
    with torch.enable_grad():
        for index in torch.cat([torch.randperm(len(maps)) for _ in range(DECODER_EPOCHS)]).tolist():
            logits = model.segmentation_head(model.decoder(maps[index][0]))
            nn.functional.cross_entropy(logits, maps[index][1], ignore_index=STREET_CLASSES).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    def score(outputs: list[Tensor]) -> float:
        labels = torch.cat(outputs)
        counts = smp.metrics.get_stats(
            labels, test_masks, "multiclass", STREET_CLASSES, num_classes=STREET_CLASSES
        )
        return smp.metrics.iou_score(*counts, reduction="macro").item()

    return Client(
        model,
        "encoder",
        images.split(8),
        test_images.split(8),
        "mIoU",
        lambda logits: logits.argmax(1),
        score,
    )


def streets(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    prepare = timm.data.create_transform((3, *STREET_SIZE[::-1]), crop_pct=1, crop_mode="squash")
    files = [sorted((folder / name).iterdir()) for name in (split, f"{split}annot")]
    masks = [np.array(Image.open(file).resize(STREET_SIZE, Image.Resampling.NEAREST)) for file in files[1]]
    return torch.stack([prepare(Image.open(file)) for file in files[0]]), torch.from_numpy(
        np.stack(masks)
    ).long()


def classifier(folder: Path) -> Client:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model, processor = (
        AutoModelForImageClassification.from_pretrained(RESNET),
        AutoImageProcessor.from_pretrained(RESNET),
    )
    train, val = (
        ImageFolder(
            folder / "imagenet" / split, lambda image: processor(image, return_tensors="pt").pixel_values[0]
        )
        for split in ("train", "val")
    )
    names = timm.data.ImageNetInfo().label_names()
    labels = torch.tensor([names.index(val.classes[target]) for target in val.targets])

    def score(outputs: list[Tensor]) -> float:
        return (torch.cat(outputs).argmax(1) == labels).float().mean().item()

    test = (images for images, _ in DataLoader(val, 8))
    return Client(model, None, DataLoader(train, 16), test, "accuracy", lambda output: output.logits, score)


CLIENTS = {RESNET: classifier, DETR: detr, "smp.FPN": segmenter}


def scores(client: Client, models: dict[str, nn.Module]) -> record.Row:
    """The models have one trunk, which runs once, in bfloat16. "source" is the source as one branch."""
    ensembles = [model.eval().get_submodule(client.part or "") for model in models.values()]
    trunk, kept, count = copy.deepcopy(ensembles[0].trunk).to(memory_format=torch.channels_last), [], 0

    def shared(x: Tensor) -> Any:
        if not kept:
            with torch.autocast("cpu", torch.bfloat16, enabled=count > 0):  # the first batch is checked
                kept.append(map_outputs(Tensor.float, trunk(x)))
        return kept[0]

    for ensemble in ensembles:
        ensemble.trunk.forward = shared
    outputs: dict[str, list[Any]] = {name: [] for name in models}
    for batch in client.test:
        kept.clear()
        for name, model in models.items():
            outputs[name].append(client.read(model(batch)))
        if not count:
            # Before they are read: rounding can tip a pixel into another class.
            torch.testing.assert_close(models["source"](batch), client.model(batch), atol=1e-3, rtol=1e-3)
        count += len(batch)
    return {"scored": count} | {name: client.score(own) for name, own in outputs.items()}


def measure(client: Client) -> record.Row:
    transform, start = (
        partial(branchify.transform, client.model, part=client.part, seed=0),
        time.process_time(),
    )
    fitted = transform(groups=(1, 2, 3), data=client.data)
    seconds, plan, report = time.process_time() - start, fitted.plan, branchify.audit(client.model, fitted)
    print(plan.summary(), plan.describe_start(), sep="\n", flush=True)
    inherit = partial(transform, init="inherit", split=plan.split, input_size=report.input_size)
    return {
        "metric": client.metric,
        "inputs": plan.fit.fitted_inputs + plan.fit.held_out_inputs,
        "split": plan.split,
        "branched_share": plan.branched_share,
        "explained_variance": plan.fit.explained_variance,
        "params_ratio": report.params_ratio,
        "macs_ratio": report.macs_ratio,
        "cpu_seconds": seconds,
    } | scores(client, {"source": inherit(n=1), "fitted": fitted, "inherited": inherit(groups=(1, 2, 3))})


def main(folder: Path, file: Path = RESULTS) -> None:
    """FOLDER holds coco/{images,labels}/{train,val}2017 in YOLO's format, camvid and imagenet/{train,val}."""
    rows = record.read(file) if file.exists() else []
    for name, build in CLIENTS.items():
        if not record.find(rows, {"model": name}):
            about = record.environment("transformers", "segmentation_models_pytorch")
            with torch.no_grad():
                row = record.rounded({"model": name} | measure(build(folder)))
            print(row, flush=True)
            rows.append(row | {"environment": about})
            record.write(file, about, rows)


if __name__ == "__main__":
    typer.run(main)
