"""The code in docs/own-loop.md and its example do what the page says."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import branchify
from branchify.core.preprocessing import Preprocessing
from tests.evaluation.support import colour_net, described, ensemble_of, pixel_net

PAGE = (Path(__file__).parents[2] / "docs/own-loop.md").read_text(encoding="utf-8")


def run_snippet(title, **names):
    names |= {"branchify": branchify, "torch": torch}
    exec(re.search(rf"# {title}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    return names


def test_the_signals_example_learns_and_its_spread_shows_noise():
    results = runpy.run_module("examples.signals")["results"]
    (error, spread), (_, noisy_spread) = results["clean"], results["noisy"]
    assert error < 0.15  # a constant answer is off by 0.5
    assert noisy_spread > 1.5 * spread


def test_a_dice_criterion_is_zero_for_perfect_masks():
    masks, ens = torch.randint(3, (2, 4, 4)), ensemble_of(pixel_net)
    images = 100 * torch.eye(3)[masks].permute(0, 3, 1, 2)
    for branch in ens.branches:
        branch[0].weight.data = torch.eye(3)[..., None, None]
    for truth, expected in ((masks, 0), ((masks + 1) % 3, 3)):
        loss = run_snippet("Your own criterion", ens=ens, images=images, masks=truth)["loss"]
        assert loss.item() == pytest.approx(expected, abs=1e-6)


def test_two_attributes_are_enough_for_predict(tmp_path):
    model = run_snippet("Using predict and evaluate", ens=colour_net(2))["ens"]
    branchify.save(model, tmp_path / "model.safetensors")
    (found,) = branchify.predict(tmp_path / "model.safetensors", Image.new("RGB", (9, 9), "green"))
    assert found.prediction == "dog"


def test_a_twelve_bit_scan_is_loaded_with_its_levels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs/first").mkdir(parents=True)
    preprocessing = Preprocessing((3, 8, 8), (0,) * 3, (1,) * 3, pixel_range=(0, 4095))
    branchify.save(described(colour_net(), preprocessing=preprocessing), "runs/first/model.safetensors")
    values = np.arange(64, dtype=np.uint16).reshape(8, 8) * 65
    Image.fromarray(values).save("scan.png")
    np.testing.assert_allclose(run_snippet("Loading images")["inputs"][0, 0], values / 4095, atol=0.002)
