import csv
import inspect
import json

import pytest
from PIL import Image

import branchify
from branchify.cli import main
from branchify.cli.train import train
from tests.training.support import FACTORY, make_folder, tiny_net

SETTINGS = "--epochs 6 --batch-size 12 --lr 0.02 --validate-every 6 --compare"
CLASSES = {"=1+1": (200, 40, 40), "[bold]é": (40, 200, 40)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("cli")
    make_folder(root / "data", 30, CLASSES)
    flags = f"--data {root}/data --out {root}/run {SETTINGS}"
    with pytest.raises(SystemExit):
        main(["train", FACTORY, *flags.split()])
    return root


def test_every_argument_of_train_is_a_flag():
    function, flags = (set(inspect.signature(f).parameters) for f in (branchify.train, train))
    assert function ^ flags == {"teacher", "as_json"}


def test_compare_prints_both_models_and_a_verdict(command, folder):
    flags = f"--data {folder}/data --out {folder}/run {SETTINGS} --resume"
    status, out, _ = command("train", FACTORY, *flags.split())
    assert status == 0
    assert "Accuracy 1.0000 1.0000" in " ".join(out.split())
    assert "Branching made no clear difference" in out
    assert out.strip().rpartition("\n\n")[2].startswith("Use the ")


def test_evaluate_prints_json_and_writes_what_is_asked(command, folder, tmp_path):
    files = {"predictions": "p.csv", "reliability": "r.png", "diversity": "d.PNG"}
    flags = [word for flag, name in files.items() for word in (f"--{flag}", tmp_path / name)]
    status, out, _ = command("evaluate", folder / "run", "--data", folder / "data", "--json", *flags)
    report = json.loads(out)
    assert (status, report["accuracy"], report["images"], len(report["member_accuracy"])) == (0, 1, 6, 3)
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text("utf-8").splitlines()))
    assert [row["prediction"] for row in rows] == ["'=1+1"] * 3 + ["[bold]é"] * 3
    assert all(0 <= float(row["mutual_information"]) <= float(row["entropy"]) for row in rows)
    assert rows[0]["image"].startswith("'=1+1/")
    assert all(Image.open(tmp_path / name).width > 500 for name in ("r.png", "d.PNG"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train resnet18 --data {0}/nowhere --out {0}/new", "is not a folder"),
        ("train resnet81 --data {0}/data --out {0}/new", "Did you mean"),
        ("train resnet18 --data {0}/data --out {0}/run", "--resume"),
        ("train resnet18 --checkpoint {0}/data --data {0}/data --out {0}/new", "one checkpoint in it"),
        ("evaluate {0}/data --data {0}/data", "not a run of branchify train"),
        ("evaluate {0}/run --data {0}/data --split test", "no 'test' split"),
        ("evaluate {0}/run --data {0}/data --predictions {0}/run/metrics.csv", "the run's own record"),
        ("evaluate {0}/run --data {0}/data --reliability {0}/plot.txt", "must end in .png"),
        ("evaluate {0}/run/plain --data {0}/data --diversity {0}/plot.png", "two branches or more"),
    ],
)
def test_bad_input_is_one_line_and_status_2(words, message, command, folder):
    status, _, error = command(*words.format(folder).split())
    assert status == 2
    assert message in error and error.count("\n") == 1


def test_a_run_is_a_checkpoint_that_needs_no_model(command, folder, tmp_path):
    flags = f"--checkpoint {folder}/run --data {folder}/data --out {tmp_path} --epochs 0 --json"
    status, out, _ = command("train", *flags.split())
    report = json.loads(out)
    assert (status, report["ensemble"]["accuracy"], report["best_epoch"]) == (0, 1, None)
    assert report["ensemble"]["nll"] == pytest.approx(
        branchify.evaluate(folder / "run", folder / "data").scores()["nll"], abs=1e-2
    )


def needs_a_class_count(num_classes):
    return tiny_net(num_classes)


def test_a_factory_that_train_takes_also_serves_as_the_source(command, folder):
    line = ("predict", folder / "run", folder / "data")
    status, out, _ = command(*line, "--model", "tests.cli.test_train:needs_a_class_count")
    assert (status, out) == command(*line)[:2] and status == 0
