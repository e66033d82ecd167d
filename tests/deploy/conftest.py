import pytest

from tests.cli.conftest import command

__all__ = ["command"]


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr("branchify.workflows.deploy.timing._SECONDS", 0.01)
