"""How well `known` finds photos of other things, and what it costs.

Usage: python -m benchmarks.unknown DATA WORK [trashnet] [clothing] [cost]

The folders are those of benchmarks/deploy.py. One model knows all of a set's classes, and one two thirds.
"""

import json
import random
import sys
from pathlib import Path
from statistics import median
from time import thread_time

import timm
import torch
from sklearn.covariance import LedoitWolf
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from torch import Tensor
from torch.nn.functional import normalize

import branchify
from benchmarks import deploy_folds, record
from branchify.core.answer import Answer
from branchify.core.running import run_batch
from branchify.engines.capture import capture
from branchify.engines.onnx_engines import OnnxRuntime
from branchify.engines.onnx_graph import to_onnx
from branchify.engines.served import Deciding

RESULT = record.RESULTS / "unknown.json"
PHOTOS = 500  # that calibrate, and of each kind that is scored


def photos_in(folder: Path) -> list[Path]:
    photos = sorted(folder.glob("*/*"))
    random.Random(0).shuffle(photos)
    return photos


def separation(name: str, data: Path, work: Path) -> list[record.Row]:
    runs = (
        deploy_folds.folds(data, work, name, 1)[0],
        deploy_folds.without_a_third_of_the_classes(data, work, name),
    )
    return [row for run in runs for row in separation_by(run, name, data, work)]


def separation_by(run: Path, name: str, data: Path, work: Path) -> list[record.Row]:
    model, (other,) = branchify.load(run / "model.safetensors").eval(), set(deploy_folds.SETS) - {name}
    deploy_folds.shared_photos(data, work, other)
    model.to(memory_format=torch.channels_last)
    classes, test = list(model.class_names), photos_in(work / name / "aside" / "test")
    val = [photo for photo in photos_in(work / name / "aside" / "val") if photo.parent.name in classes][
        :PHOTOS
    ]
    inputs = branchify.preprocess(model, val)
    labels = torch.tensor([classes.index(photo.parent.name) for photo in val])
    predictor = branchify.calibrate(model, zip(inputs.split(50), labels.split(50), strict=True), risk=0.2)

    def answer(photos: list[Path]) -> Answer:
        return run_batch(predictor, branchify.preprocess(model, photos[:PHOTOS]))

    features = normalize(answer(val).features)
    neighbours, gaussian = NearestNeighbors(n_neighbors=1).fit(features), LedoitWolf().fit(features)

    def scores(found: Answer) -> dict[str, Tensor]:
        return {
            "novelty": found.decision.novelty,
            "energy": -found.logits.logsumexp(1),
            "nearest": torch.tensor(neighbours.kneighbors(normalize(found.features))[0][:, 0]),
            "mahalanobis": torch.tensor(gaussian.mahalanobis(normalize(found.features))),
        }

    known, rows = answer([photo for photo in test if photo.parent.name in classes]), []
    unseen = [photo for photo in test if photo.parent.name not in classes]
    kinds = {other: photos_in(work / other / "aside" / "test")} | (
        {"its unseen classes": unseen} if unseen else {}
    )
    for kind, photos in kinds.items():
        novel = answer(photos)
        is_novel = [False] * len(known.logits) + [True] * len(novel.logits)
        both = {key: torch.cat([own, scores(novel)[key]]) for key, own in scores(known).items()}
        rows.append(
            {"set": name, "classes": len(classes), "novel": kind, "images": len(novel.logits)}
            | {key: roc_auc_score(is_novel, values) for key, values in both.items()}
            | {"known_turned_away": 1 - known.decision.known.double().mean().item()}
            | {"novel_turned_away": 1 - novel.decision.known.double().mean().item()}
        )
    return rows


def cost(work: Path) -> list[record.Row]:
    """The decisions are timed alone, since 3% of a network's time is less than its noise.

    It is CPU time, or on a busy machine the long call alone would wait for other processes.
    """
    rows = []
    for name, classes, side in (("resnet18", 6, 96), ("resnet50", 1000, 224)):
        model, image = timm.create_model(name, num_classes=classes).eval(), torch.randn(1, 3, side, side)
        # Time and size depend only on the shapes, and are largest from 1,700 inputs on.
        head, features = torch.nn.Sequential(model.get_classifier()), torch.randn(2000, model.num_features)
        data, example = [(features, head(features).argmax(1))], (head(features[:1]).detach(), features[:1])
        with_known = branchify.calibrate(head, data)
        without = branchify.calibrate(torch.nn.Identity(), [(head(features).detach(), data[0][1])])
        graphs = {
            key: to_onnx(capture(Deciding(predictor), example)).SerializeToString()
            for key, predictor in (("with", with_known), ("without", without))
        }
        branchify.export(model, work / "cost.onnx", input_size=image.shape[1:])
        network, decide = (
            OnnxRuntime(work / "cost.onnx"),
            {key: OnnxRuntime(graph) for key, graph in graphs.items()},
        )
        times: dict[str, list[float]] = {"network": [], "with": [], "without": []}
        for key in ("with", "without") * 60:  # each right after the network, which empties the caches
            start = thread_time()
            network(image)
            middle = thread_time()
            decide[key](*example)
            times["network"].append(middle - start)
            times[key].append(thread_time() - middle)
        ms = {key: 1000 * median(values) for key, values in times.items()}
        rows.append(
            {"set": "cost", "model": name, "classes": classes, "side": side, "network_ms": ms["network"]}
            | {
                "added_ms": ms["with"] - ms["without"],
                "added_bytes": len(graphs["with"]) - len(graphs["without"]),
            }
        )
    return rows


if __name__ == "__main__":
    torch.set_num_threads(1)
    data, work = Path(sys.argv[1]), Path(sys.argv[2])
    for each in sys.argv[3:] or (*deploy_folds.SETS, "cost"):
        rows = list(map(record.rounded, cost(work) if each == "cost" else separation(each, data, work)))
        others = [old for old in record.read(RESULT) if old["set"] != each] if RESULT.exists() else []
        record.write(RESULT, record.environment("onnxruntime", "scikit-learn"), [*others, *rows])
        print(*map(json.dumps, rows), sep="\n")
