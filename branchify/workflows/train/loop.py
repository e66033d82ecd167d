"""The training loop, on Lightning Fabric. An epoch is seeded by its number, so resuming changes nothing."""

import time
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from math import isfinite

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from branchify.core.preprocessing import Preprocessing
from branchify.data.augment import Augment
from branchify.errors import BranchifyError
from branchify.metrics.evaluation import Evaluation, rank
from branchify.nn.ensemble import Ensemble
from branchify.schedules import FACTORS
from branchify.stacking.collect import Collector
from branchify.workflows.train import optimizer
from branchify.workflows.train.balance import epoch_order
from branchify.workflows.train.course import Course
from branchify.workflows.train.last_layers import last_layers
from branchify.workflows.train.objective import Objective
from branchify.workflows.train.options import TrainingOptions
from branchify.workflows.train.processes import on_first_process, seed_own_device, send
from branchify.workflows.train.progress import Progress
from branchify.workflows.train.run_folder import History, ResumeState, RunFolder
from branchify.workflows.train.validation import validate

# Reading the loss makes the CPU wait for the GPU.
_STEPS_BETWEEN_CHECKS = 50


class Trainer:
    """If the folder has a checkpoint, the model must be the one loaded from it."""

    def __init__(
        self, fabric: Fabric, model: Ensemble, course: Course, options: TrainingOptions, folder: RunFolder
    ) -> None:
        self.fabric, self.model, self.course, self.options, self.folder = (
            fabric,
            model,
            course,
            options,
            folder,
        )
        recipe, dataset = course.recipe, course.dataset
        self.last_layers = last_layers(model, course.preprocessing.input_size) if course.units else []
        self.layout = _fastest_layout(model, course.preprocessing)
        model.to(fabric.device, memory_format=self.layout)  # type: ignore[call-overload]
        self.wrapped, self.optimizer = fabric.setup(model, optimizer.make_optimizer(model, recipe))
        self.base_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.objective = Objective(model, course, fabric.device)
        self.augment = Augment(recipe, course.preprocessing, len(dataset.classes), dataset.task)
        self.batch_size, self.steps = recipe.batches(len(course.train))
        self.collector: Collector | None = None
        self.history: History = []
        self.best_epoch: int | None = None

    def fit(self, title: str) -> Evaluation:
        """Train to the last epoch, or until patience runs out, and score that epoch."""
        self._restore(self.folder.read_checkpoint())
        epochs, evaluation = self.course.recipe.epochs, None
        with Progress(title, epochs, self.steps, len(self.history), self.fabric.is_global_zero) as progress:
            while (epoch := len(self.history)) < epochs and not self._is_out_of_patience():
                evaluation, start = None, time.perf_counter()
                with self._standardised_outputs():
                    loss = self._train_epoch(epoch, progress)
                rate, seconds = self.optimizer.param_groups[-1]["lr"], round(time.perf_counter() - start, 2)
                self.history.append({"epoch": epoch + 1, "loss": loss, "lr": rate, "seconds": seconds})
                if self._validates_after(epoch + 1):
                    evaluation = self.validate()
                    self._record(evaluation.scores())
                on_first_process(self.fabric, self._write_checkpoint)
                progress.end_epoch(self.history[-1])
        return evaluation or self.validate()

    def validate(self) -> Evaluation:
        self.wrapped.eval()
        return validate(self.fabric, self.model, self.course, self.layout)

    def _validates_after(self, epochs_done: int) -> bool:
        return epochs_done % self.options.validate_every == 0 or epochs_done == self.course.recipe.epochs

    def _is_out_of_patience(self) -> bool:
        done, patience = len(self.history), self.options.patience
        if patience is None or self.best_epoch is None or not self._validates_after(done):
            return False
        return done - self.best_epoch >= patience

    def _record(self, scores: dict[str, float]) -> None:
        row = self.history[-1]
        row |= scores
        is_better = self.best_epoch is None or rank(row) < rank(self.history[self.best_epoch - 1])
        if self.course.may_choose and is_better:
            self.best_epoch = len(self.history)

    def _standardised_outputs(self) -> AbstractContextManager[None]:
        return self.course.units.taken_out_of(self.last_layers) if self.course.units else nullcontext()

    def _train_epoch(self, epoch: int, progress: Progress) -> float:
        fabric, course = self.fabric, self.course
        generator = torch.Generator().manual_seed(self._seed(epoch))
        order = epoch_order(course.train, course.recipe.balance == "sampling", generator)
        batches = order[: self.steps * self.batch_size].view(self.steps, -1)
        own_batches = list(batches[:, fabric.global_rank :: fabric.world_size])
        seed_own_device(self._seed(epoch, 1 + fabric.global_rank), fabric.device)
        self.wrapped.train()
        total = torch.zeros((), device=fabric.device)
        for step, (pixels, labels) in enumerate(course.train.batches(own_batches)):
            total += self._step(epoch * self.steps + step, pixels, labels)
            if step % _STEPS_BETWEEN_CHECKS == 0:
                self._require_finite(total, epoch, "loss")
            progress.advance()
        mean = self._require_finite(total / self.steps, epoch, "loss")
        # The last step may have ruined the weights after its loss was taken.
        sums = [tensor.sum().float() for tensor in chain(self.model.parameters(), self.model.buffers())]
        self._require_finite(torch.stack(sums).isfinite().all().log(), epoch, "model")
        return mean

    def _step(self, index: int, pixels: Tensor, labels: Tensor) -> Tensor:
        fabric, recipe, cycles = self.fabric, self.course.recipe, self.course.cycles
        all_steps = recipe.epochs * self.steps
        done = index / all_steps
        factor = cycles.factor(index) if cycles else FACTORS[recipe.schedule](done)
        factor *= min((index + 1) / max(recipe.warmup * all_steps, 1), 1)
        for group, rate in zip(self.optimizer.param_groups, self.base_rates, strict=True):
            group["lr"] = rate * factor
        alpha = recipe.alpha * (done / recipe.alpha_ramp if done < recipe.alpha_ramp else 1)

        images, labels = self.augment(send(pixels, fabric.device), send(labels, fabric.device))
        members = self.wrapped(images.contiguous(memory_format=self.layout), members=True)
        with fabric.autocast():
            taught = self.objective.teacher_logits(images)
        loss = self.objective.loss(members, labels, taught, alpha)
        self.optimizer.zero_grad()
        fabric.backward(loss)
        self.optimizer.step()
        if cycles and self.collector and index >= cycles.spare_steps:
            self.collector.step(self.objective.nll(members, labels))
        return loss.detach()

    def _seed(self, *keys: int) -> int:
        return int(np.random.SeedSequence(self.options.seed, spawn_key=keys).generate_state(1)[0])

    def _require_finite(self, value: Tensor, epoch: int, what: str) -> float:
        """The mean over all processes, so that all of them stop together."""
        mean = float(self.fabric.all_reduce(value.detach().clone().to(self.fabric.device)))  # type: ignore[arg-type]
        if not isfinite(mean):
            kept = f"{self.folder.checkpoint_file} keeps epoch {epoch}. " if epoch else ""
            raise BranchifyError(
                f"The {what} is not finite in epoch {epoch + 1}. {kept}Start a new run with a lower --lr."
            )
        return mean

    def _write_checkpoint(self) -> None:
        precision = self.fabric.strategy.precision.state_dict()
        collector = self.collector.state_dict() if self.collector else {}
        state = ResumeState(
            self.history, optimizer.state_of(self.optimizer), precision, collector, self.best_epoch
        )
        self.folder.write_checkpoint(self.model, state)
        self._write_what_follows_from_it()

    def _write_what_follows_from_it(self) -> None:
        """After the checkpoint and again on resuming, so that a kill in between loses nothing."""
        self.folder.write_metrics(self.history)
        if self.best_epoch == len(self.history):
            self.folder.write_best(self.model, self.course.dataset.fingerprint)

    def _restore(self, checkpoint: ResumeState) -> None:
        self.history, self.best_epoch = checkpoint.history, checkpoint.best_epoch
        if not self.history:
            on_first_process(self.fabric, self.folder.clear_snapshots)
        if cycles := self.course.cycles:
            self.collector = cycles.collector(self.model, self.folder.snapshots, self._validation_nll)
        if self.history:
            optimizer.restore(self.optimizer, checkpoint.optimizer)
            self.fabric.strategy.precision.load_state_dict(checkpoint.precision)
            if self.collector:
                self.collector.load_state_dict(checkpoint.collector)
            on_first_process(self.fabric, self._write_what_follows_from_it)

    def _validation_nll(self) -> float:
        return self.validate().scores()["nll"]


@torch.no_grad()
def _fastest_layout(model: nn.Module, preprocessing: Preprocessing) -> torch.memory_format:
    """channels_last, unless the model calls `view` in a way that only the usual layout allows."""
    try:
        model.to(memory_format=torch.channels_last)
        model.eval()(torch.zeros(2, *preprocessing.input_size).contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return torch.contiguous_format
    return torch.channels_last
