import re
from pathlib import Path

import pytest

from benchmarks.report import __main__ as report

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_pages_of_measurements_match_the_recorded_results(tmp_path):
    report.main(tmp_path)
    for name in report.PAGES:
        assert (tmp_path / f"{name}.md").read_bytes() == (report.DOCS / f"{name}.md").read_bytes()


def test_the_readme_example_predicts_as_its_ensemble_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(example, names)
    expected = names["ens"].eval()(names["images"])
    assert names["fast"](names["images"]).allclose(expected, atol=1e-4)
