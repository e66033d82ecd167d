"""What the validation images decide: the best epoch, when to stop, and the calibration."""

import shutil

import pytest
import torch

import branchify
from branchify import Evaluation
from branchify.core.info import ModelInfo
from branchify.workflows.train.run_folder import RunFolder
from tests.support import same_weights
from tests.training.support import make_folder, on_a_cpu, tiny_net, train


@pytest.fixture
def scripted(monkeypatch):
    """Gives each epoch its validation scores, and keeps each epoch's weights."""
    weights, write = [], RunFolder.write_checkpoint

    def keep(folder, model, state):
        weights.append({name: tensor.cpu().clone() for name, tensor in model.state_dict().items()})
        write(folder, model, state)

    def script(*scores, start=(0, 9)):
        rows = iter({"accuracy": accuracy, "nll": nll} for accuracy, nll in [start, *scores])
        monkeypatch.setattr(Evaluation, "scores", lambda _: next(rows))
        monkeypatch.setattr(RunFolder, "write_checkpoint", keep)
        return weights

    return script


def assert_holds(file, weights):
    torch.testing.assert_close(branchify.load(file).state_dict(), weights, atol=0, rtol=0)


@pytest.fixture(scope="module")
def plenty(tmp_path_factory):
    root = tmp_path_factory.mktemp("plenty")
    make_folder(root / "train", images=12)
    make_folder(root / "val", images=30, seed=1)
    return root


def test_the_best_epoch_is_kept_beside_the_last(scripted, data, tmp_path):
    weights = scripted((0.5, 0.1), (0.8, 0.6), (0.8, 0.4), (0.7, 0.2))
    result = train(data, tmp_path, epochs=4, n=1)
    assert result.best_epoch == 3
    assert_holds(tmp_path / "best.safetensors", weights[2])
    assert_holds(tmp_path / "model.safetensors", weights[3])


def test_patience_stops_the_run_and_returns_the_best_epoch_uncalibrated(scripted, plenty, tmp_path):
    weights = scripted((0.5, 1), (0.9, 1), (0.8, 1), (0.9, 2))
    options = {"epochs": 50, "n": 1, "patience": 2}
    result = train(plenty, tmp_path, **options)
    assert (len(weights), result.best_epoch) == (4, 2)
    assert_holds(tmp_path / "model.safetensors", weights[1])
    assert result.predictor is None and "labels chose this epoch" in result.why_not_calibrated
    assert same_weights(train(plenty, tmp_path, resume=True, **options).model, result.model)
    assert len(weights) == 4


@pytest.mark.parametrize(
    ("accuracies", "best", "returned"),
    [((0.5, 0.7), 0, 0), ((0.9, 0.7), 1, 1), ((0.5, 0.79), 0, 2), ((0.9, 0.85), 1, 2)],
)
def test_a_trained_start_competes_and_nothing_clearly_worse_is_returned(
    accuracies, best, returned, scripted, plenty, tmp_path
):
    options = {"model": tiny_net(), "pretrained": True, "n": 1}
    start = train(plenty, tmp_path / "start", epochs=0, **options).model.state_dict()
    epochs = scripted(*((accuracy, 1) for accuracy in accuracies), start=(0.8, 1))
    result = train(plenty, run := tmp_path / "run", epochs=2, **options)
    assert (result.best_epoch, result.fell_behind) == (best, returned != 2)
    assert_holds(run / "best.safetensors", [start, *epochs][best])
    assert_holds(run / "model.safetensors", [start, *epochs][returned])
    assert len(ModelInfo.of(result.model).chosen_by or ()) == 90 * result.fell_behind
    assert (result.predictor is None) == result.fell_behind
    assert train(plenty, run, epochs=2, resume=True, **options).fell_behind == result.fell_behind


def test_patience_outlasts_a_dip_below_the_start(scripted, data, tmp_path):
    scripted((0.5, 1), (0.7, 1), (0.9, 1), (0.8, 1), start=(0.8, 1))
    assert train(data, tmp_path, tiny_net(), pretrained=True, epochs=9, n=1, patience=1).best_epoch == 3


def test_test_images_choose_nothing(plenty, tmp_path):
    data = shutil.copytree(plenty, tmp_path / "data")
    (data / "val").rename(data / "test")
    result = train(data, tmp_path / "a", epochs=1, n=1)
    assert result.best_epoch is None and result.predictor is None
    assert {file.name for file in (tmp_path / "a").glob("*.safetensors")} == {"model.safetensors"}
    stopped = train(data, tmp_path / "b", epochs=1, n=1, patience=1)
    assert stopped.best_epoch == 1 and {name.split("/")[0] for name in stopped.evaluation.names} == {"train"}


@on_a_cpu
def test_the_result_is_calibrated_in_a_file_of_its_own(plenty, data, tmp_path):
    result = train(plenty, tmp_path, epochs=8, n=2, validate_every=8)
    images = torch.randn(4, 3, 16, 16)
    predictor = branchify.load(tmp_path / "predictor.safetensors")
    assert torch.equal(predictor.model(images), branchify.load(tmp_path / "model.safetensors")(images))
    assert torch.equal(predictor(images).probs, result.predictor(images).probs)
    promise = ModelInfo.of(predictor).calibration
    assert (promise["risk"], promise["coverage"], promise["inputs"]) == (0.05, 0.9, 90)
    assert promise["accepted"] > 0.6 and len(ModelInfo.of(predictor).calibrated_on) == 90

    too_few = train(data, tmp_path, epochs=0, n=1, overwrite=True)
    assert "and there are 21. Run branchify calibrate" in too_few.why_not_calibrated
    assert [file.name for file in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
