"""No result replaces a file that branchify did not write, or that was changed since."""

import csv
import shutil

import pytest
from PIL import Image

import branchify
from branchify import BranchifyError
from tests.evaluation.support import colour_net, described, pixel_net


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("predict {model} {photos} --out", "labels.csv"),
        ("evaluate {model} --data {photos} --predictions", "labels.csv"),
        ("evaluate {model} --data {photos} --report", "report.html"),
        ("evaluate {model} --data {photos} --reliability", "plot.svg"),
        ("calibrate {model} --data {photos} --split all --risk 0.2 --out", "predictor.safetensors"),
        ("export {model} --out", "model.pt2"),
    ],
)
def test_only_an_unchanged_result_is_replaced(line, name, model_file, photos, tmp_path, command):
    words = [
        *line.format(model=model_file("plain.safetensors"), photos=photos).split(),
        out := tmp_path / name,
    ]
    assert [command(*words)[0] for _ in range(2)] == [0, 0]
    out.write_bytes(corrected := out.read_bytes() + b"by hand")
    status, _, error = command(*words)
    assert status == 2 and "--overwrite" in error and out.read_bytes() == corrected
    assert command(*words, "--overwrite")[0] == 0 and out.read_bytes() != corrected


def test_a_corrected_mask_stops_the_next_run_before_anything_is_replaced(photos, tmp_path):
    branchify.predict(described(pixel_net()), photos / "blue", out=tmp_path)
    Image.new("L", (14, 10), 1).save(tmp_path / "masks/09.png")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    with pytest.raises(BranchifyError, match=r"09\.png exists"):
        branchify.predict(described(pixel_net(noise=1)), photos / "blue", out=tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


def test_an_interrupted_run_leaves_no_table_of_the_earlier_masks(photos, tmp_path):
    def interrupted():
        yield from sorted(photos.glob("red/*"))
        raise KeyboardInterrupt

    branchify.predict(described(pixel_net()), photos / "red", out=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        branchify.predict(described(pixel_net(noise=1)), interrupted(), out=tmp_path, batch_size=1)
    assert not (tmp_path / "predictions.csv").exists()
    assert branchify.predict(described(pixel_net()), photos / "red", out=tmp_path).images == 30


def test_masks_of_images_with_the_longest_names_are_kept_apart(photos, tmp_path):
    files = [
        shutil.copy(photos / "red/00.png", tmp_path / f"{'é' * 125}.{suffix}") for suffix in ("png", "bmp")
    ]
    branchify.predict(described(pixel_net()), files, out=tmp_path / "results")
    assert len(list(tmp_path.glob("results/masks/*.png"))) == 2


def test_a_semicolon_in_a_name_is_told_from_one_between_names(tmp_path):
    model = described(colour_net(), ("a", "b", "a;b"))
    images = [Image.new("RGB", (8, 8), colour) for colour in ((255, 200, 0), "blue")]
    branchify.predict(model, images, out=tmp_path / "tags.csv", task="multilabel")
    rows = csv.DictReader((tmp_path / "tags.csv").read_text().splitlines())
    assert [row["prediction"] for row in rows] == ["a;b", r"a\;b"]
