"""Train one network on Lightning Fabric. An epoch is seeded by its number, so resuming changes nothing."""

import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor

from branchify.core.classifier import classifier_layers
from branchify.core.info import ModelInfo
from branchify.core.norms import batch_norms
from branchify.core.running import fastest_layout
from branchify.data.augment import Augment
from branchify.errors import BranchifyError
from branchify.files.run_files import History
from branchify.files.saving import load
from branchify.loop import Diverged, TrainingLoop, progress_bar
from branchify.metrics.evaluation import Evaluation, headline, rank
from branchify.nn.ensemble import Ensemble
from branchify.schedules import FACTORS
from branchify.workflows.train.messages import say_scores, title_of
from branchify.workflows.train.options import TrainingOptions
from branchify.workflows.train.run_folder import ResumeState, RunFolder
from branchify.workflows.train.setup.balance import epoch_order
from branchify.workflows.train.setup.networks import chosen_by_validation
from branchify.workflows.train.setup.prepare import Setup
from branchify.workflows.train.steps import optimizer
from branchify.workflows.train.steps.objective import Objective
from branchify.workflows.train.steps.processes import on_first_process, seed_own_device, send
from branchify.workflows.train.steps.validation import validate

# A smaller loss against the start is put down to chance: this much of the score, or one image.
_SLIGHT_LOSS, _SLIGHT_LOSS_IN_IMAGES = 0.02, 1.5


class Trainer:
    """If the folder has a checkpoint or a result, the model must be the one loaded from it."""

    history: History
    best_epoch: int | None
    start_scores: dict[str, float] | None

    def __init__(
        self, fabric: Fabric, model: Ensemble, setup: Setup, options: TrainingOptions, folder: RunFolder
    ) -> None:
        self.fabric, self.model, self.setup = fabric, model, setup
        self.options, self.folder = options, folder
        self.title = title_of(model)
        recipe, dataset, size = setup.recipe, setup.dataset, setup.preprocessing.input_size
        self.scaled_layers = classifier_layers(model, size) if setup.target_scale else []
        self.layout = fastest_layout(_in_layout(model, torch.channels_last), torch.zeros(2, *size))
        _in_layout(model, self.layout).to(fabric.device)
        if setup.teacher:
            setup.teacher.model.to(fabric.device)
        self.wrapped, self.optimizer = fabric.setup(model, optimizer.make_optimizer(model, recipe))
        self.loop = TrainingLoop(model, self.optimizer, self._rate_factor, fabric.backward, self._mean)
        self.objective = Objective(model, setup, fabric.device)
        self.augment = Augment(recipe, setup.preprocessing, len(dataset.classes), dataset.task)
        self.batch_size, self.steps = recipe.batches(len(setup.train))
        self.collector = setup.cycles and setup.cycles.collector(
            model, folder.snapshots, self._validation_nll
        )
        self.is_finished = folder.model_file.exists()
        self._restore(folder.read_checkpoint())

    def fit(self) -> Evaluation:
        """Train to the last epoch, or until patience runs out, and save and score the result."""
        on_first_process(self.fabric, self._write_what_follows_from_the_checkpoint)
        evaluation = None if self.is_finished else self._train()
        if not self.is_finished and self.returns_best:
            best = load(self.folder.best_file, self.setup.start.own_layers)
            ModelInfo.of(best).attach_to(self.model).load_state_dict(best.state_dict())
            evaluation = None
        evaluation = evaluation or self.validate()
        _in_layout(self.model, torch.contiguous_format)
        state = ResumeState(self.history, best_epoch=self.best_epoch, start_scores=self.start_scores)
        on_first_process(self.fabric, partial(self.folder.finish, self.model, state))
        return evaluation

    @property
    def returns_best(self) -> bool:
        """Whether the result is the best epoch in place of the last."""
        return self.best_epoch is not None and (self.options.patience is not None or self.fell_behind)

    @property
    def fell_behind(self) -> bool:
        """Whether the last epoch is more than slightly worse than a trained start."""
        if self.start_scores is None:
            return False
        name, loss = headline(self.start_scores), rank(self.history[-1])[0] - rank(self.start_scores)[0]
        slight = max(_SLIGHT_LOSS, _SLIGHT_LOSS_IN_IMAGES / len(self.setup.val))
        return loss > slight * (self.start_scores[name] if name == "rmse" else 1)

    def validate(self) -> Evaluation:
        self.wrapped.eval()
        return validate(self.fabric, self.model, self.setup, self.layout)

    def _train(self) -> Evaluation | None:
        """Gives the last epoch's scores, if it has them."""
        epochs, evaluation, is_shown = self.setup.recipe.epochs, None, self.fabric.is_global_zero
        if epochs and not self.history:
            self._score_the_start()
        with progress_bar(self.title, epochs * self.steps, self.loop.steps_done, is_shown) as advance:
            while (epoch := len(self.history)) < epochs and not self._is_out_of_patience():
                start = time.perf_counter()
                loss = self._train_epoch(epoch, advance)
                rate, seconds = self.optimizer.param_groups[-1]["lr"], round(time.perf_counter() - start, 2)
                self.history.append({"epoch": epoch + 1, "loss": loss, "lr": rate, "seconds": seconds})
                if evaluation := self.validate() if self._validates_after(epoch + 1) else None:
                    self._record(evaluation.scores())
                on_first_process(self.fabric, self._write_checkpoint)
                self._say(f"epoch {epoch + 1}/{epochs}", self.history[-1])
        return evaluation

    def _score_the_start(self) -> None:
        try:
            scores = self.validate().scores()
        except BranchifyError:
            return  # untrained norms may let the outputs overflow
        self._say("at the start", scores)
        if self.setup.start.is_trained and self.setup.validation.may_choose:
            self.start_scores, self.best_epoch = scores, 0
            on_first_process(self.fabric, self._write_best)

    def _train_epoch(self, epoch: int, advance: Callable[[], None]) -> float:
        fabric, setup = self.fabric, self.setup
        generator = torch.Generator().manual_seed(self._seed(epoch))
        order = epoch_order(setup.train, setup.recipe.balance == "sampling", generator)
        batches = order[: self.steps * self.batch_size].view(self.steps, -1)
        own_batches = setup.train.batches(list(batches[:, fabric.global_rank :: fabric.world_size]))
        seed_own_device(self._seed(epoch, 1 + fabric.global_rank), fabric.device)
        self.wrapped.train()
        for norm in batch_norms(self.model) if setup.recipe.frozen_norms else ():
            norm.training = False  # timm's norms hold a dropout, which stays on
        try:
            with setup.target_scale.taken_out_of(self.scaled_layers) if setup.target_scale else nullcontext():
                return self.loop.epoch(own_batches, self._loss, partial(self._after_step, advance))
        except Diverged as error:
            kept = f"{self.folder.checkpoint_file} keeps epoch {epoch}. " if epoch else ""
            raise Diverged(f"{error} in epoch {epoch + 1}. {kept}Train again with a lower lr=.") from None

    def _loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        fabric, recipe, teacher = self.fabric, self.setup.recipe, self.setup.teacher
        done = self.loop.steps_done / (recipe.epochs * self.steps)
        alpha = recipe.alpha * (done / recipe.alpha_ramp if done < recipe.alpha_ramp else 1)
        images, labels = self.augment(*(send(part, fabric.device) for part in batch))
        members = self.wrapped(images.contiguous(memory_format=self.layout), members=True)
        # Half precision cannot tell one year from the next.
        with nullcontext() if self.setup.task.kind == "regression" else fabric.autocast():
            taught = teacher.logits(images) if teacher else None
        if self.collector:
            self._last_nll = self.objective.nll(members, labels)
        return self.objective.loss(members, labels, taught, alpha)

    def _rate_factor(self, step: int) -> float:
        recipe, cycles = self.setup.recipe, self.setup.cycles
        all_steps = recipe.epochs * self.steps
        factor = cycles.factor(step) if cycles else FACTORS[recipe.schedule](step / all_steps)
        return factor * min((step + 1) / max(recipe.warmup * all_steps, 1), 1)

    def _after_step(self, advance: Callable[[], None]) -> None:
        advance()
        if self.collector and self.setup.cycles and self.loop.steps_done > self.setup.cycles.spare_steps:
            self.collector.step(self._last_nll)

    def _validates_after(self, epochs_done: int) -> bool:
        return epochs_done % self.options.validate_every == 0 or epochs_done == self.setup.recipe.epochs

    def _is_out_of_patience(self) -> bool:
        """The start does not count, since the first epochs of a sound fine-tune may fall below it."""
        done, patience = len(self.history), self.options.patience
        if patience is None or not done or self.best_epoch is None or not self._validates_after(done):
            return False
        scored = filter(self._validates_after, range(1, done + 1))
        return done - min(scored, key=self._rank_of) >= patience

    def _rank_of(self, epoch: int) -> tuple[float, float]:
        return rank(self.history[epoch - 1] if epoch else self.start_scores or {})

    def _record(self, scores: dict[str, float]) -> None:
        row = self.history[-1]
        row |= scores
        is_better = self.best_epoch is None or rank(row) < self._rank_of(self.best_epoch)
        if self.setup.validation.may_choose and is_better:
            self.best_epoch = len(self.history)

    def _write_checkpoint(self) -> None:
        precision = self.fabric.strategy.precision.state_dict()
        collector = self.collector.state_dict() if self.collector else {}
        tensors = optimizer.state_of(self.optimizer)
        state = ResumeState(self.history, tensors, precision, collector, self.best_epoch, self.start_scores)
        self.folder.write_checkpoint(self.model, state)
        self._write_what_follows_from_the_checkpoint()

    def _write_what_follows_from_the_checkpoint(self) -> None:
        """Again on resuming, so that a kill in between loses nothing."""
        if self.history and not self.is_finished:
            self.folder.write_metrics(self.history)
            if self.best_epoch == len(self.history):
                self._write_best()

    def _write_best(self) -> None:
        info = ModelInfo.of(self.model).having_seen(chosen_by_validation(self.setup))
        self.folder.write_best(self.model, info)

    def _restore(self, state: ResumeState) -> None:
        self.history, self.best_epoch, self.start_scores = state.history, state.best_epoch, state.start_scores
        self.loop.steps_done = len(self.history) * self.steps
        if self.history and not self.is_finished:
            optimizer.restore(self.optimizer, state.optimizer)
            self.fabric.strategy.precision.load_state_dict(state.precision)
            if self.collector:
                self.collector.load_state_dict(state.collector)

    def _seed(self, *keys: int) -> int:
        return int(np.random.SeedSequence(self.options.seed, spawn_key=keys).generate_state(1)[0])

    def _mean(self, value: Tensor) -> Tensor:
        return torch.as_tensor(self.fabric.all_reduce(value))

    def _validation_nll(self) -> float:
        return self.validate().scores()["nll"]

    def _say(self, when: str, scores: Mapping[str, float | None]) -> None:
        if self.fabric.is_global_zero:
            say_scores(f"{self.title} {when}", scores)


def _in_layout(model: Ensemble, layout: torch.memory_format) -> Ensemble:
    return model.to(memory_format=layout).eval()
