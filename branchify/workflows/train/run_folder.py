"""The files of a training run. Each is replaced whole, so a kill at any moment leaves a run that resumes."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from branchify._utils.atomic import DRAFT_PREFIX, write_atomically
from branchify.core.info import ModelInfo
from branchify.errors import BranchifyError, summarise
from branchify.files.run_files import FORMAT_VERSION, History, RunFiles
from branchify.files.saving import to_bytes
from branchify.stacking.collect import PATTERN
from branchify.workflows.train.recipe import recorded_recipe

PLAIN = "plain"  # the folder of the run that --compare adds
_OPTIMIZER = "optimizer."
_LOCK = ".lock"
# What runs did before these settings were recorded.
_UNRECORDED = {"task": "multiclass", "head": "mean"}


@dataclass(frozen=True)
class ResumeState:
    """What resuming needs beside the model, after `len(history)` epochs."""

    history: History = field(default_factory=list)
    optimizer: dict[str, Tensor] = field(default_factory=dict)  # by "INDEX.NAME"
    precision: dict[str, Any] = field(default_factory=dict)  # the loss scale of float16
    collector: dict[str, Any] = field(default_factory=dict)
    best_epoch: int | None = None


class RunFolder(RunFiles):
    def check_usable(self, resume: bool, overwrite: bool) -> None:
        """Changes nothing, so it can come before the slow steps."""
        if resume and overwrite:
            raise BranchifyError("Choose one of --resume and --overwrite.")
        if self.settings_file.exists():
            self.read_settings()
            if not resume and not overwrite:
                raise BranchifyError(
                    f"{self.path} holds a run already. Pass --resume to go on with it, --overwrite to "
                    "replace it, or choose another folder."
                )
        elif self.path.is_file() or any(not item.name.startswith(".") for item in self.path.glob("*")):
            raise BranchifyError(f"{self.path} exists and is not a run. Choose a new or empty folder.")

    @contextmanager
    def claimed(self, resume: bool, overwrite: bool) -> Iterator[None]:
        """Keeps other runs out. The system lets go of the lock when its process ends, however it ends."""
        self._make()
        lock = FileLock(self.path / _LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise BranchifyError(
                f"Another process is training in {self.path}. Wait for it, or choose another folder."
            ) from None
        except NotImplementedError:
            pass  # some network file systems have no locks
        except OSError as error:
            raise BranchifyError(
                f"Cannot write in {self.path}: {error.strerror}. Choose another folder."
            ) from error
        try:
            self.check_usable(resume, overwrite)  # a run may have come and gone since the first look
            yield
        finally:
            lock.release()

    def _make(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BranchifyError(
                f"Cannot make {self.path}: {error.strerror}. Choose another folder."
            ) from error

    def start(self, settings: dict[str, Any], data: str, resume: bool) -> None:
        """`data` is recorded for `branchify stack`. It is no setting, since a folder may move."""
        settings = json.loads(json.dumps(settings))
        if resuming := resume and self.settings_file.exists():
            self._require_same(settings)
        else:
            self._clear()
            self._make()
        document = {"format_version": FORMAT_VERSION, "data": data, **settings}
        if not resuming or self.read_settings().get("data") != data:
            write_atomically(self.settings_file, json.dumps(document, indent=2).encode())
        for draft in (*self.path.glob(f"{DRAFT_PREFIX}*"), *self.snapshots.glob(f"{DRAFT_PREFIX}*")):
            draft.unlink()

    def _require_same(self, settings: dict[str, Any]) -> None:
        preset, recipe = recorded_recipe(self.read_settings())
        earlier = _UNRECORDED | self.read_settings() | vars(recipe) | {"recipe": preset}
        if earlier.get("data_fingerprint") != settings["data_fingerprint"]:
            raise BranchifyError(f"The images have changed since {self.path} was started. Start a new run.")
        if changed := [name for name, value in settings.items() if earlier.get(name) != value]:
            was = ", ".join(f"{name} was {earlier.get(name)!r}" for name in changed)
            raise BranchifyError(
                f"{self.path} was started with other settings: {was}. Resume with those, or start a new run. "
                f"To go on from its weights, give --checkpoint {self.checkpoint_file} and another --out."
            )

    def _clear(self) -> None:
        """Files that the user added stay."""
        if (plain := RunFolder(self.path / PLAIN)).settings_file.exists():
            plain._clear()
            plain.settings_file.unlink()
        results = self.model_file, self.best_file, self.predictor_file, self.stack_file
        for file in (*results, self.checkpoint_file, self.metrics_file):
            file.unlink(missing_ok=True)
        self.clear_snapshots()

    def clear_snapshots(self) -> None:
        for file in self.snapshots.glob(PATTERN):
            file.unlink()

    def write_checkpoint(self, model: nn.Module, checkpoint: ResumeState) -> None:
        """It is a saved model too, so that resuming does not depend on what `transform` would build today."""
        notes = {name: json.dumps(value) for name, value in vars(checkpoint).items() if name != "optimizer"}
        tensors = {_OPTIMIZER + key: tensor for key, tensor in checkpoint.optimizer.items()}
        write_atomically(self.checkpoint_file, to_bytes(model, tensors, notes))

    def write_best(self, model: nn.Module, data_fingerprint: str) -> None:
        """The file says which labels chose it, since a calibration on the same would promise too much."""
        info = ModelInfo.of(model)
        try:
            write_atomically(
                self.best_file, to_bytes(info.with_changes(chosen_on=data_fingerprint).attach_to(model))
            )
        finally:
            info.attach_to(model)

    def read_checkpoint(self) -> ResumeState:
        if not self.checkpoint_file.exists():
            return ResumeState()
        try:
            with safe_open(self.checkpoint_file, framework="pt") as file:
                history, precision = (json.loads(file.metadata()[key]) for key in ("history", "precision"))
                collector = json.loads(file.metadata().get("collector", "{}"))
                best_epoch = json.loads(file.metadata().get("best_epoch", "null"))
                keys = (key for key in file.offset_keys() if key.startswith(_OPTIMIZER))
                tensors = {key.removeprefix(_OPTIMIZER): file.get_tensor(key).clone() for key in keys}
            return ResumeState(history, tensors, precision, collector, best_epoch)
        except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
            raise BranchifyError(
                f"{self.checkpoint_file} is damaged ({summarise(error)}). Restore it, or start a new run."
            ) from error

    def write_metrics(self, history: History) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(key for row in history for key in row)))
        writer.writeheader()
        writer.writerows(history)
        write_atomically(self.metrics_file, text.getvalue().encode())
