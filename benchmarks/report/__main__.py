"""Refresh the tables and plots of the pages. Their prose is written by hand.

A page asks for the text that `benchmarks.report.zoo.families()` returns with these two lines:

    <!-- table: zoo.families -->
    <!-- end -->

A module that has `draw(folder)` also writes its plots beside the page.
"""

import re
from importlib import import_module
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A table holds no comment, so a missing end cannot swallow the prose before the next table.
TABLE = re.compile(
    r"^(?P<start><!-- table: (?P<module>\w+)\.(?P<function>\w+) -->\n)((?!<!--).)*(?P<end><!-- end -->)?",
    re.DOTALL | re.MULTILINE,
)


def refreshed(text: str) -> str:
    def fill(table: re.Match[str]) -> str:
        if not table["end"]:
            raise ValueError(f"{table['start'].strip()} needs <!-- end --> after it.")
        made = getattr(_module_of(table), table["function"])()
        return f"{table['start']}\n{made.strip()}\n\n{table['end']}"

    return TABLE.sub(fill, text)


def _module_of(table: re.Match[str]) -> ModuleType:
    return import_module(f"benchmarks.report.{table['module']}")


def main() -> None:
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        if (new := refreshed(text)) == text:
            continue
        page.write_text(new, encoding="utf-8")
        # Only now, since a plot's bytes differ between machines even where its results do not.
        for module in {_module_of(table) for table in TABLE.finditer(text)}:
            if hasattr(module, "draw"):
                module.draw(page.parent)


if __name__ == "__main__":
    main()
