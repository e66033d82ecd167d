"""The ResNet-18 row of the paper's Table 1: single, deep ensemble and branched, on all of CIFAR-100.

The recipe is the paper's. As in airbench (arXiv 2404.00498), the images and their augmentation stay on the
GPU. Each network's whole step is one CUDA graph, and the four run at once, on streams of their own.
"""

import json
from collections.abc import Callable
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
from branchify.workflows.bench.side_by_side import describe_device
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
_SAVED_EVERY = 50  # epochs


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


class Run:
    """One network in training. A step reads `batch` and `rate` in place, so that it can be replayed."""

    def __init__(self, name: str, settings: Settings, images: Images, compile: bool) -> None:
        self.model, self.images = build(name, settings, images), images
        self.device_module = torch.get_device_module(images.device)
        # The branched network has the longest step, and the others fill its gaps.
        self.stream = self.device_module.Stream(priority=-(name == "branched"))
        self.batch = tuple(part[: settings.batch].clone() for part in images.epoch(seed=0))
        self.rate, self.loss = (torch.zeros((), device=images.device) for _ in range(2))
        self.criterion = branchify.SelfDistillationLoss(RECIPE.temperature, RECIPE.alpha, task=Task())
        self.loss_of = torch.compile(loss_of, dynamic=False) if compile else loss_of
        weights = list(self.model.parameters())
        self.optimizer = torch.optim.SGD(
            weights, self.rate, 0.9, weight_decay=RECIPE.weight_decay, nesterov=True, fused=True
        )
        momenta = [torch.zeros_like(weight) for weight in weights]
        self.optimizer.state.update(
            {w: {"momentum_buffer": m} for w, m in zip(weights, momenta, strict=True)}
        )
        self.state = [*self.model.state_dict().values(), *momenta]
        self.run_step = self._recorded() if images.device.type == "cuda" else self._step

    def _step(self) -> None:
        self.optimizer.zero_grad()
        with self.images.autocast():
            loss = self.loss_of(self.model, self.criterion, *self.batch)
        loss.backward()
        self.optimizer.step()
        self.loss.copy_(loss.detach())

    def _recorded(self) -> Callable[[], None]:
        start, graph = [tensor.clone() for tensor in self.state], torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            for _ in range(3):  # these compile, and choose the kernels
                self._step()
        with torch.cuda.graph(graph, stream=self.stream):
            self._step()
        self.restore(start)
        return graph.replay

    def restore(self, state: list[Tensor]) -> None:
        for own, saved in zip(self.state, state, strict=True):
            own.copy_(saved)

    def step(self, inputs: Tensor, labels: Tensor, rate: float) -> None:
        with self.device_module.stream(self.stream):
            self.batch[0].copy_(inputs)
            self.batch[1].copy_(labels)
            self.rate.fill_(rate)
            self.run_step()

    @torch.no_grad()
    def test_logits(self) -> Tensor:
        with self.images.autocast():
            return torch.cat(
                [self.model.eval()(batch).float() for batch in self.images.test.split(500)]
            ).cpu()


def train_one_epoch(runs: dict[str, Run], images: Images, settings: Settings, epoch: int) -> None:
    synchronize = torch.get_device_module(images.device).synchronize
    data = {seed: images.epoch(seed * settings.epochs + epoch) for seed in set(RUNS.values())}
    synchronize()  # the runs' streams wait for no other
    steps = len(images.labels) // settings.batch
    for index in range(steps):
        rate = RECIPE.lr * FACTORS[RECIPE.schedule]((epoch + index / steps) / settings.epochs)
        rows = slice(index * settings.batch, (index + 1) * settings.batch)
        for name, run in runs.items():
            inputs, labels = data[RUNS[name]]
            run.step(inputs[rows], labels[rows], rate)
    synchronize()
    if diverged := [name for name, run in runs.items() if not run.loss.isfinite()]:
        raise FloatingPointError(f"{diverged[0]} diverged in epoch {epoch + 1}.")


def train(settings: Settings, images: Images, work: Path, deadline: float, compile: bool) -> None:
    """Until the deadline, and for one epoch at least. At the end only the test logits are left."""
    runs = {name: Run(name, settings, images, compile) for name in RUNS}
    checkpoint, done = work / "checkpoint.pt", {"epochs": 0, "seconds": 0.0}
    if checkpoint.exists():
        saved = torch.load(checkpoint, images.device)
        done = {key: saved[key] for key in done}
        for name, run in runs.items():
            run.restore(saved[name])
    for epoch in range(done["epochs"], settings.epochs):
        start = monotonic()
        train_one_epoch(runs, images, settings, epoch)
        done = {"epochs": epoch + 1, "seconds": done["seconds"] + monotonic() - start}
        losses = " ".join(f"{run.loss.item():.3f}" for run in runs.values())
        print(f"Epoch {epoch + 1}, {done['seconds']:.1f} s, losses {losses}", flush=True)
        must_stop = monotonic() > deadline and done["epochs"] < settings.epochs
        if must_stop or done["epochs"] % _SAVED_EVERY == 0:
            image_tensors.save(done | {name: run.state for name, run in runs.items()}, checkpoint)
        if must_stop:
            return
    image_tensors.save(done | {name: run.test_logits() for name, run in runs.items()}, work / "logits.pt")
    checkpoint.unlink(missing_ok=True)


def scored(logits: dict[str, Tensor], labels: Tensor) -> list[record.Row]:
    """Like the branches, a deep ensemble averages its logits. The intervals pair the test images."""
    rows, branched_is_right = [], (logits["branched"].argmax(1) == labels).double()
    for arm, names in ARMS.items():
        probs = torch.stack([logits[name] for name in names]).mean(0).softmax(1)
        scores = (branchify.metrics.accuracy, branchify.metrics.nll, branchify.metrics.ece)
        gains = branched_is_right - (probs.argmax(1) == labels).double()
        row = {
            "arm": arm,
            "paper_accuracy": PAPER[arm],
            **{score.__name__: score(probs, labels) for score in scores},
            "accuracy_of_each": [branchify.metrics.accuracy(logits[n].softmax(1), labels) for n in names],
            "branched_gain": gains.mean().item(),
            "branched_gain_margin": 1.96 * gains.std().item() / len(gains) ** 0.5,
        }
        rows.append(row)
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
    minutes: float = float("inf"),
    device: str = "cuda",
    compile: bool = True,
    out: Path = record.RESULTS / "table1.json",
) -> None:
    """WORK keeps the decoded images and the runs. After --minutes it stops, and the next call goes on.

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
    if not (work / "logits.pt").exists():
        train(settings, Images(training, test, classes, place), work, deadline, compile)
    if not (work / "logits.pt").exists():
        print("Not finished. Call again to go on.")
        return
    logits = torch.load(work / "logits.pt")
    about = record.environment() | {"device": describe_device(place)} | asdict(settings)
    rows = [record.rounded(row) for row in scored(logits, test[1])]
    record.write(out, about | {"seconds": round(logits["seconds"])}, rows)
    print(*rows, "Finished.", sep="\n")


if __name__ == "__main__":
    typer.run(main)
