"""The files of a training run. Each is replaced whole, so a kill at any moment leaves a run that resumes."""

import csv
import io
import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from branchify._utils.atomic import DRAFT_PREFIX, write_atomically
from branchify.core.info import ModelInfo
from branchify.errors import BranchifyError, summarise
from branchify.files.results import require_replaceable
from branchify.files.run_files import FORMAT_VERSION, History, RunFiles
from branchify.files.saving import to_bytes
from branchify.files.tensor_files import metadata_of
from branchify.stacking.collect import PATTERN
from branchify.workflows.train.recipe import recorded_recipe

_OPTIMIZER = "optimizer."
_LOCK = ".lock"
# What runs did before these settings were recorded.
_UNRECORDED = {"task": "multiclass", "head": "mean", "unseen": False}


@dataclass(frozen=True)
class ResumeState:
    """What resuming needs beside the model, after `len(history)` epochs."""

    history: History = field(default_factory=list)
    optimizer: dict[str, Tensor] = field(default_factory=dict)  # by "INDEX.NAME"
    precision: dict[str, Any] = field(default_factory=dict)  # the loss scale of float16
    collector: dict[str, Any] = field(default_factory=dict)
    best_epoch: int | None = None  # 0 is the start
    start_scores: dict[str, float] | None = None  # of a trained start, if it competes with the epochs


class RunFolder(RunFiles):
    @property
    def plain(self) -> "RunFolder":
        """The run that `compare` adds."""
        return RunFolder(self.path / "plain")

    @property
    def comparison_file(self) -> Path:
        return self.path / "comparison.html"

    @property
    def replacement(self) -> "RunFolder":
        """Where a run that overwrites this one stays until it is finished."""
        return RunFolder(self.path / ".replacement")

    def to_resume(self) -> "RunFolder":
        new = self.replacement
        return new if new.settings_file.exists() and new.latest_network() else self

    def latest_network(self) -> Path | None:
        return next((file for file in (self.model_file, self.checkpoint_file) if file.exists()), None)

    def check_usable(self, resume: bool, overwrite: bool) -> None:
        """Changes nothing, so it can come before the slow steps."""
        if self.settings_file.exists():
            self.read_settings()
            if not resume and not overwrite:
                raise BranchifyError(
                    f"{self.path} holds a run already. Pass resume=True to go on with it, overwrite=True to "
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
            if self.replacement.model_file.exists() and not self.replacement.settings_file.exists():
                self._move_in(self.replacement)  # a kill came between the first file and the last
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
        if not resuming or not self.latest_network():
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
                "To go on from its weights, give them as checkpoint=, and another out=."
            )

    def take_replacement(self) -> None:
        self._clear()
        self.replacement.settings_file.replace(self.settings_file)
        self._move_in(self.replacement)

    def _move_in(self, other: "RunFolder") -> None:
        """The model comes last, since it marks the run as finished."""
        files = (file for file in other.path.rglob("*") if file.is_file())
        for file in sorted(files, key=lambda file: file == other.model_file):
            target = self.path / file.relative_to(other.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            if file.name == self.metrics_file.name:
                _write_if_possible(target, file.read_bytes())
            else:
                file.replace(target)
        shutil.rmtree(other.path)

    def _clear(self) -> None:
        """Files that the user added stay, whatever their names."""
        if not self.settings_file.exists():
            return
        if self.plain.settings_file.exists():
            self.plain._clear()
            self.plain.settings_file.unlink()
        stacks = [self.stack_file] if self.read_settings().get("snapshots") else []
        models = self.model_file, self.checkpoint_file, self.best_file, self.predictor_file, *stacks
        for file in (*models, *self.snapshots.glob(PATTERN)):
            if any(key.startswith("branchify.") for key in metadata_of(file)):
                file.unlink()
        with suppress(OSError):
            self.metrics_file.unlink()
        with suppress(OSError, BranchifyError):
            require_replaceable(self.comparison_file)
            self.comparison_file.unlink()

    def write_checkpoint(self, model: nn.Module, state: ResumeState) -> None:
        """It is a saved model too, so that resuming does not depend on what `transform` would build today."""
        write_atomically(self.checkpoint_file, _with_state(model, state))

    def write_best(self, model: nn.Module, info: ModelInfo) -> None:
        own = ModelInfo.of(model)
        try:
            write_atomically(self.best_file, to_bytes(info.attach_to(model)))
        finally:
            own.attach_to(model)

    def finish(self, model: nn.Module, state: ResumeState) -> None:
        """The result takes the history over from the checkpoint, which is several times its size."""
        if not self.model_file.exists():
            self.predictor_file.unlink(missing_ok=True)  # of an earlier epoch
            write_atomically(self.model_file, _with_state(model, state))
        if state.history and self._epochs_in_metrics() < len(state.history):
            self.write_metrics(state.history)
        if "history" in metadata_of(self.model_file):
            self.checkpoint_file.unlink(missing_ok=True)

    def read_checkpoint(self) -> ResumeState:
        """Of a finished run, the history and the best epoch."""
        file = self.model_file if "history" in metadata_of(self.model_file) else self.checkpoint_file
        if not file.exists():
            return ResumeState()
        try:
            with safe_open(file, framework="pt") as opened:
                notes = opened.metadata()
                history, precision = (json.loads(notes[key]) for key in ("history", "precision"))
                collector = json.loads(notes.get("collector", "{}"))
                best_epoch, start = (json.loads(notes.get(k, "null")) for k in ("best_epoch", "start_scores"))
                keys = (key for key in opened.offset_keys() if key.startswith(_OPTIMIZER))
                tensors = {key.removeprefix(_OPTIMIZER): opened.get_tensor(key).clone() for key in keys}
            return ResumeState(history, tensors, precision, collector, best_epoch, start)
        except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
            raise BranchifyError(
                f"{file} is damaged ({summarise(error)}). Restore it, or start a new run."
            ) from error

    def _epochs_in_metrics(self) -> int:
        try:
            return len(self.metrics_file.read_bytes().splitlines()) - 1
        except OSError:
            return 0

    def write_metrics(self, history: History) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(key for row in history for key in row)))
        writer.writeheader()
        writer.writerows(history)
        _write_if_possible(self.metrics_file, text.getvalue().encode())


def _with_state(model: nn.Module, state: ResumeState) -> bytes:
    notes = {name: json.dumps(value) for name, value in vars(state).items() if name != "optimizer"}
    return to_bytes(model, {_OPTIMIZER + key: tensor for key, tensor in state.optimizer.items()}, notes)


def _write_if_possible(metrics_file: Path, content: bytes) -> None:
    """On Windows a file that a spreadsheet shows cannot be replaced. That is no reason to lose a run."""
    try:
        write_atomically(metrics_file, content)
    except BranchifyError:
        warnings.warn(
            f"{metrics_file} cannot be written, and is out of date. Close it, and it is written after the "
            "next epoch, or when you resume the run.",
            stacklevel=2,
        )
