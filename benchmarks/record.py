"""Result files: JSON with one result a line, each with the machine and commit that measured it.

A file lists each environment once, and a row refers to its own by position.
"""

import json
import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

from branchify._utils.atomic import write_atomically

RESULTS = Path(__file__).parent / "results"
Row = dict[str, Any]


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return name[1] if name else platform.machine()


def _commit() -> dict[str, str]:
    """Nothing, in a copy of the files or on a machine without git."""
    try:
        found = subprocess.run(["git", "describe", "--always"], capture_output=True, text=True, cwd=RESULTS)
    except OSError:
        return {}
    return {} if found.returncode else {"commit": found.stdout.strip()}


def environment(*packages: str) -> dict[str, Any]:
    return {
        **_commit(),
        "hardware": f"{os.cpu_count()} {processor()} cores",
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "torchvision", "timm", *packages)},
    }


def write(path: Path, about: dict[str, Any], rows: list[Row]) -> None:
    """New rows were measured in `about`. Those that came from `read` keep their own environment."""
    environments: list[dict[str, Any]] = []
    lines = []
    for row in rows:
        own = row.get("environment", about)
        if own not in environments:
            environments.append(own)
        lines.append(json.dumps(row | {"environment": environments.index(own)}))
    results = ",\n".join(lines)
    text = f'{{"environments": {json.dumps(environments)}, "results": [\n{results}\n]}}\n'
    write_atomically(path, text.encode())


def rounded(row: Row) -> Row:
    return json.loads(json.dumps(row), parse_float=lambda text: round(float(text), 4))


def read(path: Path) -> list[Row]:
    document = json.loads(path.read_text())
    return [
        row | {"environment": document["environments"][row["environment"]]} for row in document["results"]
    ]


def environment_of(path: Path) -> dict[str, Any]:
    """That of the file's last row."""
    return read(path)[-1]["environment"]


def matching(rows: list[Row], label: Row) -> list[Row]:
    return [row for row in rows if all(row.get(key) == value for key, value in label.items())]


def find(rows: list[Row], label: Row) -> Row | None:
    return next(iter(matching(rows, label)), None)
