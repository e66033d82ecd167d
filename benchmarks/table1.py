"""The ResNet-18 row of the paper's Table 1: single, deep ensemble and branched, on all of CIFAR-100.

The recipe is the paper's. As in airbench (arXiv 2404.00498), the images and their augmentation stay on the
GPU, and a compiled step runs in half precision without waiting for the host.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from time import monotonic
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import branchify
from benchmarks import image_tensors, record
from benchmarks.image_tensors import Split
from branchify.core.task import Task
from branchify.schedules import FACTORS
from branchify.workflows.bench import describe_device
from branchify.workflows.train.recipe import PRESETS
from branchify.zoo.by_name import build_for_timing

PAPER = {"single": 0.791, "deep ensemble": 0.816, "branched": 0.820}
RUNS = {"branched": 0, "single-0": 0, "single-1": 1, "single-2": 2}  # with their seeds
ARMS = {
    "single": ["single-0"],
    "deep ensemble": ["single-0", "single-1", "single-2"],
    "branched": ["branched"],
}
RECIPE = PRESETS["cifar"]
PADDING = 4
_SAVED_EVERY = 20  # epochs


@dataclass(frozen=True)
class Settings:
    model: str
    widths: str
    epochs: int
    batch: int


class Images:
    """Both splits on the device, normalised by the training set's own statistics."""

    def __init__(self, train: Split, test: Split, classes: int, device: torch.device) -> None:
        pixels = train[0].to(device).float()
        spread, mean = torch.std_mean(pixels, (0, 2, 3), keepdim=True)
        self.size, self.classes, self.device = tuple(pixels.shape[1:]), classes, device
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self.padded = ((F.pad(pixels, [PADDING] * 4) - mean) / spread).to(self.dtype)
        self.test = ((test[0].to(device) - mean) / spread).to(self.dtype)
        self.labels = train[1].to(device)

    def epoch(self, seed: int) -> tuple[Tensor, Tensor]:
        """Every image shifted, perhaps flipped, and shuffled, in one gather. The result is channels_last."""
        draw = {"device": self.device, "generator": torch.Generator(self.device).manual_seed(seed)}
        count, (_, height, width) = len(self.labels), self.size
        order = torch.randperm(count, **draw)
        top, left = torch.randint(2 * PADDING + 1, (2, count, 1), **draw)
        rows = top + torch.arange(height, device=self.device)
        columns = left + torch.arange(width, device=self.device)
        columns = torch.where(torch.rand(count, 1, **draw) < 0.5, columns.flip(1), columns)
        crops = self.padded.permute(0, 2, 3, 1)[order[:, None, None], rows[:, :, None], columns[:, None, :]]
        return crops.contiguous().permute(0, 3, 1, 2), self.labels[order]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


def build(name: str, settings: Settings, images: Images) -> nn.Module:
    torch.manual_seed(RUNS[name])
    model = build_for_timing(settings.model, images.classes, None)
    if name == "branched":
        model = branchify.transform(model, input_size=images.size, widths=settings.widths)
    return model.to(images.device, memory_format=torch.channels_last).train()


def loss_of(model: nn.Module, criterion: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    if isinstance(model, branchify.Ensemble):
        return criterion(model(inputs, members=True).float(), labels)
    return F.cross_entropy(model(inputs).float(), labels)


def train(name: str, settings: Settings, images: Images, work: Path, deadline: float, compile: bool) -> None:
    """Until the deadline, and for one epoch at least. A finished run leaves only its test logits."""
    start, model, checkpoint = monotonic(), build(name, settings, images), work / f"{name}.checkpoint"
    optimizer = torch.optim.SGD(
        model.parameters(), RECIPE.lr, 0.9, weight_decay=RECIPE.weight_decay, nesterov=True, fused=True
    )
    state = {"epochs": 0, "seconds": 0.0}
    if checkpoint.exists():
        state = torch.load(checkpoint, images.device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    criterion = branchify.SelfDistillationLoss(RECIPE.temperature, RECIPE.alpha, task=Task())
    step = loss_of
    if compile:
        torch.compiler.reset()  # frees the last run's CUDA graphs
        step = torch.compile(loss_of, mode="reduce-overhead", dynamic=False)
    steps = len(images.labels) // settings.batch

    for epoch in range(state["epochs"], settings.epochs):
        inputs, labels = images.epoch(seed=RUNS[name] * settings.epochs + epoch)
        for index in range(steps):
            progress = (epoch + index / steps) / settings.epochs
            optimizer.param_groups[0]["lr"] = RECIPE.lr * FACTORS[RECIPE.schedule](progress)
            batch = slice(index * settings.batch, (index + 1) * settings.batch)
            optimizer.zero_grad()
            if compile:
                torch.compiler.cudagraph_mark_step_begin()
            with images.autocast():
                loss = step(model, criterion, inputs[batch], labels[batch])
            loss.backward()
            optimizer.step()
        if not loss.isfinite():  # the one wait for the GPU in an epoch
            raise FloatingPointError(f"{name} diverged in epoch {epoch + 1}.")
        done = {"epochs": epoch + 1, "seconds": state["seconds"] + monotonic() - start}
        must_stop = monotonic() > deadline and done["epochs"] < settings.epochs
        if done["epochs"] < settings.epochs and (must_stop or done["epochs"] % _SAVED_EVERY == 0):
            weights = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            image_tensors.save(done | weights, checkpoint)
            print(f"{name}: epoch {epoch + 1}, loss {loss.item():.3f}, {done['seconds']:.0f} s", flush=True)
        if must_stop:
            return

    with torch.no_grad(), images.autocast():
        logits = torch.cat([model.eval()(batch).float() for batch in images.test.split(1000)])
    image_tensors.save({"logits": logits.cpu(), "seconds": done["seconds"]}, work / f"{name}.pt")
    checkpoint.unlink(missing_ok=True)


def scored(work: Path, labels: Tensor) -> list[record.Row]:
    """The arms whose runs have finished. Like the branches, a deep ensemble averages its logits."""
    rows = []
    for arm, names in ARMS.items():
        if all((work / f"{name}.pt").exists() for name in names):
            runs = [torch.load(work / f"{name}.pt") for name in names]
            probs = torch.stack([run["logits"] for run in runs]).mean(0).softmax(1)
            scores = (branchify.metrics.accuracy, branchify.metrics.nll, branchify.metrics.ece)
            row = {"arm": arm, "paper_accuracy": PAPER[arm], "seconds": sum(run["seconds"] for run in runs)}
            rows.append(row | {score.__name__: score(probs, labels) for score in scores})
    return rows


def _require_same(settings: Settings, work: Path) -> None:
    file = work / "settings.json"
    if not file.exists():
        file.write_text(json.dumps(asdict(settings)))
    if json.loads(file.read_text()) != asdict(settings):
        raise typer.BadParameter(f"{work} holds runs with {file.read_text()}. Give those, or another folder.")


def main(
    work: Path,
    data: Annotated[list[Path] | None, typer.Argument()] = None,
    model: str = "paper:resnet18",
    widths: str = "parity",
    epochs: int = RECIPE.epochs,
    batch: int = RECIPE.batch_size,
    images: int = 60_000,
    minutes: float = 8,
    device: str = "cuda",
    compile: bool = True,
    out: Path = record.RESULTS / "table1.json",
) -> None:
    """Call it until it says that it has finished. WORK keeps the decoded images and the runs.

    DATA are folders or tar archives of train/CLASS/ and test/CLASS/, given together or over several calls.
    Training starts once there are --images. Runs are scored after their last epoch.
    """
    deadline, place = monotonic() + 60 * minutes, torch.device(device)
    settings = Settings(model, widths, epochs, batch)
    for source in data or ():
        image_tensors.keep(source, work / "images")
    if len(found := image_tensors.kept(work / "images")) < images:
        print(f"{len(found):,} of {images:,} images so far. Call again with the other parts.")
        return
    if place.type == "cuda" and not torch.cuda.is_available():
        raise typer.BadParameter("torch sees no GPU. To try it at toy size, give --device cpu --no-compile.")
    _require_same(settings, work)
    torch.backends.cudnn.benchmark = True
    training, test, classes = image_tensors.divided(found)
    on_device = Images(training, test, classes, place)
    about = record.environment() | {"device": describe_device(place)} | asdict(settings)

    left = [name for name in RUNS if not (work / f"{name}.pt").exists()]
    for name in left:
        train(name, settings, on_device, work, deadline, compile)
        if rows := scored(work, test[1]):
            record.write(out, about, rows)
        # Another run would first have to compile.
        if monotonic() > deadline - 60 * compile:
            break
    print(*scored(work, test[1]), sep="\n")
    is_finished = all((work / f"{name}.pt").exists() for name in RUNS)
    print("Finished." if is_finished else "Not finished. Call again to go on.")


if __name__ == "__main__":
    typer.run(main)
