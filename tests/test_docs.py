import re

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split

import branchify
from benchmarks.report.__main__ import PAGES, refreshed
from tests.support import small_net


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
    assert "stale" not in text and "| Widths |" in text
    with pytest.raises(ValueError, match="needs <!-- end -->"):
        refreshed(start + start + end)


def test_the_readme_example_keeps_a_trained_models_answers(tmp_path, monkeypatch):
    torch.manual_seed(0)
    labels = torch.randint(3, (900,))
    images = torch.randn(900, 3, 8, 8) + torch.eye(3)[labels, :, None, None]  # the brightest channel
    train, val, unseen = (
        DataLoader(part, 50) for part in random_split(TensorDataset(images, labels), [300] * 3)
    )
    model = small_net(classes=3)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for batch, answers in [*train] * 8:
        optimizer.zero_grad()
        cross_entropy(model(batch), answers).backward()
        optimizer.step()

    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)
    batch, answers = next(iter(unseen))
    names = {"model": model.eval(), "train_loader": train, "val_loader": val, "images": batch}
    exec(example, names)
    assert names["out"].label.equal(answers) and names["out"].accept.sum() > 40
    assert branchify.load("predictor.safetensors")(batch).accept.equal(names["out"].accept)
