"""`predict`: its memory as the folder grows, and its speed beside a timm loop over the same files."""

import csv
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Literal

import numpy as np
import timm
import torch
import typer
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import branchify
from benchmarks import record

RESULTS = record.RESULTS / "predicting.json"
FOLDER_SIZES = (5_000, 50_000)
BATCH = 32
ROUNDS = 3
DISTINCT_IMAGES = 64
# The model's arguments and input side, then the photos' size and count.
WORKLOADS = {
    "ResNet-18": ({"model_name": "resnet18"}, 224, (500, 375), 192),
    "narrow ResNet-10": ({"model_name": "resnet10t", "channels": (16, 16, 32, 32)}, 32, (64, 48), 2_000),
}


def network(workload: str) -> nn.Module:
    arguments, side, _, _ = WORKLOADS[workload]
    model = timm.create_model(**arguments, num_classes=100).eval()
    model.class_names = [f"class {index}" for index in range(100)]
    model.preprocessing = timm.data.resolve_data_config({"input_size": (3, side, side)}, model.pretrained_cfg)
    return model


def write_photos(folder: Path, size: tuple[int, int], count: int) -> Path:
    """Smooth JPEGs with some grain. The contents repeat, which nothing here caches."""
    random, contents = np.random.default_rng(0), []
    folder.mkdir()
    for index in range(count):
        path = folder / f"{index:06}.jpg"
        if index < DISTINCT_IMAGES:
            smooth = Image.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize(size)
            Image.fromarray(random.normal(smooth, 6).clip(0, 255).astype(np.uint8)).save(path, quality=90)
            contents.append(path.read_bytes())
        else:
            path.write_bytes(contents[index % DISTINCT_IMAGES])
    return folder


@torch.inference_mode()
def timm_loop(model: nn.Module, folder: Path, out: Path, workers: int, layout: torch.memory_format) -> None:
    dataset = timm.data.ImageDataset(str(folder), transform=timm.data.create_transform(**model.preprocessing))
    names = iter(dataset.filenames())
    with out.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "prediction", "top", "probabilities"])
        for images, _ in DataLoader(dataset, BATCH, num_workers=workers):
            values, indices = model(images.contiguous(memory_format=layout)).softmax(1).topk(3)
            for top, probabilities in zip(indices.tolist(), values.tolist(), strict=True):
                writer.writerow([next(names), model.class_names[top[0]], top, probabilities])


def with_predict(model: nn.Module, folder: Path, out: Path) -> None:
    branchify.predict(model, folder, out=out, batch_size=BATCH, overwrite=True)


CONTENDERS = {
    "timm loop": partial(timm_loop, workers=0, layout=torch.contiguous_format),
    "timm loop, 2 workers, channels_last": partial(timm_loop, workers=2, layout=torch.channels_last),
    "predict": with_predict,
}


def speeds(workload: str, scratch: Path) -> list[record.Row]:
    _, side, size, count = WORKLOADS[workload]
    model, folder, out = network(workload), write_photos(scratch / workload, size, count), scratch / "out.csv"
    with_predict(model, folder / "000000.jpg", out)  # the first call of a process pays for imports
    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for _ in range(ROUNDS):
        for name, run in CONTENDERS.items():
            start = time.perf_counter()
            run(model, folder, out)
            seconds[name].append(time.perf_counter() - start)
            assert len(out.read_text().splitlines()) == count + 1
    about = {"kind": "speed", "model": workload, "side": side, "photo": size, "images": count}
    return [about | {"way": name, "per_second": count / median(own)} for name, own in seconds.items()]


def print_peak(folder: str) -> None:
    """In a process of its own. Linux only."""
    with_predict(network("narrow ResNet-10"), Path(folder), Path(f"{folder}.csv"))
    print(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory(count: int, scratch: Path) -> record.Row:
    folder = write_photos(scratch / str(count), WORKLOADS["narrow ResNet-10"][2], count)
    program = "import sys; from benchmarks.predicting import print_peak; print_peak(sys.argv[1])"
    kibibytes = int(subprocess.check_output([sys.executable, "-c", program, folder]))
    return {"kind": "memory", "images": count, "peak_mib": kibibytes / 1024}


def main(kind: Literal["memory", "speed"]) -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if kind == "memory":
            rows = [memory(count, Path(scratch)) for count in FOLDER_SIZES]
        else:
            rows = [row for workload in WORKLOADS for row in speeds(workload, Path(scratch))]
    print(*rows, sep="\n")
    kept = [row for row in (record.read(RESULTS) if RESULTS.exists() else []) if row["kind"] != kind]
    record.write(RESULTS, record.environment("pillow"), kept + list(map(record.rounded, rows)))


if __name__ == "__main__":
    typer.run(main)
