import csv
import json
import shutil
import sys

import pytest
import scipy
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

import branchify
from benchmarks import record, table1
from branchify import BranchifyError, Evaluation, TrainingResult, stacking
from branchify.data import images
from branchify.models.spec import build_for_training
from branchify.training import run_folder
from branchify.training.loop import Trainer
from tests.support import Apply, same_weights, small_net
from tests.training.support import FACTORY, make_folder, tiny_net, train

FORMAT_1_RUN = "tests/training/fixtures/format1_run"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_learns_and_the_saved_model_stands_alone(data, tmp_path):
    result = train(data, tmp_path, epochs=8)
    assert result.evaluation.to_dict()["accuracy"] == 1
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [row["epoch"] for row in rows] == list("12345678")
    assert float(rows[-1]["loss"]) < float(rows[0]["loss"]) / 2

    model = branchify.load(tmp_path / "model.safetensors")
    image = timm.data.create_transform(**model.preprocessing)(Image.open(data / "val/red/6.png"))
    logits = model(image[None])[0]
    assert model.class_names[logits.argmax()] == "red"
    torch.testing.assert_close(logits, result.evaluation.logits[-1])
    torch.testing.assert_close(
        branchify.evaluate(tmp_path, data).member_logits, result.evaluation.member_logits
    )


def test_steps_are_those_of_a_loop_written_by_hand(data, tmp_path, monkeypatch):
    seen = []

    def keep(_, pixels, labels):
        seen.append((pixels / 255, labels))
        return seen[-1]

    monkeypatch.setattr("branchify.data.augment.Augment.__call__", keep)
    source = tiny_net()
    trained = train(data, tmp_path, source, epochs=2, label_smoothing=0.1).model
    model = branchify.transform(source, input_size=(3, 16, 16), seed=0)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, nesterov=True, weight_decay=5e-4)
    scheduler = branchify.schedules.cifar(optimizer, len(seen))
    for x, y in seen:
        optimizer.zero_grad()
        branchify.SelfDistillationLoss(label_smoothing=0.1)(model(x, members=True), y).backward()
        optimizer.step()
        scheduler.step()
    assert len(seen) == 8
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=2e-3, rtol=1e-2)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("recipe", ["cifar", "finetune"])
def test_a_kill_at_any_write_resumes_to_the_same_weights(recipe, data, tmp_path, monkeypatch):
    options = {"epochs": 2, "recipe": recipe, "mix": "both", "compare": True}
    train(data, tmp_path / "whole", **options)
    write, allowed, kills = run_folder.write_atomically, [0], 0

    def write_then_die(path, content):
        write(path, content)
        if path.name != "metrics.csv" or not allowed.pop():
            raise Killed

    monkeypatch.setattr(run_folder, "write_atomically", write_then_die)
    while True:
        # Each start may rewrite the metrics of the epochs that are done.
        allowed[:] = [1, 1]
        try:
            train(data, tmp_path / "broken", resume=True, **options)
            break
        except Killed:
            kills += 1
    assert kills == 6
    for name in ("model.safetensors", "plain/model.safetensors"):
        assert same_weights(*(branchify.load(tmp_path / run / name) for run in ("whole", "broken")))
    assert len((tmp_path / "broken/metrics.csv").read_text().splitlines()) == 3


def test_snapshots_survive_a_kill_and_end_with_the_final_model(data, tmp_path, monkeypatch):
    options = {"epochs": 4, "snapshots": 3, "snapshot_mid": True}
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


def test_images_from_disk_train_as_those_in_memory(data, tmp_path, monkeypatch):
    in_memory = train(data, tmp_path / "a", epochs=1).model
    monkeypatch.setattr(images, "MEMORY_LIMIT", 0)
    monkeypatch.setattr(images, "_FILES_FOR_A_WORKER", 40)
    assert same_weights(train(data, tmp_path / "b", epochs=1).model, in_memory)
    assert not same_weights(train(data, tmp_path / "c", epochs=1, seed=1).model, in_memory)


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


def test_a_folder_that_is_no_run_is_left_alone(data, tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(BranchifyError, match="is not a run"):
        train(data, tmp_path, overwrite=True)


def test_a_loss_that_is_not_finite_stops_with_the_last_good_checkpoint(data, tmp_path, monkeypatch):
    run_epoch = Trainer._train_epoch

    def explode_in_the_third(self, epoch, progress):
        self.base_rates = [1e30 if epoch == 2 else rate for rate in self.base_rates]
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


def test_evaluating_an_unsplit_training_folder_leaves_out_what_was_trained_on(tmp_path):
    result = train(make_folder(tmp_path / "data", images=20), tmp_path / "run", epochs=1)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert branchify.evaluate(tmp_path / "run", moved).names == result.evaluation.names
    with pytest.warns(UserWarning, match="all are scored"):
        assert (
            len(branchify.evaluate(tmp_path / "run", make_folder(tmp_path / "new", 20, seed=5)).names) == 60
        )
    with pytest.raises(BranchifyError, match="does not know the class 'rde'"):
        branchify.evaluate(tmp_path / "run", make_folder(tmp_path / "typo/val", 1, {"rde": (0, 0, 0)}).parent)


def test_own_module_that_cannot_take_channels_last_is_trained_and_left_untouched(data, tmp_path):
    source = nn.Sequential(*tiny_net()[:4], Apply(lambda _, x: x.view(-1, 48 * 16)), nn.Linear(48 * 16, 3))
    before = [parameter.clone() for parameter in source.parameters()]
    generator = torch.get_rng_state()
    train(data, tmp_path, source, epochs=1, teacher=source, precision="bf16-mixed")
    assert all(map(torch.equal, before, source.parameters()))
    assert torch.equal(generator, torch.get_rng_state())
    assert len(branchify.evaluate(tmp_path, data).labels) == 21


def test_a_trunk_rate_of_zero_keeps_the_trunk(data, tmp_path):
    source = tiny_net()
    model = train(data, tmp_path, source, epochs=1, trunk_lr_factor=0).model
    assert torch.equal(model.trunk.stage1[0].weight, source.stage1[0].weight)


@pytest.mark.parametrize(
    ("options", "split", "alpha"),
    [
        ({}, "layer4", 0),
        ({"init": "fresh", "alpha_ramp": 0.5}, "layer3", 1),
        ({"split": "layer2", "teacher": tiny_net()}, "layer2", 1),
    ],
)
def test_fine_tuning_branches_the_last_stage_and_distils_only_if_asked(data, tmp_path, options, split, alpha):
    source = timm.create_model("resnet10t", num_classes=3, channels=(24, 48, 96, 192))
    result = train(data, tmp_path, source, pretrained=True, epochs=1, input_size=(3, 16, 16), **options)
    assert result.model.plan.split == split
    assert json.loads((tmp_path / "run.json").read_text())["alpha"] == alpha


def test_pretrained_torchvision_model_gets_a_new_classifier(monkeypatch):
    weights = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: weights)
    model = build_for_training("torchvision:squeezenet1_1", 3, None, pretrained=True)
    assert torch.equal(model.features[0].weight, weights["features.0.weight"])
    assert model(torch.zeros(1, 3, 32, 32)).shape == (1, 3)


@pytest.mark.parametrize(
    ("won", "lost", "words"),
    [
        (30, 10, "helped accuracy: +2.0"),
        (10, 30, "hurt accuracy: -2.0"),
        (25, 15, "no clear difference"),
        (5, 0, "no clear difference"),
    ],
)
def test_verdict_weighs_the_gain_against_chance(won, lost, words):
    def evaluation(wrong):
        logits = torch.tensor([1.0, 0]).repeat(1, 1000, 1)
        logits[0, wrong, 1] = 2
        return Evaluation("val", ("a", "b"), (), torch.zeros(1000).long(), logits)

    verdict = TrainingResult(None, evaluation(slice(lost)), evaluation(slice(-won, None)), True).verdict
    assert words in verdict
    assert f"p = {scipy.stats.binomtest(won, won + lost).pvalue:.2g}" in verdict


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be"),
        ({"epochs": 10**9}, "epochs must be"),
        ({"lr": -1}, "lr must be"),
        ({"recipe": "fast"}, "recipe must be"),
        ({"input_size": (4, 16, 16)}, "1 or 3 channels"),
        ({"model": tiny_net(10)}, "10 outputs, and the data 3 classes"),
        ({"model": "paper:resnet18", "pretrained": True}, "no pretrained weights"),
    ],
)
def test_bad_input_leaves_no_run(options, message, data, tmp_path):
    with pytest.raises(BranchifyError, match=message):
        train(data, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_without_the_extra_the_error_says_how_to_install_it(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning.fabric", None)
    with pytest.raises(BranchifyError, match=r'pip install "\.\[train\]"'):
        train(data, tmp_path)


def test_an_unfinished_run_of_format_1_evaluates_and_resumes(tmp_path, request):
    fixture = shutil.copytree(request.config.rootpath / FORMAT_1_RUN, tmp_path / "fixture")
    run, data = fixture / "run", fixture / "data"
    (first,) = csv.DictReader((run / "metrics.csv").read_text().splitlines())
    scores = branchify.evaluate(run / "checkpoint.safetensors", data).to_dict()
    assert scores["nll"] == pytest.approx(float(first["nll"]), abs=1e-4)
    train(data, run, small_net(classes=3, widths=(6, 12, 12)), groups=(1, 2), epochs=2, resume=True)
    kept, added = csv.DictReader((run / "metrics.csv").read_text().splitlines())
    assert kept == first and added["epoch"] == "2"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("precision", ["auto", "16-mixed"])
def test_mixed_precision_on_a_gpu(precision, data, tmp_path):
    assert train(data, tmp_path, epochs=10, precision=precision).evaluation.to_dict()["accuracy"] == 1
    assert branchify.evaluate(tmp_path, data).to_dict()["accuracy"] == 1


def test_table_1_at_toy_size(data, tmp_path):
    table1.main(tmp_path, str(data), epochs=2, model=FACTORY, out=tmp_path / "table.json")
    rows = {row["arm"]: row for row in record.read(tmp_path / "table.json")}
    singles = [branchify.evaluate(tmp_path / f"single-{seed}", data).to_dict()["nll"] for seed in range(3)]
    assert rows["single"]["nll"] == pytest.approx(singles[0], rel=1e-4)
    # The NLL is convex in the logits.
    assert rows["deep ensemble"]["nll"] < sum(singles) / 3
    assert branchify.load(tmp_path / "branched/model.safetensors").plan.groups == (1, 2, 3)
