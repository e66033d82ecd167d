"""`branchify deploy` beside what a user would serve without it.

Usage: python -m benchmarks.deploy DATA WORK [trashnet] [clothing] [imagenet] [--budget B]

DATA holds those folders. WORK keeps the trained folds, so that a second run only deploys and measures.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import timm
import torch
from torch import Tensor

import branchify
from benchmarks import deploy_folds, record
from benchmarks.accuracy.training import stack_of
from branchify._utils.engine_imports import import_onnxruntime
from branchify.engines.capture import quietly
from branchify.engines.onnx_engines import OnnxRuntime
from branchify.metrics.intervals import paired_difference
from branchify.workflows.deploy.timing import milliseconds_of

RESULT = record.RESULTS / "deploy.json"
PRETRAINED, FOR_DEPLOY = "resnet50.a1_in1k", 800  # of the ImageNet sample's 1,300 validation images
ONE, THEIR_INT8, ENSEMBLE, DEPLOYED = "one model", "ONNX Runtime's INT8", "deep ensemble", "deploy"


def pretrained(data: Path, work: Path) -> list[Path]:
    if not (file := work / "imagenet" / f"{PRETRAINED}.safetensors").exists():
        photos = sorted((data / "imagenet" / "val").glob("*/*"))
        random.Random(0).shuffle(photos)
        deploy_folds.copy_to(file.parent / "aside" / "val", photos[:FOR_DEPLOY])
        deploy_folds.copy_to(file.parent / "aside" / "test", photos[FOR_DEPLOY:])
        model = timm.create_model(PRETRAINED, pretrained=True).eval()
        model.class_names = timm.data.ImageNetInfo().label_names()
        model.preprocessing = timm.data.resolve_model_data_config(model)
        branchify.save(model, file)
    return [file]


def labelled(model: torch.nn.Module, folder: Path, most: int | None = None) -> tuple[Tensor, Tensor]:
    photos = sorted(folder.glob("*/*"))
    random.Random(0).shuffle(photos)
    labels = [list(model.class_names).index(photo.parent.name) for photo in photos[:most]]
    return branchify.preprocess(model, photos[:most]), torch.tensor(labels)


def quantized_by_onnx_runtime(source: Path, out: Path, images: Tensor) -> None:
    """Its documented steps, with unsigned activations, which are its fast path on x86."""
    import_onnxruntime()
    from onnxruntime import quantization

    feeds = ({"images": image[None].numpy()} for image in images)
    with quietly():
        quantization.quant_pre_process(source, out, skip_symbolic_shape=True)
        reader, unsigned = SimpleNamespace(get_next=lambda: next(feeds, None)), quantization.QuantType.QUInt8
        quantization.quantize_static(out, out, reader, per_channel=True, activation_type=unsigned)


def outputs_of(file: Path, images: Tensor) -> dict[str, Tensor]:
    run = OnnxRuntime(file)
    names = [output.name for output in run.session()[0].get_outputs()]
    return dict(zip(names, map(torch.cat, zip(*map(run, images.split(16)), strict=True)), strict=True))


def run_the_command(models: list[Path], folder: Path, budget: float | None) -> tuple[dict, dict]:
    line = [*models, "--data", folder / "aside", "--out", folder / "deployed.onnx", "--json"]
    line += [] if budget is None else ["--budget", str(budget)]
    start, before = time.perf_counter(), os.times()
    printed = subprocess.run(
        [sys.executable, "-m", "branchify", "deploy", *line], stdout=subprocess.PIPE, check=True
    )
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return json.loads(printed.stdout), {"seconds": time.perf_counter() - start, "cpu_seconds": cpu}


def measure(name: str, data: Path, work: Path, budget: float | None) -> record.Row:
    folder = work / name
    paths = pretrained(data, work) if name == "imagenet" else deploy_folds.folds(data, work, name)
    document, duration = run_the_command(paths, folder, budget)
    models = [branchify.load(path / "model.safetensors" if path.is_dir() else path).eval() for path in paths]
    images, labels = labelled(models[0], folder / "aside" / "test")

    files = {ONE: folder / "one.onnx", THEIR_INT8: folder / "int8.onnx", ENSEMBLE: folder / "ensemble.onnx"}
    if not files[THEIR_INT8].exists():
        branchify.export(models[0], files[ONE])
        if len(models) > 1:
            branchify.export(stack_of(models), files[ENSEMBLE], input_size=images.shape[1:])
        quantized_by_onnx_runtime(
            files[ONE], files[THEIR_INT8], labelled(models[0], folder / "aside" / "val", 64)[0]
        )
    files = {arm: file for arm, file in files.items() if file.exists()} | {DEPLOYED: folder / "deployed.onnx"}
    right = {arm: outputs_of(file, images)["logits"].argmax(1) == labels for arm, file in files.items()}

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    times = milliseconds_of(files, images[:200], batch_size=1)
    torch.set_num_threads(threads)
    arms = {
        arm: {
            "accuracy": right[arm].double().mean().item(),
            "against_the_best": paired_difference(right[arm], right.get(ENSEMBLE, right[ONE])).interval,
            "milliseconds": times[arm],
            "time": times[arm] / times[ONE],
            "bytes": file.stat().st_size,
        }
        for arm, file in files.items()
    }
    chosen = document["chosen"]["name"].replace(f"{folder}{os.sep}", "").replace(".safetensors", "")
    return record.rounded(
        {
            "set": name,
            "budget": budget,
            "images": document["images"],
            "chosen": chosen,
            "candidates": len(document["candidates"]),
        }
        | {"accepted": document["served"]["accepted"], "risk": document["served"]["risk"]}
        | {"threads": threads, **duration, "arms": arms}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("sets", nargs="*", default=[*deploy_folds.SETS, "imagenet"])
    parser.add_argument("--budget", type=float)
    args = parser.parse_args()
    for each in args.sets:
        row, label = measure(each, args.data, args.work, args.budget), (each, args.budget)
        earlier = record.read(RESULT) if RESULT.exists() else []
        others = [old for old in earlier if (old["set"], old.get("budget")) != label]
        record.write(RESULT, record.environment("onnxruntime"), [*others, row])
        print(json.dumps(row))
