"""The paper's row, end to end on a CPU at toy size."""

import io
import tarfile

import pytest
import torch
import torch.nn.functional as F
import typer
from PIL import Image
from torch.nn.utils import parameters_to_vector

import branchify
from benchmarks import record, table1
from tests.support import small_net

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
]
TOY = {"model": f"{__name__}:net", "epochs": 4, "batch": 4, "images": 36, "device": "cpu", "compile": False}


def net(num_classes):
    return small_net(classes=num_classes, widths=(12, 24, 48))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Three archives, each with all the images of one colour."""
    folder, generator = tmp_path_factory.mktemp("parts"), torch.Generator().manual_seed(0)
    for channel, colour in enumerate(("red", "green", "blue")):
        with tarfile.open(folder / f"{colour}.tar.gz", "w:gz") as archive:
            for index in range(12):
                pixels = torch.randint(60, (16, 16, 3), dtype=torch.uint8, generator=generator)
                pixels[..., channel] += 180
                Image.fromarray(pixels.numpy()).save(content := io.BytesIO(), "png")
                member = tarfile.TarInfo(f"{'train' if index < 9 else 'test'}/{colour}/{index}.png")
                member.size = content.tell()
                archive.addfile(member, io.BytesIO(content.getvalue()))
    return sorted(folder.iterdir())


def logits(work):
    return {name: torch.load(work / "logits.pt")[name] for name in table1.RUNS}


def test_short_calls_with_one_part_each_end_where_one_long_call_does(parts, tmp_path, capsys):
    whole, broken, out = tmp_path / "whole", tmp_path / "broken", tmp_path / "table.json"
    table1.main(whole, parts, out=out, **TOY)
    assert capsys.readouterr().out.endswith("Finished.\n")
    rows, found = {row["arm"]: row for row in record.read(out)}, logits(whole)
    mean = sum(found[f"single-{seed}"] for seed in range(3)) / 3
    for arm, scores in (
        ("single", found["single-0"]),
        ("deep ensemble", mean),
        ("branched", found["branched"]),
    ):
        nll = F.cross_entropy(scores, torch.arange(3).repeat_interleave(3)).item()
        assert rows[arm]["nll"] == pytest.approx(nll, abs=1e-4)
        assert rows[arm]["accuracy"] == 1
    assert not torch.equal(found["single-0"], found["single-1"])

    for part in parts:
        table1.main(broken, [part], out=out, minutes=0, **TOY)
    assert "12 of 36 images so far" in capsys.readouterr().out
    assert torch.load(broken / "checkpoint.pt")["epochs"] == 1
    table1.main(broken, out=out, **TOY)
    torch.testing.assert_close(logits(broken), found, rtol=0, atol=0)
    assert not (broken / "checkpoint.pt").exists()
    with pytest.raises(typer.BadParameter, match="holds runs with"):
        table1.main(broken, out=out, **TOY | {"epochs": 5})


def test_an_epoch_has_each_image_once_shifted_and_perhaps_flipped():
    split = torch.randint(256, (90, 3, 12, 12), dtype=torch.uint8), torch.arange(90)
    images = table1.Images(split, split, 90, torch.device("cpu"))
    crops, labels = images.epoch(seed=0)
    assert sorted(labels.tolist()) == list(range(90)) != labels.tolist()
    assert crops.is_contiguous(memory_format=torch.channels_last)
    ways = set()
    for crop, label in zip(crops, labels, strict=True):
        windows = images.padded[label].unfold(1, 12, 1).unfold(2, 12, 1).permute(1, 2, 0, 3, 4)
        matches = torch.stack([windows, windows.flip(-1)]).eq(crop).flatten(3).all(3)
        ((flipped, top, left),) = matches.nonzero().tolist()
        ways.add((flipped, top, left))
    assert [(min(values), max(values)) for values in zip(*ways, strict=True)] == [(0, 1), (0, 8), (0, 8)]


@pytest.mark.parametrize("device", DEVICES)
def test_runs_that_step_at_once_each_follow_a_plain_loop(device):
    split = torch.randint(256, (12, 3, 16, 16), dtype=torch.uint8), torch.randint(3, (12,))
    images = table1.Images(split, split, 3, torch.device(device))
    settings = table1.Settings(TOY["model"], "parity", epochs=1, batch=4)
    runs = {name: table1.Run(name, settings, images, compile=False) for name in ("branched", "single-1")}
    table1.train_one_epoch(runs, images, settings, epoch=0)
    for name, run in runs.items():
        model = table1.build(name, settings, images)
        start = parameters_to_vector(weight.contiguous() for weight in model.parameters())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
        schedule = branchify.schedules.cifar(optimizer, 3)
        for batch in zip(*(part.split(4) for part in images.epoch(table1.RUNS[name])), strict=True):
            optimizer.zero_grad()
            with images.autocast():
                loss = table1.loss_of(model, branchify.SelfDistillationLoss(), *batch)
            loss.backward()
            optimizer.step()
            schedule.step()
        found, expected = (
            parameters_to_vector(w.contiguous() for w in m.parameters()) for m in (run.model, model)
        )
        assert (found - expected).norm() < 0.05 * (expected - start).norm()
