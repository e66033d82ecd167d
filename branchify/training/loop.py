"""The training loop, on Lightning Fabric. An epoch is seeded by its number, so resuming changes nothing."""

import time
from dataclasses import dataclass
from functools import partial
from itertools import chain
from math import isfinite

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from branchify.data.augment import Augment
from branchify.data.images import Images
from branchify.errors import BranchifyError
from branchify.evaluation.scoring import predict, score
from branchify.nn.ensemble import Ensemble
from branchify.nn.loss import SelfDistillationLoss
from branchify.nn.preprocessing import Preprocessing
from branchify.schedules import FACTORS
from branchify.stacking.collect import Collector
from branchify.training.processes import on_first_process
from branchify.training.progress import Progress
from branchify.training.recipe import Recipe
from branchify.training.run_folder import History, ResumeState, RunFolder
from branchify.training.snapshots import Cycles

# Reading the loss makes the CPU wait for the GPU.
_STEPS_BETWEEN_CHECKS = 20


@dataclass(frozen=True)
class Course:
    """What the ensemble and the plain model have in common."""

    train: Images
    val: Images
    classes: int
    preprocessing: Preprocessing
    recipe: Recipe
    seed: int
    validate_every: int
    teacher: nn.Module | None
    cycles: Cycles | None


class Trainer:
    def __init__(self, fabric: Fabric, model: Ensemble, course: Course, folder: RunFolder) -> None:
        self.fabric, self.model, self.course, self.folder = fabric, model, course, folder
        recipe = course.recipe
        self.layout = _fastest_layout(model, course.preprocessing)
        model.to(fabric.device, memory_format=self.layout)  # type: ignore[call-overload]
        self.wrapped, self.optimizer = fabric.setup(model, _optimizer(model, recipe))
        self.teacher = None if course.teacher is None else course.teacher.to(fabric.device)
        self.base_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.loss = SelfDistillationLoss(recipe.temperature, label_smoothing=recipe.label_smoothing)
        self.augment = Augment(recipe, course.preprocessing, course.classes)
        self.batch_size, self.steps = recipe.batches(len(course.train))
        self.collector: Collector | None = None

    def fit(self, title: str) -> Tensor:
        """Train to the last epoch, and give the validation member logits.

        If the folder has a checkpoint, the model must be the one loaded from it.
        """
        checkpoint, epochs = self.folder.read_checkpoint(), self.course.recipe.epochs
        history = checkpoint.history
        if not history:
            on_first_process(self.fabric, self.folder.clear_snapshots)
        if self.course.cycles:
            self.collector = self.course.cycles.collector(
                self.model, self.folder.snapshots, self._validation_nll
            )
        if history:
            self._restore(checkpoint)
        shown = self.fabric.is_global_zero
        members = None
        with Progress(title, epochs, self.steps, len(history), shown) as progress:
            for epoch in range(len(history), epochs):
                start = time.perf_counter()
                row: dict[str, float | None] = {
                    "epoch": epoch + 1,
                    "loss": self._train_epoch(epoch, progress),
                }
                row |= {
                    "lr": self.optimizer.param_groups[-1]["lr"],
                    "seconds": round(time.perf_counter() - start, 2),
                }
                if (epoch + 1) % self.course.validate_every == 0 or epoch + 1 == epochs:
                    members = self._validate()
                    self._require_finite(members.sum(), epoch, "validation output")
                    row |= score(members, self.course.val.labels)
                history.append(row)
                on_first_process(self.fabric, partial(self._write_checkpoint, history))
                progress.end_epoch(row)
        return self._validate() if members is None else members

    def _members(self, model: nn.Module, images: Tensor) -> Tensor:
        members: Tensor = model(images.contiguous(memory_format=self.layout), members=True)
        return members

    def _teacher_logits(self, images: Tensor) -> Tensor | None:
        with torch.no_grad(), self.fabric.autocast():
            return None if self.teacher is None else self.teacher(images.contiguous())

    def _train_epoch(self, epoch: int, progress: Progress) -> float:
        fabric, recipe, cycles = self.fabric, self.course.recipe, self.course.cycles
        order = torch.randperm(
            len(self.course.train), generator=torch.Generator().manual_seed(self._seed(epoch))
        )
        batches = order[: self.steps * self.batch_size].view(self.steps, -1)
        own_batches = list(batches[:, fabric.global_rank :: fabric.world_size])
        torch.manual_seed(self._seed(epoch, 1 + fabric.global_rank))
        self.wrapped.train()
        total = torch.zeros((), device=fabric.device)
        for step, batch in enumerate(self.course.train.batches(own_batches)):
            index = epoch * self.steps + step
            done = index / (recipe.epochs * self.steps)
            factor = cycles.factor(index) if cycles else FACTORS[recipe.schedule](done)
            factor *= min((index + 1) / max(recipe.warmup * recipe.epochs * self.steps, 1), 1)
            for group, rate in zip(self.optimizer.param_groups, self.base_rates, strict=True):
                group["lr"] = rate * factor
            self.loss.alpha = recipe.alpha * (done / recipe.alpha_ramp if done < recipe.alpha_ramp else 1)
            images, target = self.augment(*fabric.to_device(batch))
            members = self._members(self.wrapped, images)
            loss = self.loss(members, target, self._teacher_logits(images))
            self.optimizer.zero_grad()
            fabric.backward(loss)
            self.optimizer.step()
            total += loss.detach()
            if step % _STEPS_BETWEEN_CHECKS == 0:
                self._require_finite(total, epoch, "loss")
            if cycles and self.collector and index >= cycles.spare_steps:
                self.collector.step(nn.functional.cross_entropy(members.detach().float().mean(0), target))
            progress.advance()
        mean = self._require_finite(total / self.steps, epoch, "loss")
        # The last step may have ruined the weights after its loss was taken.
        sums = [tensor.sum().float() for tensor in chain(self.model.parameters(), self.model.buffers())]
        self._require_finite(torch.stack(sums).isfinite().all().log(), epoch, "model")
        return mean

    def _seed(self, *keys: int) -> int:
        return int(np.random.SeedSequence(self.course.seed, spawn_key=keys).generate_state(1)[0])

    def _require_finite(self, value: Tensor, epoch: int, what: str) -> float:
        """The mean over all processes, so that all of them stop together."""
        mean = float(self.fabric.all_reduce(value.detach().clone().to(self.fabric.device)))  # type: ignore[arg-type]
        if not isfinite(mean):
            kept = f"{self.folder.checkpoint_file} keeps epoch {epoch}. " if epoch else ""
            raise BranchifyError(
                f"The {what} is not finite in epoch {epoch + 1}. {kept}Start a new run with a lower --lr."
            )
        return mean

    def _validate(self) -> Tensor:
        fabric, course = self.fabric, self.course
        self.wrapped.eval()
        if fabric.world_size > 1:
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, 0)
        batches = list(torch.arange(len(course.val)).split(max(self.batch_size // fabric.world_size, 1)))
        # Not through DDP, nor Fabric's all_gather: both need every process to have the same number of images.
        own_batches = batches[fabric.global_rank :: fabric.world_size]
        with fabric.autocast():
            own = predict(
                partial(self._members, self.model),
                course.val,
                own_batches,
                course.preprocessing,
                fabric.device,
            )
        shares = [own] * fabric.world_size
        if fabric.world_size > 1:
            torch.distributed.all_gather_object(shares, own)
        return torch.cat([shares[i % len(shares)][i // len(shares)] for i in range(len(batches))], dim=1)

    def _validation_nll(self) -> float:
        return float(nn.functional.cross_entropy(self._validate().mean(0), self.course.val.labels))

    def _write_checkpoint(self, history: History) -> None:
        precision = self.fabric.strategy.precision.state_dict()
        collector = self.collector.state_dict() if self.collector else {}
        self.folder.write_checkpoint(
            self.model, ResumeState(history, self._optimizer_state(), precision, collector)
        )

    def _optimizer_state(self) -> dict[str, Tensor]:
        return {
            f"{index}.{name}": tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for index, state in self.optimizer.state_dict()["state"].items()
            for name, tensor in state.items()
        }

    def _restore(self, checkpoint: ResumeState) -> None:
        optimizer = self.optimizer.state_dict()
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for key, tensor in checkpoint.optimizer.items():
            index, name = key.split(".")
            # The fused optimisers need their state in the layout of its parameter.
            state = torch.empty_like(parameters[int(index)]).copy_(tensor) if tensor.ndim else tensor
            optimizer["state"].setdefault(int(index), {})[name] = state
        self.optimizer.load_state_dict(optimizer)
        self.fabric.strategy.precision.load_state_dict(checkpoint.precision)
        if self.collector:
            self.collector.load_state_dict(checkpoint.collector)
        on_first_process(self.fabric, partial(self.folder.write_metrics, checkpoint.history))


def _optimizer(model: Ensemble, recipe: Recipe) -> torch.optim.Optimizer:
    trunk = set(model.trunk.parameters())
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trainable if p in trunk], "lr": recipe.lr * recipe.trunk_lr_factor},
        {"params": [p for p in trainable if p not in trunk], "lr": recipe.lr},
    ]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=recipe.weight_decay)
    return torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)


@torch.no_grad()
def _fastest_layout(model: nn.Module, preprocessing: Preprocessing) -> torch.memory_format:
    """channels_last, unless the model calls `view` in a way that only the usual layout allows."""
    try:
        model.to(memory_format=torch.channels_last)
        model.eval()(torch.zeros(2, *preprocessing.input_size).contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return torch.contiguous_format
    return torch.channels_last
