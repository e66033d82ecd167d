"""Write every page, with its plots."""

from pathlib import Path

import typer

from benchmarks.report import accuracy, fit, predicting, segmentation, speed, stacking, tradeoff, trust, zoo

PAGES = {
    "zoo": zoo,
    "fit": fit,
    "accuracy": accuracy,
    "segmentation": segmentation,
    "stacking-results": stacking,
    "trust": trust,
    "tradeoff": tradeoff,
    "speed": speed,
    "predicting-results": predicting,
}
DOCS = Path(__file__).parents[2] / "docs"
NOTICE = "<!-- Written by `python -m benchmarks.report`. Edit benchmarks/report/, not this file. -->\n"


def main(docs: Path = DOCS) -> None:
    for name, module in PAGES.items():
        (docs / f"{name}.md").write_text(NOTICE + module.page(docs), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
