from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.utils.class_weight import compute_class_weight

from branchify.core.task import Task
from branchify.workflows.train.setup.balance import class_weights, count_classes, epoch_order
from tests.training.support import train

LABELS = torch.tensor([0] * 900 + [1] * 90 + [2] * 10)


class Labelled(SimpleNamespace):
    def __len__(self):
        return len(self.labels)

    def batches(self, indices):
        return ((None, self.labels[batch]) for batch in indices)


def weights_for(labels, task, classes, has_masks=False):
    return class_weights(*count_classes(Labelled(labels=labels), task, classes, has_masks), task)


def test_weights_are_those_of_scikit_learn_for_images_and_for_labelled_pixels():
    expected = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=LABELS.numpy())).float()
    torch.testing.assert_close(weights_for(LABELS, Task(), 3), expected)
    masks = torch.cat([LABELS, torch.full((200,), 255)]).view(100, 3, 4)
    torch.testing.assert_close(weights_for(masks, Task(ignore_index=255), 4, has_masks=True)[:3], expected)


def test_a_tag_weighs_as_much_as_its_absence():
    tags = torch.tensor([[1.0, 1, 0, 1], [0, 1, 0, 1], [0, 0, 0, 1], [0, 0, 0, 1]])
    assert weights_for(tags, Task("multilabel"), 4).tolist() == [3, 1, 1, 1]


def test_sampling_draws_each_class_equally_often():
    order = epoch_order(Labelled(labels=LABELS), True, torch.Generator().manual_seed(0))
    assert LABELS[order].bincount().tolist() == pytest.approx([333] * 3, abs=45)


@pytest.mark.parametrize(("balance", "share"), [("none", 0.1), ("weights", 0.5), ("sampling", 0.5)])
def test_with_nothing_to_go_by_a_model_learns_the_balanced_odds(balance, share, tmp_path, capsys):
    for split, counts in {"train": (40, 4), "val": (8, 8)}.items():
        for name, count in zip(("common", "rare"), counts, strict=True):
            (tmp_path / "data" / split / name).mkdir(parents=True)
            for index in range(count):  # all black, and no copies, since the splits differ in size
                Image.new("RGB", (16 + len(split),) * 2).save(tmp_path / f"data/{split}/{name}/{index}.png")
    options = {"recipe": "cifar", "epochs": 15, "batch_size": 44, "lr": 0.1, "n": 1, "validate_every": 15}
    result = train(tmp_path / "data", tmp_path / "run", balance=balance, input_size=(3, 8, 8), **options)
    assert result.evaluation.logits.softmax(1)[:, 1].mean() == pytest.approx(share, abs=0.1)
    assert ("balance option" in capsys.readouterr().err) == (balance == "none")
