import os

import pytest
import torch
from hypothesis import Phase, settings

import branchify
from tests.support import SMALL, small_net

# Some tests import the engines themselves.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

# No shrinking: it takes minutes when each example is a network.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`-m cuda` selects the tests that skip without a GPU."""
    for item in items:
        if any(mark.kwargs.get("reason") == "needs CUDA" for mark in item.iter_markers("skipif")):
            item.add_marker("cuda")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def images():
    return torch.randn(3, *SMALL)


@pytest.fixture
def ensemble():
    return branchify.transform(small_net(), input_size=SMALL).eval()
