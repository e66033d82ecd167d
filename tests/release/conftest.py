import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_a_copy_of_the_fixtures(request, tmp_path, monkeypatch):
    fixtures = Path(__file__).parent / request.module.FIXTURES
    monkeypatch.chdir(shutil.copytree(fixtures, tmp_path / "fixtures"))
