from functools import cache, partial

import numpy as np
import pytest
import torch

import branchify
from tests.cli.conftest import command
from tests.evaluation.support import COLOURS, colour_net, described, write_photo

__all__ = ["command"]


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """30 red, 20 green and 10 blue, some of them mistakable. Shared, so never changed."""
    root, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for colour, count in enumerate((30, 20, 10)):
        for index in range(count):
            write_photo(root / COLOURS[colour] / f"{index:02}.png", colour, random, doubt=35)
    return root


@pytest.fixture(scope="session")
def predictor():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (1000,), generator=generator)
    inputs = (torch.eye(3)[labels] + 0.5 * torch.randn(1000, 3, generator=generator))[..., None, None]
    return branchify.calibrate(described(colour_net()), [(inputs, labels)], risk=0.1, coverage=0.9)


@pytest.fixture(scope="session")
def model_file(predictor, tmp_path_factory):
    """Gives "plain" or "calibrated", as .safetensors or .onnx. Each is written when first asked for."""
    root = tmp_path_factory.mktemp("models")

    @cache
    def written(name):
        model = predictor if name.startswith("calibrated") else described(colour_net())
        write = partial(branchify.export, input_size=(3, 8, 8)) if name.endswith(".onnx") else branchify.save
        write(model, root / name)
        return root / name

    return written
