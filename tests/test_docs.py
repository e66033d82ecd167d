import json
import re
import runpy
import shlex
import shutil

import pytest
import timm

from benchmarks.report.__main__ import PAGES, ROOT, refreshed
from tests.cli.conftest import command
from tests.support import small_net
from tests.training.support import FACTORY, make_folder

__all__ = ["command"]


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_match_the_recorded_results(page):
    text = page.read_text(encoding="utf-8")
    assert refreshed(text) == text, "Run `python -m benchmarks.report`."


def test_a_stale_table_is_replaced_and_the_prose_is_kept():
    start, end = "Before.\n<!-- table: zoo.totals -->\n", "<!-- end -->\nAfter.\n"
    text = refreshed(f"{start}stale\n{end}")
    assert text.startswith(start) and text.endswith(end)
    assert "stale" not in text and "| Kind |" in text
    with pytest.raises(ValueError, match="needs <!-- end -->"):
        refreshed(start + start + end)


def code_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("downloads", [False, pytest.param(True, marks=pytest.mark.zoo)])
def test_the_readme_example_runs_as_pasted(downloads, monkeypatch, capsys):
    if not downloads:
        monkeypatch.setattr(timm, "create_model", lambda *_, **__: small_net())
    (example,), names = code_in("README.md", "python"), {}
    exec(example, names)
    assert "PASS" in capsys.readouterr().out
    assert names["each_branch"].shape == (3, *names["model"](names["images"]).shape)


def test_the_tutorial_goes_from_photos_to_a_service(command, tmp_path, monkeypatch, capsys):
    """With a tiny network on squares of colour."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("branchify.workflows.deploy.timing._SECONDS", 0.01)
    monkeypatch.setattr("branchify.workflows.deploy.candidates.Builder._with_exits", lambda *_: None)  # slow
    for seed, (split, images) in enumerate({"train": 60, "validation": 40, "test": 8}.items()):
        make_folder(tmp_path / "photos" / split, images, seed=seed)
    for name, colour in {"shoes": "red", "shirt": "green", "bottle": "blue"}.items():
        shutil.copy(f"photos/test/{colour}/0.png", f"{name}.jpg")
    smaller = {
        "resnet18.a1_in1k --pretrained": FACTORY,
        "3,96,96": "3,16,16",
        "--epochs 2": "--epochs 3 --lr 0.02",
        "--budget 0.5": "--budget 1",
        "\\\n": "",
    }
    script = "".join(code_in("docs/tutorial.md", "sh"))
    for real, small in smaller.items():
        assert real in script
        script = script.replace(real, small)

    _, *commands, (_, service, *arguments) = map(shlex.split, script.splitlines())
    assert [command(*line[1:])[0] for line in commands] == [0, 0, 0]
    monkeypatch.setattr("sys.argv", [service, *arguments])
    runpy.run_path(ROOT / service, run_name="__main__")
    answers = map(json.loads, capsys.readouterr().out.splitlines())
    assert [answer["label"] for answer in answers] == ["red", "green", "blue"]
