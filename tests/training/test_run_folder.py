"""Resuming, replacing and sharing a run's folder."""

import csv
import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
from safetensors.torch import save_file

import branchify
from branchify import BranchifyError, stacking
from branchify.workflows.train import recipe, run_folder
from branchify.workflows.train.steps.trainer import Trainer
from tests.support import same_weights, small_net
from tests.training.support import FACTORY, on_a_cpu, tiny_net, train

FORMAT_1_RUN = "tests/training/fixtures/format1_run"


class Killed(BaseException):
    pass


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@on_a_cpu
@pytest.mark.parametrize(
    "options",
    [pytest.param({"recipe": "strong", "compare": True}, marks=pytest.mark.zoo), {"recipe": "finetune"}],
)
def test_a_kill_after_any_write_resumes_to_the_same_weights(options, data, tmp_path, monkeypatch):
    options = options | {"epochs": 2, "n": 2, "balance": "sampling"}
    train(data, tmp_path / "whole", **options)
    write, written = run_folder.write_atomically, set()

    def die_after_each_new_write(path, content):
        write(path, content)
        if path.name != "metrics.csv" and (path, len(content)) not in written:
            written.add((path, len(content)))
            raise Killed

    monkeypatch.setattr(run_folder, "write_atomically", die_after_each_new_write)
    for _ in range(20):
        try:
            train(data, tmp_path / "broken", resume=True, **options)
            break
        except Killed:
            continue
    assert {path.name for path, _ in written} == {
        "run.json",
        *(f"{n}.safetensors" for n in ("checkpoint", "best", "model")),
    }
    for file in (tmp_path / "whole").rglob("*.safetensors"):
        twin = tmp_path / "broken" / file.relative_to(tmp_path / "whole")
        assert same_weights(branchify.load(file), branchify.load(twin))
    assert len((tmp_path / "broken/metrics.csv").read_text().splitlines()) == 3


def test_a_run_keeps_its_settings_when_the_defaults_change(data, tmp_path, monkeypatch):
    branchify.train(FACTORY, data, tmp_path, epochs=1, n=1)
    before = (tmp_path / "run.json").read_text()
    monkeypatch.setitem(recipe.PRESETS, "cifar", replace(recipe.PRESETS["cifar"], weight_decay=0.5))
    branchify.train(FACTORY, data, tmp_path, epochs=1, n=1, resume=True)
    assert (tmp_path / "run.json").read_text() == before
    with pytest.raises(BranchifyError, match="recipe was 'cifar'"):
        branchify.train(FACTORY, data, tmp_path, epochs=1, n=1, resume=True, recipe="finetune")


@pytest.mark.parametrize("flag", ["resume", "overwrite"])
def test_a_folder_in_use_is_refused(flag, data, tmp_path):
    train(data, tmp_path, epochs=0, n=1)
    before = files_in(tmp_path)
    held_by_another = run_folder.RunFolder(tmp_path).claimed(resume=True, overwrite=False)
    with held_by_another, pytest.raises(BranchifyError, match="Another process is training"):
        train(data, tmp_path, epochs=0, n=1, **{flag: True})
    assert files_in(tmp_path) == before


def test_a_run_that_finishes_while_another_prepares_is_kept(data, tmp_path, monkeypatch):
    def rival_comes_first(*_, **__):
        train(data, tmp_path, tiny_net(), epochs=0, n=1)
        return tiny_net()

    monkeypatch.setattr("branchify.workflows.train.setup.start.build_for_training", rival_comes_first)
    with pytest.raises(BranchifyError, match="holds a run already"):
        train(data, tmp_path, epochs=0, n=2)
    assert len(branchify.load(tmp_path / "model.safetensors").branches) == 1


@on_a_cpu
def test_snapshots_survive_a_kill_and_end_with_the_final_model(data, tmp_path, monkeypatch):
    options = {"epochs": 4, "n": 2, "snapshots": 3, "snapshot_mid": True}
    final = train(data, tmp_path / "whole", **options).model
    write = run_folder.RunFolder.write_checkpoint

    def die_in_epoch_3(folder, model, checkpoint):
        if len(checkpoint.history) == 3:
            raise Killed
        write(folder, model, checkpoint)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(run_folder.RunFolder, "write_checkpoint", die_in_epoch_3)
        train(data, tmp_path / "broken", **options)
    train(data, tmp_path / "broken", resume=True, **options)
    whole, broken = (stacking.stack(final, tmp_path / run) for run in ("whole", "broken"))
    assert len(whole.members) == 6 and same_weights(whole, broken) and same_weights(whole.members[-1], final)
    assert stacking.recorded_losses(tmp_path / "whole") == stacking.recorded_losses(tmp_path / "broken")


def test_an_earlier_run_is_replaced_only_when_asked(data, tmp_path):
    train(data, tmp_path, epochs=1, compare=True)
    (tmp_path / "notes.txt").write_text("mine")
    before = files_in(tmp_path)
    for options, message in [
        ({}, "holds a run already"),
        ({"resume": True, "epochs": 2}, "epochs was 1"),
        ({"resume": True, "epochs": 1, "model": small_net(classes=3)}, "architecture was"),
        ({"resume": True, "epochs": 1, "precision": "bf16-mixed"}, "precision was"),
        ({"overwrite": True, "teacher": tiny_net(10)}, "teacher has 10 outputs"),
        ({"overwrite": True, "split": "nowhere"}, "cannot start at"),
    ]:
        with pytest.raises(BranchifyError, match=message):
            train(data, tmp_path, **options)
        assert files_in(tmp_path) == before
    train(data, tmp_path, epochs=2, overwrite=True)
    assert json.loads((tmp_path / "run.json").read_text())["epochs"] == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert files_in(tmp_path / "plain") == {}


def test_a_failed_overwrite_leaves_the_run_and_an_interrupted_one_resumes(data, tmp_path, monkeypatch):
    train(data, tmp_path, epochs=1, n=1)
    before = files_in(tmp_path)
    with pytest.raises(BranchifyError, match="not finite"):
        train(data, tmp_path, epochs=1, n=1, batch_size=2, lr=1e6, weight_decay=1, overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(run_folder.RunFolder, "finish", Mock(side_effect=Killed))
        train(data, tmp_path, epochs=1, n=2, overwrite=True)
    assert files_in(tmp_path).items() >= before.items()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(run_folder.RunFolder, "_move_in", Mock(side_effect=Killed))
        train(data, tmp_path, epochs=1, n=2, resume=True)
    result = train(data, tmp_path, epochs=1, n=2, resume=True)
    assert len(result.model.branches) == 2 and same_weights(branchify.load(tmp_path), result.model)
    assert files_in(tmp_path).keys() == before.keys()


def test_overwriting_deletes_only_what_the_run_wrote(data, tmp_path):
    train(data, tmp_path, epochs=1, n=1, snapshots=1)
    (own,) = (tmp_path / "snapshots").iterdir()
    added = [tmp_path / "snapshots/step-mine.safetensors", tmp_path / "stack.safetensors"]
    for file in added:
        save_file(tiny_net().state_dict(), file)
    train(data, tmp_path, epochs=0, n=1, overwrite=True)
    assert all(file.exists() for file in added) and not own.exists()


def test_a_finished_run_is_small_and_resuming_it_changes_nothing(data, tmp_path):
    options = {"epochs": 2, "n": 2, "recipe": "adamw"}
    first, before = train(data, tmp_path, **options), files_in(tmp_path)
    assert sum(map(len, before.values())) < 2.2 * len(before[tmp_path / "model.safetensors"])
    again = train(data, tmp_path, resume=True, **options)
    assert files_in(tmp_path) == before and again.best_epoch == first.best_epoch
    assert again.evaluation.scores() == pytest.approx(first.evaluation.scores(), abs=1e-4)


def test_metrics_that_cannot_be_written_do_not_end_the_run(data, tmp_path):
    train(data, tmp_path, epochs=0, n=1)
    (tmp_path / "metrics.csv").mkdir()
    with pytest.warns(UserWarning, match="out of date"):
        train(data, tmp_path, epochs=2, n=1, overwrite=True)
    (tmp_path / "metrics.csv").rmdir()
    train(data, tmp_path, epochs=2, n=1, resume=True)
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 3


def test_a_folder_that_is_no_run_is_left_alone(data, tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(BranchifyError, match="is not a run"):
        train(data, tmp_path, overwrite=True)


@on_a_cpu
def test_a_loss_that_is_not_finite_stops_with_the_last_good_checkpoint(data, tmp_path, monkeypatch):
    run_epoch = Trainer._train_epoch

    def explode_in_the_third(self, epoch, progress):
        self.loop.base_rates = [1e30 if epoch == 2 else rate for rate in self.loop.base_rates]
        return run_epoch(self, epoch, progress)

    monkeypatch.setattr(Trainer, "_train_epoch", explode_in_the_third)
    with pytest.raises(BranchifyError, match=r"not finite in epoch 3.*keeps epoch 2"):
        train(data, tmp_path, epochs=5)
    history = run_folder.RunFolder(tmp_path).read_checkpoint().history
    assert len(history) == 2
    kept = branchify.evaluate(tmp_path / "checkpoint.safetensors", data)
    assert kept.to_dict()["nll"] == pytest.approx(history[-1]["nll"], rel=1e-4)
    with pytest.raises(BranchifyError, match="has not finished"):
        branchify.evaluate(tmp_path, data)


@on_a_cpu
def test_an_unfinished_run_of_format_1_evaluates_and_resumes(tmp_path, request):
    fixture = shutil.copytree(request.config.rootpath / FORMAT_1_RUN, tmp_path / "fixture")
    run, data = fixture / "run", fixture / "data"
    (first,) = csv.DictReader((run / "metrics.csv").read_text().splitlines())
    scores = branchify.evaluate(run / "checkpoint.safetensors", data).to_dict()
    assert scores["nll"] == pytest.approx(float(first["nll"]), abs=1e-4)
    train(data, run, small_net(classes=3, widths=(6, 12, 12)), groups=(1, 2), epochs=2, resume=True)
    kept, added = csv.DictReader((run / "metrics.csv").read_text().splitlines())
    assert kept == first and added["epoch"] == "2"
