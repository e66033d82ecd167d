import json
import shutil

import pytest
import timm
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import branchify
from branchify.cli import main
from branchify.core.info import ModelInfo
from branchify.stacking import distilling
from tests.stacking.support import write
from tests.training.support import FACTORY, make_folder, make_masks, tiny_net, tiny_unet

pytestmark = pytest.mark.filterwarnings("ignore:.*far apart")


HALVES = "--input-size 3,16,16 --mean 0.5 --std 0.5"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("stack")
    for seed, split in enumerate(("train", "val", "test")):
        make_folder(root / "data" / split, 12, seed=seed)
    flags = f"--data {root}/data --out {root}/run --epochs 6 --batch-size 12 --lr 0.02 --snapshots 3"
    flags += " --n 2 --validate-every 6"
    with pytest.raises(SystemExit):
        main(["train", FACTORY, *flags.split()])
    losses = iter([1, 2, 4])
    write(root / "own", [tiny_net() for _ in range(3)], lambda state: {"model": state, "loss": next(losses)})
    return root


def test_training_with_snapshots_leaves_a_stacked_model(folder):
    assert len(list((folder / "run/snapshots").iterdir())) == 3
    assert branchify.evaluate(folder / "run/stack.safetensors", folder / "data").to_dict()["accuracy"] == 1


@pytest.mark.parametrize("pick", ["stack-likelihood", "average-equal-refreshed"])
def test_the_run_alone_is_enough_and_evaluate_confirms_the_table(pick, command, folder, tmp_path):
    out = tmp_path / "stack.safetensors"
    status, text, _ = command("stack", folder / "run", "--pick", pick, "--out", out, "--json")
    (row,) = (row for row in json.loads(text)["candidates"] if row["name"] == pick)
    scores = json.loads(command("evaluate", out, "--data", folder / "data", "--json")[1])
    assert status == 0 and scores["nll"] == pytest.approx(row["nll"], abs=1e-5)


def test_without_data_the_recorded_losses_are_weighed_and_the_result_is_not_an_input(
    command, folder, tmp_path
):
    own = shutil.copytree(folder / "own", tmp_path / "own")
    for _ in range(2):
        status, text, _ = command(
            "stack", FACTORY, own, "--pick", "stack-inverse-loss", "--out", own / "stack.safetensors"
        )
        assert status == 0 and "Not scored" in text
        assert branchify.load(own / "stack.safetensors").weights.tolist() == pytest.approx(
            [4 / 7, 2 / 7, 1 / 7]
        )


def test_an_earlier_result_that_is_named_is_used_or_refused(command, folder, tmp_path):
    first, second = (tmp_path / f"{name}.safetensors" for name in ("average", "stack"))
    for pick, out in (("average-equal", first), ("stack-equal", second)):
        command("stack", FACTORY, folder / "own", "--pick", pick, "--out", out)
    used = json.loads(command("stack", FACTORY, first, folder / "own/epoch0.pt", "--json")[1])["checkpoints"]
    assert sorted(used) == sorted([str(first), str(folder / "own/epoch0.pt")])
    assert f"{second} is a stack" in command("stack", FACTORY, second, folder / "own/epoch0.pt")[2]


def test_a_library_model_takes_its_classes_from_the_files(command, folder, tmp_path):
    models = [timm.create_model("test_resnet", num_classes=3).eval() for _ in range(2)]
    out = tmp_path / "stack.safetensors"
    flags = f"--data {folder}/data --input-size 3,16,16 --pick stack-equal --out {out}"
    status, text, _ = command("stack", "test_resnet", *write(tmp_path, models), *flags.split())
    stack, x = branchify.load(out), torch.randn(2, 3, 16, 16)
    assert status == 0 and "best at 1x" in text and stack.class_names == ["blue", "green", "red"]
    torch.testing.assert_close(stack(x).exp(), sum(model(x).softmax(1) for model in models) / 2)


@pytest.mark.parametrize(
    ("flags", "branches"),
    [("{0}/run", 2), pytest.param("{1} {0}/own --n 2 " + HALVES, 2, marks=pytest.mark.zoo)],
)
def test_a_distilled_model_is_saved_and_evaluate_confirms_its_row(flags, branches, command, folder, tmp_path):
    out = tmp_path / "one.safetensors"
    words = f"{flags} --data {{0}}/data --distil 1 --unlabelled {{0}}/data/val --out {out} --json"
    status, text, _ = command("stack", *words.format(folder, FACTORY).split())
    row, model = json.loads(text)["candidates"][-1], branchify.load(out)
    assert (status, row["name"], row["cost"], len(model.branches)) == (0, "distilled", 1, branches)
    assert branchify.evaluate(out, folder / "data").scores()["nll"] == pytest.approx(row["nll"], abs=1e-4)


def test_two_architectures_are_stacked_and_teach_one_student(command, folder, tmp_path):
    def always(model, label):
        """It gives one class 90%."""
        model.get_classifier().weight.data.zero_()
        model.get_classifier().bias.data = torch.ones(3).index_fill(0, torch.tensor(label), 18).log()
        return model

    names = "test_convnext", "test_resnet"
    files = write(
        tmp_path, [always(timm.create_model(name, num_classes=3), i) for i, name in enumerate(names)]
    )
    out = tmp_path / "one.safetensors"
    flags = f"--also {names[0]} --distil 10 --data {folder}/data {HALVES} --input-size 3,32,32 --by nll"
    status, text, error = command("stack", names[1], *files, *flags.split(), "--out", out, "--json")
    assert status == 0, error
    nll = {row["name"]: row["nll"] for row in json.loads(text)["candidates"]}
    expected = -torch.tensor([[0.9, 0.05, 0.05], [0.475, 0.475, 0.05]]).log().mean(1)
    assert [nll["single"], nll["stack-equal"]] == pytest.approx(expected.tolist(), abs=1e-4)
    assert nll["distilled"] < nll["single"] - 0.05 and "average-equal" not in nll
    assert branchify.evaluate(out, folder / "data").scores()["nll"] == pytest.approx(
        nll["distilled"], abs=1e-4
    )


def test_a_student_that_is_worse_than_its_start_is_not_saved(command, folder, tmp_path, monkeypatch):
    def spoiling(student, *_):
        for parameter in student.parameters():
            parameter.data.normal_()

    monkeypatch.setattr(distilling, "teach", spoiling)
    status, text, _ = command(
        "stack", folder / "run", "--distil", 1, "--out", out := tmp_path / "one.safetensors"
    )
    assert status == 0 and "so it is its start" in text
    assert branchify.evaluate(out, folder / "data").scores()["accuracy"] == 1


def test_architectures_that_scale_pixels_differently_are_refused(command, folder, tmp_path):
    names = "resnet10t", "test_resnet"
    files = write(tmp_path, [timm.create_model(name, num_classes=3) for name in names])
    status, _, err = command(
        "stack", names[0], *files, "--also", names[1], "--distil", 1, "--data", folder / "data"
    )
    assert status == 2 and "different preprocessing" in err


def test_masks_are_stacked_and_evaluate_confirms_the_table(command, tmp_path):
    for seed, split in enumerate(("val", "test")):
        make_masks(tmp_path / "data" / split, 4, seed)
    files, out = write(tmp_path, [tiny_unet(), tiny_unet()]), tmp_path / "stack.safetensors"
    flags = f"--data {tmp_path}/data --input-size 3,16,16 --pick stack-equal --out {out} --json"
    row = json.loads(command("stack", "tests.training.support:tiny_unet", *files, *flags.split())[1])[
        "candidates"
    ][1]
    scores = branchify.evaluate(out, tmp_path / "data", model=tiny_unet()).scores()
    assert (row["nll"], row["dice"]) == pytest.approx((scores["nll"], scores["dice"]), abs=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("resnet18", "Give a MODEL, and then its checkpoints"),
        ("{0}/run --crop-pct 0", "--crop-pct must be"),
        ("test_resnet {0}/own", "another architecture"),
        ("{1} {0}/data", "has no checkpoints"),
        ("{1} {0}/own --pick stack-fitted", "needs validation images"),
        ("{1} {0}/own --distil 1", "--unlabelled"),
        ("{0}/own/epoch0.pt", "Give their MODEL"),
        ("{1} {0}/own --data {0}/data/train", "--split all"),
        ("{0}/missing.safetensors {0}/run", "does not exist"),
        ("{0}/run --n 2", "Add --distil"),
        ("{0}/run --distil 1 --n 2", "keep their branches"),
        ("{0}/run --pick nothing", "No candidate"),
        ("{0}/run --out {0}/run/model.safetensors --overwrite", "run's own record"),
        ("{0}/run --out {0}/run/snapshots/step-0000006-min.safetensors --overwrite", "also an input"),
    ],
)
def test_bad_input_is_one_line_and_status_2(words, message, command, folder):
    status, _, error = command("stack", *words.format(folder, FACTORY).split())
    assert status == 2
    assert message in error and error.count("\n") == 1


def test_own_checkpoints_give_their_classes_and_small_images_stay_whole(command, tmp_path):
    data, out = tmp_path / "data", tmp_path / "stack.safetensors"
    make_folder(data, 30, {"a": (0, 0, 0), "b": (99, 99, 99)})
    models = [tiny_net(2).eval() for _ in range(2)]
    flags = f"--data {data} --split all {HALVES} --pick stack-equal --out {out}"
    status, text, _ = command("stack", FACTORY, *write(tmp_path, models), *flags.split())
    assert status == 0 and "mean 0.5,0.5,0.5" in text

    whole = to_tensor(Image.open(data / "b/0.png"))[None] * 2 - 1
    torch.testing.assert_close(branchify.preprocess(branchify.load(out), data / "b/0.png"), whole)


def test_stacked_masks_are_written_with_the_values_that_they_had(command, tmp_path):
    data, out = make_masks(tmp_path / "data", 4), tmp_path / "stack.safetensors"
    for file in data.glob("masks/*"):
        Image.open(file).point(lambda value: 255 * value).save(file)
    (data / "classes.txt").write_text("ground\nsquare\n")
    flags = f"--data {data} --split all --input-size 3,16,16 --pick single --out {out}"
    files = write(tmp_path, [tiny_unet(), tiny_unet()])
    assert command("stack", "tests.training.support:tiny_unet", *files, *flags.split())[0] == 0
    assert ModelInfo.of(branchify.load(out, tiny_unet())).mask_values == (0, 255)
