"""What users do on a GPU, through public names. `make test-zoo` runs the same steps on a CPU."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import branchify
from tests.support import SMALL, Apply, conv_block, randomise_scales, small_net

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
TF32 = {"atol": 5e-3, "rtol": 5e-3}
SIZE, COLOURS = (3, 16, 16), ["blue", "green", "red"]
pytestmark = pytest.mark.filterwarnings("error:.*Running without it")


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.zoo), pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


def coloured(count):
    """Pixels from 0 to 1. The class is the brightest channel, in the order of `COLOURS`."""
    labels = torch.arange(count) % 3
    return 0.5 * torch.rand(count, *SIZE) + 0.4 * torch.eye(3).flip(0)[labels, :, None, None], labels


def write_image(pixels, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 * pixels).byte().permute(1, 2, 0).numpy()).save(file)


@pytest.fixture
def trained(device):
    model = small_net(classes=3).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(60):
        images, labels = coloured(30)
        optimizer.zero_grad()
        cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()
    model.class_names = COLOURS
    model.preprocessing = {"input_size": SIZE, "mean": 0.0, "std": 1.0, "crop_pct": 1.0}
    return model.eval()


@pytest.fixture
def photos(tmp_path):
    for index, (pixels, label) in enumerate(zip(*coloured(60), strict=True)):
        write_image(pixels, tmp_path / "photos" / COLOURS[label] / f"{index}.png")
    return tmp_path / "photos"


def test_the_fit_follows_its_source_from_batches_on_the_cpu(trained, device):
    ensemble = branchify.transform(trained, init="fit", data=coloured(300)[0].split(50)).eval()
    images = coloured(90)[0].to(device)
    assert {weight.device.type for weight in ensemble.state_dict().values()} == {device}
    assert (ensemble(images) - trained(images)).norm() < 0.2 * trained(images).norm()


def test_predict_and_evaluate_take_a_model_a_predictor_and_their_optimized_forms(trained, photos, device):
    predictor = branchify.calibrate(trained, [coloured(300)], risk=0.1)
    example = coloured(4)[0].to(device)
    fast = branchify.optimize(trained, example, engine="torch")
    for model in (
        trained,
        predictor,
        fast,
        branchify.calibrate(fast, [coloured(300)], risk=0.1),
        branchify.optimize(predictor, example, engine="torch"),
    ):
        assert [found.prediction for found in branchify.predict(model, photos / "red")] == ["red"] * 20
        assert branchify.evaluate(model, photos).scores()["accuracy"] == 1


def test_a_run_learns_classes_and_predicts_them(photos, tmp_path, device):
    run = tmp_path / "run"
    branchify.train(
        small_net(classes=3), photos, run, input_size=SIZE, recipe="adamw", epochs=15, batch_size=8
    )
    assert [found.prediction for found in branchify.predict(run, photos / "green")] == ["green"] * 20


def test_a_run_learns_numbers_in_their_own_units(tmp_path, device):
    levels = torch.rand(100)
    for index, level in enumerate(levels):
        write_image(0.1 * torch.rand(SIZE) + 0.8 * level, tmp_path / f"{index}.png")
    rows = (f"{index}.png,{500 + 100 * level:.2f}" for index, level in enumerate(levels))
    (table := tmp_path / "labels.csv").write_text("\n".join(["image,level", *rows]))
    options = {"task": "regression", "input_size": SIZE, "recipe": "adamw", "epochs": 15, "batch_size": 16}
    branchify.train(small_net(classes=1), table, tmp_path / "run", **options)
    predictions = branchify.predict(tmp_path / "run", [tmp_path / f"{index}.png" for index in range(100)])
    errors = torch.tensor([found.prediction for found in predictions]) - (500 + 100 * levels)
    assert errors.abs().mean() < 12  # the mean alone would be off by 25


def branched(device):
    return randomise_scales(branchify.transform(small_net(), input_size=SMALL)).to(device).eval()


@pytest.mark.parametrize("compile", [False, True])
def test_an_answer_is_not_overwritten_by_the_next(compile, device):
    model = branched(device)
    fast = branchify.optimize(model, torch.randn(4, *SMALL).to(device), engine="torch", compile=compile)
    batches = [torch.randn(count, *SMALL) for count in (4, 1, 4, 7, 4)]
    with torch.inference_mode():
        found = [fast(images.to(device), members=True) for images in batches[:1]]
    found += [fast(images.to(device), members=True) for images in batches[1:]]
    expected = [model.cpu()(images, members=True) for images in batches]
    assert_close(found, expected, check_device=False, **TF32)


@needs_cuda
def test_threads_with_their_own_streams_share_one_module_in_half_precision():
    model, batches = branched("cuda"), [10 * torch.randn(4, *SMALL).cuda() for _ in range(40)]
    fast = branchify.optimize(model, batches[0], dtype=torch.float16)
    expected = [fast(images) for images in batches]
    torch.cuda.synchronize()

    def answer(images):
        with torch.cuda.stream(torch.cuda.Stream()):
            return fast(images).cpu()

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(answer, batches)), expected, check_device=False, atol=1e-3, rtol=0)
    assert_close(expected[1], model(batches[1]), atol=0.05, rtol=0.02)


@needs_cuda
def test_a_model_that_cannot_be_a_cuda_graph_still_runs():
    model = nn.Sequential(conv_block(3, 4), Apply(lambda _, x: x.cpu().sin().to(x.device))).cuda().eval()
    images = torch.randn(2, *SMALL).cuda()
    with pytest.warns(UserWarning, match="CUDA graph failed"):
        fast = branchify.optimize(model, images)
    assert_close(fast(images), model(images), **TF32)
    assert torch.randn(3, device="cuda").isfinite().all()


def test_early_exit_and_export_start_from_the_device(trained, device, tmp_path):
    ensemble = branchify.transform(trained, init="fit", data=coloured(300)[0].split(50)).eval()
    images, labels = coloured(12)
    quick = branchify.early_exit(ensemble, [coloured(300)], max_drop=0.02)
    fast = branchify.optimize(quick, images.to(device), engine="torch")
    assert fast(images.to(device)).argmax(1).tolist() == labels.tolist()
    branchify.export(ensemble, tmp_path / "model.pt2")
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(images), ensemble.cpu()(images), **TF32)


def test_deploy_takes_a_model_on_the_device_and_writes_a_file_for_the_cpu(trained, photos, tmp_path):
    result = branchify.deploy(trained, photos, tmp_path / "model.onnx", risk=0.2, split="all", max_drop=0.1)
    assert {"model 1", "model 1, INT8"} <= {candidate.name for candidate in result.candidates}
    rows = list(branchify.predict(result.out, photos))
    assert sum(row.prediction == Path(row.image).parent.name for row in rows) >= 54
