import csv
from pathlib import Path

import pytest


def assert_includes(found, expected):
    if isinstance(expected, dict | list):
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_includes(found[key], expected[key])
    else:
        assert found == pytest.approx(expected, abs=1e-5)


def history(run):
    return list(csv.DictReader(Path(run, "metrics.csv").read_text().splitlines()))
