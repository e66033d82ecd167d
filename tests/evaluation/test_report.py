import base64
import io
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import branchify
from branchify.report.charts import Axis
from tests.evaluation.support import colour_net, described, write_photo


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


def test_the_page_stands_alone_and_shows_the_mistakes(command, model_file, photos, tmp_path):
    model, other = model_file("calibrated.safetensors"), model_file("plain.safetensors")
    flags = ("--against", other, "--novel", photos / "blue", "--report", tmp_path / "report.html")
    status, out, _ = command("evaluate", model, "--data", photos, *flags)
    page, document = Page(tmp_path / "report.html"), branchify.evaluate(model, photos).to_dict()
    assert status == 0 and "There is no clear difference" in out
    assert f"{document['accuracy']:.1%}" in page.texts
    assert [tag for tag, _ in page.tags if tag in ("svg", "script", "link")] == ["svg"] * 3
    assert page.values("href") == []
    for url, mistake in zip(page.values("src"), document["mistakes"], strict=True):
        thumbnail = Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/png;base64,"))))
        original = Image.open(photos / mistake["image"])
        assert np.mean(thumbnail, (0, 1)) == pytest.approx(np.mean(original, (0, 1)), abs=8)
        assert mistake["image"] in page.texts


def test_names_stay_text(command, photos, tmp_path):
    names = ('<b id="x">&amp;', "{{ 1 + 1 }}\x1b[0m", "猫 [bold]")
    for name, folder in zip(names, ("green", "red", "blue"), strict=True):
        shutil.copytree(photos / folder, tmp_path / "data" / name)
    branchify.save(described(colour_net(), names), tmp_path / "<i>.safetensors")
    flags = ("--data", tmp_path / "data", "--report", tmp_path / "report.html")
    _, out, _ = command("evaluate", tmp_path / "<i>.safetensors", *flags)
    page = Page(tmp_path / "report.html")
    assert page.values("id") == []
    for name in ('<b id="x">&amp;', r"{{ 1 + 1 }}\x1b[0m", "猫 [bold]", str(tmp_path / "<i>.safetensors")):
        assert name in page.texts
    assert "猫 [bold]" in out and "\x1b" not in out


def test_a_thousand_classes_make_a_small_page(tmp_path):
    random, names = np.random.default_rng(0), [f"class {index}" for index in range(1000)]
    for name in names[:100]:
        write_photo(tmp_path / "data" / name / "0.png", 0, random, doubt=50)
    branchify.evaluate(
        described(colour_net(1000, 1), names), tmp_path / "data", report=tmp_path / "report.html"
    )
    page = Page(tmp_path / "report.html")
    assert page.values("scope").count("row") == 20
    assert set(names[:100]) <= set(page.texts)
    assert (tmp_path / "report.html").stat().st_size < 200_000


def test_one_image_and_no_mistake(tmp_path):
    write_photo(tmp_path / "data/red/0.png", 0, np.random.default_rng(0))
    model = described(colour_net())
    branchify.evaluate(model, tmp_path / "data", against=model, report=tmp_path / "report.html")
    assert "The model made no mistake on these images." in Page(tmp_path / "report.html").texts


@pytest.mark.parametrize(
    ("values", "ticks"),
    [((0, 1), [0, 0.2, 0.4, 0.6, 0.8, 1]), ((-13, 170), [-50, 0, 50, 100, 150, 200]), ((0,), [0, 0.2])],
)
def test_an_axis_has_round_ticks_around_its_values(values, ticks):
    assert Axis.around("", values).ticks == pytest.approx(ticks)
