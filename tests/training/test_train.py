import copy
import csv
import json
import math
import sys

import pytest
import scipy
import timm
import torch
from PIL import Image
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.utils._python_dispatch import TorchDispatchMode

import branchify
from branchify import BranchifyError, Evaluation, TrainingResult
from branchify.data import images
from branchify.loop import TrainingLoop
from branchify.workflows.train.recipe import PRESETS, fitted_to_run, with_low_rate
from tests.support import Apply, same_weights
from tests.training.support import FACTORY, make_folder, on_a_cpu, tiny_net, train


@on_a_cpu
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


@on_a_cpu
def test_steps_are_those_of_a_loop_written_by_hand(data, tmp_path, monkeypatch):
    seen = []

    def keep(_, pixels, labels):
        seen.append((pixels / 255, labels))
        return seen[-1]

    monkeypatch.setattr("branchify.data.augment.Augment.__call__", keep)
    source = tiny_net()
    trained = train(data, tmp_path, source, recipe="cifar", epochs=2, warmup=0.5, label_smoothing=0.1).model
    model = branchify.transform(source, input_size=(3, 16, 16), seed=0)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, nesterov=True, weight_decay=5e-4)
    # Four steps of warm-up, then the paper's linear fall from the middle to nine tenths.
    shares = [0.25, 0.5, 0.75, 1, 1, 1 - 0.99 * 0.3125, 1 - 0.99 * 0.625, 1 - 0.99 * 0.9375]
    for (x, y), share in zip(seen, shares, strict=True):
        optimizer.param_groups[0]["lr"] = 0.02 * share
        optimizer.zero_grad()
        branchify.SelfDistillationLoss(label_smoothing=0.1)(model(x, members=True), y).backward()
        optimizer.step()
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=2e-4, rtol=1e-3)


@on_a_cpu
def test_images_from_disk_train_as_those_in_memory(data, tmp_path, monkeypatch):
    in_memory = train(data, tmp_path / "a", epochs=1, n=1).model
    monkeypatch.setattr(images, "MEMORY_LIMIT", 0)
    monkeypatch.setattr(images, "_FILES_FOR_A_WORKER", 40)
    assert same_weights(train(data, tmp_path / "b", epochs=1, n=1).model, in_memory)
    assert not same_weights(train(data, tmp_path / "c", epochs=1, n=1, seed=1).model, in_memory)


def test_evaluating_an_unsplit_training_folder_leaves_out_what_was_trained_on(tmp_path):
    result = train(make_folder(tmp_path / "data", images=20), tmp_path / "run", epochs=0, n=1)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert branchify.evaluate(tmp_path / "run", moved).names == result.evaluation.names
    assert len(branchify.evaluate(tmp_path / "run", make_folder(tmp_path / "new", 20, seed=5)).names) == 60
    with pytest.raises(BranchifyError, match="does not know the class 'rde'"):
        branchify.evaluate(tmp_path / "run", make_folder(tmp_path / "typo/val", 1, {"rde": (0, 0, 0)}).parent)


def test_own_module_that_cannot_take_channels_last_is_trained_and_left_untouched(data, tmp_path):
    source = nn.Sequential(*tiny_net()[:4], Apply(lambda _, x: x.view(-1, 48 * 16)), nn.Linear(48 * 16, 3))
    before = [parameter.clone() for parameter in source.parameters()]
    generator = torch.get_rng_state()
    train(data, tmp_path, source, epochs=1, n=2, teacher=source, precision="bf16-mixed")
    assert all(map(torch.equal, before, source.parameters()))
    assert torch.equal(generator, torch.get_rng_state())
    assert len(branchify.evaluate(tmp_path, data).labels) == 21


def test_a_trunk_rate_of_zero_keeps_the_trunk(data, tmp_path):
    source = tiny_net()
    model = train(data, tmp_path, source, epochs=1, n=1, trunk_lr_factor=0).model
    assert torch.equal(model.trunk.stage1[0].weight, source.stage1[0].weight)


@pytest.mark.parametrize(
    ("options", "alpha"), [({}, 0), ({"alpha_ramp": 0.5}, 1), ({"teacher": tiny_net()}, 1)]
)
def test_fine_tuning_distils_only_if_asked(data, tmp_path, options, alpha):
    train(data, tmp_path, tiny_net(), pretrained=True, epochs=0, n=1, **options)
    assert json.loads((tmp_path / "run.json").read_text())["alpha"] == alpha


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
        ({"epochs": -1}, "epochs must be"),
        ({"patience": 0}, "patience must be"),
        ({"patience": 2, "snapshots": 2}, "one of patience= and snapshots="),
        ({"key": "model"}, "as checkpoint="),
        ({"workers": -1}, "workers must be"),
        ({"crop_mode": "fill"}, "crop_mode must be"),
        ({"model": None}, "Give a model"),
        ({"mean": (0.5, 0.5)}, "one for each of the 3 channels"),
        ({"std": (0,)}, "above 0"),
        ({"balance": "even"}, "balance must be"),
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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("precision", ["auto", "16-mixed"])
def test_mixed_precision_on_a_gpu(precision, data, tmp_path):
    assert train(data, tmp_path, epochs=10, precision=precision).evaluation.to_dict()["accuracy"] == 1
    assert branchify.evaluate(tmp_path, data).to_dict()["accuracy"] == 1


def test_a_short_run_with_default_settings_learns_an_easy_folder(data, tmp_path, capsys):
    result = branchify.train(FACTORY, data, tmp_path, epochs=4, compare=True)
    assert result.evaluation.scores()["accuracy"] == result.plain_evaluation.scores()["accuracy"] == 1
    first, *_ = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    assert float(first["loss"]) < 1.2 * 3 * math.log(3)  # three branches that guess
    titles = [line.split()[0] for line in capsys.readouterr().err.splitlines() if " epoch " in line]
    assert titles == ["ensemble"] * 4 + ["plain"] * 4


@pytest.mark.parametrize(
    ("images", "changes", "expected"),
    [
        (50_000, {}, (128, 0.1, 0.025, 5e-4)),
        (3200, {}, (128, 0.1, 0.025, 1e-3)),
        (300, {"epochs": 5}, (16, 0.013, 0.3, 5e-3)),
        (50_000, {"epochs": 1}, (128, 0.062, 0.128, 5e-3)),
        (300, {"epochs": 5, "batch_size": 100, "lr": 0.5, "warmup": 0, "weight_decay": 0}, (100, 0.5, 0, 0)),
    ],
)
def test_the_default_recipe_suits_the_run_and_keeps_what_was_given(images, changes, expected):
    recipe = fitted_to_run(PRESETS["cifar"], changes, images, processes=1)
    assert (recipe.batch_size, recipe.lr, recipe.warmup, recipe.weight_decay) == expected


@pytest.mark.parametrize(
    ("epochs", "changes", "rate"),
    [(4, {}, 4e-5), (100, {}, 1e-4), (101, {}, None), (4, {"lr": 1e-4}, 1e-4), (4, {"lr": 2e-4}, None)],
)
def test_the_rate_is_low_only_for_few_steps_and_unless_a_higher_one_is_given(epochs, changes, rate):
    recipe = with_low_rate(PRESETS["finetune"].with_changes({"epochs": epochs}), changes, images=50)
    assert (recipe and recipe.lr) == rate


@pytest.mark.parametrize(
    ("classes", "options", "is_frozen"), [(10, {}, True), (3, {}, False), (10, {"recipe": "finetune"}, False)]
)
def test_a_short_fine_tune_keeps_the_statistics_of_a_start_that_answers_well(
    classes, options, is_frozen, data, tmp_path
):
    source = tiny_net(classes)  # with other classes, it gets a last layer that is fitted
    stage = branchify.train(
        source, data, tmp_path, pretrained=True, epochs=2, n=1, **options
    ).model.trunk.stage1
    assert not torch.equal(stage[0].weight, source.stage1[0].weight)
    assert torch.equal(stage[1].running_mean, source.stage1[1].running_mean) == is_frozen
    assert json.loads((tmp_path / "run.json").read_text())["lr"] == (4.9e-5 if is_frozen else 1e-3)
    branchify.train(source, data, tmp_path, pretrained=True, epochs=2, n=1, resume=True, **options)


def test_a_short_fine_tune_without_batch_norm_takes_the_low_rate_too(data, tmp_path):
    source = fuse(tiny_net(10).eval())
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in source.modules())
    branchify.train(source, data, tmp_path, pretrained=True, epochs=2, n=1)
    settings = json.loads((tmp_path / "run.json").read_text())
    assert (settings["lr"], settings["frozen_norms"]) == (4.9e-5, False)


def test_the_starts_score_comes_first_and_names_stay_text(tmp_path, capsys):
    data = make_folder(tmp_path / "data", 8, {"\x1b[2J": (0, 0, 200), "red": (200, 0, 0)})
    start = train(data, tmp_path / "start", epochs=0, n=2).evaluation.scores()
    capsys.readouterr()
    train(data, tmp_path / "run", epochs=1, n=2)
    *_, before, after = (said := capsys.readouterr().err).splitlines()
    assert "at the start" in before and before.endswith(f"nll {start['nll']:.4f}") and "epoch 1/1" in after
    assert "\x1b" not in said and "\\x1b[2J" in said


def test_slow_norms_keep_up_with_a_short_run(data, tmp_path):
    slow = copy.deepcopy(usual := tiny_net())
    for norm in (layer for layer in slow.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.momentum = 0.001
    first, second = (
        train(data, tmp_path / name, model, epochs=1, n=1).evaluation.logits
        for name, model in {"slow": slow, "usual": usual}.items()
    )
    torch.testing.assert_close(first, second, atol=0.02, rtol=0.02)


def test_a_run_inside_its_data_is_no_class(tmp_path):
    data = make_folder(tmp_path, images=3)
    train(data, data / "runs/first", epochs=0, n=1)
    Image.new("RGB", (16, 16)).save(data / "runs/first/plot.png")
    assert train(data, data / "runs/second", epochs=0, n=1).model.class_names == ["blue", "green", "red"]


def test_a_step_reads_no_value_back_from_the_device(data, tmp_path, monkeypatch):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    def watched(loop, *arguments, step=TrainingLoop.step):
        assert torch.backends.cudnn.benchmark
        with Reads():
            return step(loop, *arguments)

    operators = set()
    monkeypatch.setattr(TrainingLoop, "step", watched)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    train(data, tmp_path, epochs=1, batch_size=24, balance="weights", head="linear", snapshots=1)
    assert "convolution_backward" in operators
    assert not operators & {"_local_scalar_dense", "nonzero", "is_nonzero", "equal"}
    assert not torch.backends.cudnn.benchmark
