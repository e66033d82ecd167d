"""Random crops, flips and mixes."""

from types import SimpleNamespace

import pytest
import torch

from branchify import BranchifyError
from branchify.core.preprocessing import Preprocessing
from branchify.core.task import Task
from branchify.data.augment import Augment

MASKS = Task(ignore_index=255)
UNCHANGED = Preprocessing((1, 8, 8), (0,), (1 / 255,))


def recipe(crop, flip=True, mix="none"):
    return SimpleNamespace(crop=crop, flip=flip, mix=mix)


def test_padded_crops_are_the_shifts_and_mirrors_of_the_image():
    image = torch.arange(1, 65, dtype=torch.uint8).view(1, 1, 8, 8)
    crops, _ = Augment(recipe("padded"), UNCHANGED, 2)(image.repeat(300, 1, 1, 1), torch.zeros(300))
    padded = torch.nn.functional.pad(image[0, 0], (1, 1, 1, 1))
    shifts = [padded[i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    expected = {tuple(view.flatten().tolist()) for shift in shifts for view in (shift, shift.flip(1))}
    assert {tuple(crop.round().flatten().tolist()) for crop in crops} == expected


def test_resized_crops_stay_inside_the_image_and_vary():
    ramp = torch.arange(0, 256, 4, dtype=torch.uint8).expand(200, 1, 64, 64)
    crops, _ = Augment(recipe("resized", flip=False), UNCHANGED, 2)(ramp, torch.zeros(200))
    steps = crops.diff(dim=3)
    assert (steps - steps[..., :1]).abs().max() < 0.01
    widths = steps[:, 0, 0, 0] * 8 / 256
    assert 0.24 < widths.min() < 0.4 and 0.9 < widths.max() <= 1.001


@pytest.mark.parametrize("mix", ["cutmix", "mixup"])
def test_mixed_labels_follow_the_mixed_pixels(mix):
    labels = torch.tensor([0, 1] * 4)
    pixels = labels.to(torch.uint8).view(-1, 1, 1, 1).repeat(1, 1, 8, 8)
    images, target = Augment(recipe("resized", mix=mix), UNCHANGED, 2)(pixels, labels)
    torch.testing.assert_close(images.mean((1, 2, 3)), target[:, 1])


@pytest.mark.parametrize("mix", ["none", "cutmix"])
def test_a_mask_is_shifted_flipped_and_pasted_with_its_image(mix):
    masks = torch.randint(1, 200, (40, 8, 8))
    images, moved = Augment(recipe("padded", mix=mix), UNCHANGED, 200, MASKS)(masks[:, None].byte(), masks)
    assert moved.equal(images[:, 0].round().long().where(images[:, 0] > 0, 255))
    assert (moved == 255).any() and moved.dtype == torch.long
    is_pasted = [
        not set(new.unique().tolist()) <= {255, *old.unique().tolist()}
        for new, old in zip(moved, masks, strict=True)
    ]
    assert any(is_pasted) == (mix == "cutmix")


def test_a_mask_is_zoomed_with_its_image_and_never_blended():
    ramp = (torch.arange(8)[:, None] * 20 + torch.arange(8) * 10).expand(40, 1, 8, 8)
    images, moved = Augment(recipe("resized"), UNCHANGED, 1, MASKS)(ramp.byte(), ramp.float())
    assert moved.shape == ramp.shape and (moved % 10 == 0).all()
    assert (images - moved).abs().max() <= 15.001 and not moved.equal(ramp.float())


@pytest.mark.parametrize(("kind", "least"), [("multilabel", (0.6 * 3 / 4) ** 0.5), ("regression", 1)])
def test_tags_zoom_gently_and_numbers_not_at_all(kind, least):
    ramp, target = torch.arange(0, 256, 32, dtype=torch.uint8).expand(200, 1, 8, 8), torch.rand(200, 2)
    crops, kept = Augment(recipe("resized", flip=False), UNCHANGED, 2, Task(kind))(ramp, target)
    widths = (crops[:, 0, 4, 4] - crops[:, 0, 4, 3]) / 32
    assert least - 1e-4 < widths.min() < least + 0.05 and kept.equal(target)


def test_mixed_tags_follow_the_mixed_pixels():
    tags = torch.tensor([[0.0, 1], [1, 1]] * 4)
    pixels = tags[:, 0].byte().view(-1, 1, 1, 1).repeat(1, 1, 8, 8)
    images, target = Augment(recipe("resized", mix="mixup"), UNCHANGED, 2, Task("multilabel"))(pixels, tags)
    torch.testing.assert_close(target, torch.stack([images.mean((1, 2, 3)), torch.ones(8)], 1))


@pytest.mark.parametrize(("task", "message"), [(Task("regression"), "no true number"), (MASKS, "Use cutmix")])
def test_a_mix_that_cannot_suit_the_task_is_refused(task, message):
    with pytest.raises(BranchifyError, match=message):
        Augment(recipe("padded", mix="both"), UNCHANGED, 2, task)
