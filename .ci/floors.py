"""Print pip constraints that pin what users install to the oldest versions that pyproject.toml allows."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
requirements = project["dependencies"]
for extra, more in project["optional-dependencies"].items():
    if extra not in ("dev", "benchmarks"):
        requirements += more
for requirement in requirements:
    if ">=" in requirement:
        print(requirement.replace(">=", "=="))
