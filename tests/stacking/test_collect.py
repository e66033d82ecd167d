import json
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import branchify
from benchmarks import record, snapshots
from branchify import BranchifyError, stacking
from branchify.stacking.collect import cyclic_factor
from branchify.stacking.lightning import SnapshotCallback
from tests.stacking.support import batches, net, value_of
from tests.training.support import make_folder

FIXTURES = Path(__file__).parent / "fixtures"


def run_steps(model, collector, steps):
    """After a step, the weights hold its number, and so does its loss."""
    for step in steps:
        model.load_state_dict(net(step).state_dict())
        collector.step(torch.tensor(float(step)))


def steps_in(folder):
    return list(map(value_of, stacking.stack(net(), folder).members))


def test_the_rate_is_lowest_at_the_end_of_each_cycle():
    optimizer, rates = torch.optim.SGD(net().parameters(), 2.0), []
    scheduler = stacking.cyclic(optimizer, 20)
    for _ in range(41):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert [rates[step] for step in (0, 2, 11, 20, 22, 40)] == pytest.approx([0.02, 2, 1.01, 0.02, 2, 0.02])
    assert rates == pytest.approx([2 * cyclic_factor(step, 20) for step in range(41)])


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [20, 40]),
        ({"mid": True}, [11, 20, 31, 40]),
        ({"offset": 3}, [23, 43]),
        ({"offset": -3}, [17, 37]),
    ],
)
def test_snapshots_are_taken_where_asked_with_the_recent_loss(options, steps, tmp_path):
    model = net()
    run_steps(model, stacking.Collector(model, tmp_path, 20, **options), range(1, 46))
    assert steps_in(tmp_path) == steps
    assert stacking.recorded_losses(tmp_path) == [step - 0.5 for step in steps]


@pytest.mark.parametrize("stop", [10, 18, 19, 20, 39])
def test_a_window_keeps_its_best_step_across_a_resume(stop, tmp_path):
    model, asked = net().train(), []

    def validate():
        asked.append((value_of(model), model.training))
        return min(abs(value_of(model) - best) for best in (19, 42))

    first = stacking.Collector(model, tmp_path, 20, window=2, validate=validate)
    run_steps(model, first, range(1, stop + 1))
    second = stacking.Collector(model, tmp_path, 20, window=2, validate=validate)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    run_steps(model, second, range(stop + 1, 46))
    assert (steps_in(tmp_path), stacking.recorded_losses(tmp_path)) == ([19, 42], [18.5, 41.5])
    assert asked == [(step, False) for step in (*range(18, 23), *range(38, 43))] and model.training


def test_an_earlier_runs_snapshots_are_not_overwritten(tmp_path):
    model = net()
    run_steps(model, stacking.Collector(model, tmp_path, 2), [1, 2])
    with pytest.raises(BranchifyError, match="holds snapshots already"):
        run_steps(model, stacking.Collector(model, tmp_path, 2), [7, 8])
    assert steps_in(tmp_path) == [2]


@pytest.mark.parametrize(("options", "message"), [({"window": 1}, "validate"), ({"offset": 10}, "-9 to 9")])
def test_impossible_positions_are_refused(options, message, tmp_path):
    with pytest.raises(BranchifyError, match=message):
        stacking.Collector(net(), tmp_path, 20, **options)


def test_files_of_format_1_open():
    snapshot, stack = FIXTURES / "format1_snapshot.safetensors", FIXTURES / "format1_stack.safetensors"
    assert (steps_in(snapshot), stacking.recorded_losses(snapshot)) == ([20], [19.5])
    loaded = branchify.load(stack)
    assert (list(map(value_of, loaded.members)), loaded.weights.tolist()) == ([1, 2], [0.25, 0.75])
    assert loaded(torch.ones(1, 4)).exp()[0].tolist() == pytest.approx([1 / 3] * 3, abs=1e-5)


class Lit(lightning.LightningModule):
    def __init__(self, out, options):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.criterion, self.losses = net().train(), nn.CrossEntropyLoss(torch.ones(3)), []

    def training_step(self, batch, _):
        loss = self.criterion(self.net(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [{"scheduler": stacking.cyclic(optimizer, 2), "interval": "step"}]


@pytest.mark.filterwarnings("ignore")
def test_lightnings_own_checkpoints_agree_with_the_callbacks_across_a_resume(tmp_path):
    losses = []
    for epochs, resume in ((1, None), (3, tmp_path / "ckpt/last.ckpt")):
        module = Lit(tmp_path, {"device": torch.device("cpu")})
        saver = ModelCheckpoint(tmp_path / "ckpt", save_top_k=-1, save_last=True)
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            callbacks=[SnapshotCallback(tmp_path / "ours", 2), saver],
            logger=False,
            enable_progress_bar=False,
        ).fit(module, DataLoader(batches(), batch_size=None), ckpt_path=resume, weights_only=False)
        losses += module.losses
    ours, theirs = (stacking.stack(net(), tmp_path / name) for name in ("ours", "ckpt"))
    assert len(ours.members) == 3
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    expected = [(losses[end - 2] + losses[end - 1]) / 2 for end in (4, 8, 12)]
    assert stacking.recorded_losses(tmp_path / "ours") == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore")
def test_a_cyclic_rate_that_lightning_steps_by_the_epoch_is_refused(tmp_path):
    module = Lit(tmp_path, {})
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    module.configure_optimizers = lambda: ([optimizer], [stacking.cyclic(optimizer, 2)])
    trainer = lightning.Trainer(
        callbacks=[SnapshotCallback(tmp_path, 2)], max_epochs=1, default_root_dir=tmp_path
    )
    with pytest.raises(BranchifyError, match="once an epoch"):
        trainer.fit(module, DataLoader(batches(), batch_size=None))


def test_one_overflowed_loss_is_left_out_of_the_record(tmp_path):
    collector = stacking.Collector(net(), tmp_path, 30)
    for loss in [9] * 27 + [1, float("inf"), 2]:
        collector.step(loss)
    assert stacking.recorded_losses(tmp_path) == [1.5]


@pytest.mark.zoo
def test_the_snapshot_benchmark_at_toy_size(tmp_path, monkeypatch):
    for seed, split in enumerate(("train", "test")):
        make_folder(tmp_path / split, 8, seed=seed)
    monkeypatch.setattr(snapshots, "SMALL", snapshots.Size(16, 8, 2, 21, batch_size=4, independent=1))
    snapshots.main("colours", str(tmp_path), seeds=1, out=tmp_path / "rows.json")
    rows = {row["arm"]: row for row in record.read(tmp_path / "rows.json")}
    assert [rows[f"{position}, equal"]["cost"] for position in snapshots.POSITIONS] == [2, 4, 1]
    assert rows["min, by size"]["accuracy_by_tau"]["1"][0] == rows["min, last"]["accuracy"]


def test_a_damaged_snapshot_is_reported(tmp_path):
    model = net()
    run_steps(model, stacking.Collector(model, tmp_path, 2), [1, 2])
    (file,) = tmp_path.glob("*.safetensors")
    content = bytearray(file.read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)
    with pytest.raises(BranchifyError, match=f"{file.name} does not match its checksum"):
        stacking.stack(net(), tmp_path)
