"""Outputs that are not one row of logits an image, and labels that are not one class an image."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import branchify
from branchify import BranchifyError
from branchify.core.info import ModelInfo
from tests.support import Apply, UNet
from tests.training.support import COLOURS, FACTORY, make_folder, make_masks, on_a_cpu, tiny_net, train

pytestmark = on_a_cpu

TWICE_IN_TRAINING = Apply(lambda own, x: torch.stack([x, x], 1) if own.training else x)


def outputs_for(result, root):
    prepare = timm.data.create_transform(**result.model.preprocessing)
    return result.model(torch.stack([prepare(Image.open(root / name)) for name in result.evaluation.names]))


@pytest.fixture(scope="module")
def two_classes(tmp_path_factory):
    root, classes = tmp_path_factory.mktemp("two"), {name: COLOURS[name] for name in ("blue", "red")}
    make_folder(root / "train", 24, classes)
    make_folder(root / "val", 5, classes, seed=1)
    (root / "val/red/0.png").unlink()  # nine images, so the last batch of eight holds one
    return root


def yes_or_no(chance):
    return torch.stack([1 - chance.flatten(), chance.flatten()], 1)


@pytest.mark.parametrize(
    ("outputs", "ending", "as_probabilities"),
    [
        (2, nn.Softmax(1), lambda y: y),
        (2, Apply(lambda _, x: x.squeeze()), lambda y: y.softmax(1)),
        (2, nn.Sigmoid(), lambda y: y / y.sum(1, keepdim=True)),
        (1, nn.Sigmoid(), yes_or_no),
        (1, Apply(lambda _, x: x.squeeze()), lambda y: yes_or_no(y.sigmoid())),
        (2, Apply(lambda own, x: x if own.training else x.softmax(1)), lambda y: y),
        (1, Apply(lambda own, x: x if own.training else x.sigmoid()), yes_or_no),
    ],
    ids=[
        "softmax",
        "squeeze",
        "sigmoids",
        "one sigmoid",
        "one squeezed logit",
        "eval softmax",
        "eval sigmoid",
    ],
)
def test_any_ending_learns_and_is_scored_by_its_own_probabilities(
    outputs, ending, as_probabilities, two_classes, tmp_path
):
    model = nn.Sequential(*tiny_net(outputs), ending)
    result = train(
        two_classes,
        tmp_path,
        model,
        n=2,
        epochs=5,
        validate_every=5,
        batch_size=8,
        mix="mixup",
        balance="weights",
    )
    nll = F.nll_loss(
        as_probabilities(outputs_for(result, two_classes)).log(), result.evaluation.labels
    ).item()
    assert result.evaluation.scores()["nll"] == pytest.approx(nll, abs=1e-4)
    assert nll < 0.25  # a second softmax could not go below 0.31


def test_a_teacher_that_ends_in_a_softmax_teaches_the_same(data, tmp_path):
    teacher = tiny_net()
    plain, ended = (
        train(data, tmp_path / name, n=1, epochs=1, teacher=one).model.state_dict()
        for name, one in {"logits": teacher, "softmax": nn.Sequential(teacher, nn.Softmax(1))}.items()
    )
    torch.testing.assert_close(plain, ended, atol=1e-4, rtol=1e-4)


def test_a_teacher_sees_images_as_it_learned_them(data, tmp_path):
    seen, teacher = [], tiny_net()
    teacher.preprocessing = {"input_size": (3, 8, 8), "mean": (0,) * 3, "std": (1 / 255,) * 3}
    teacher.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    train(data, tmp_path / "run", n=1, epochs=1, teacher=teacher)
    middles = seen[-1][:, :, 2:6, 2:6].mean((2, 3)).sort(1).values
    assert seen[-1].shape == (12, 3, 8, 8) and (middles - torch.tensor([40, 40, 200])).abs().max() < 15
    teacher.class_names = ["cat", "dog", "eel"]
    with pytest.raises(BranchifyError, match="other classes"):
        train(data, tmp_path / "other", teacher=teacher)


@pytest.mark.parametrize("head", ["linear", "attention"])
def test_a_learned_head_is_trained_and_scored(head, data, tmp_path):
    before = train(data, tmp_path / "a", n=2, head=head, epochs=0).model
    result = train(data, tmp_path / "b", n=2, head=head, epochs=1, weight_decay=0)
    assert not any(map(torch.equal, before.head.parameters(), result.model.head.parameters()))
    torch.testing.assert_close(result.evaluation.logits, outputs_for(result, data))


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Images of any colour. Tags say which channels are bright, and numbers how bright, in odd units."""
    root, random = tmp_path_factory.mktemp("tables"), np.random.default_rng(0)
    tags, numbers = ["image,split,blue,red"], ["image,split,price,year"]
    for index in range(80):
        red, green, blue = colour = random.choice([40, 70, 180, 210], 3)
        pixels = random.normal(colour, 10, (16, 16, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(root / f"{index}.png")
        start = f"{index}.png,{'train' if index < 64 else 'val'}"
        tags.append(f"{start},{int(blue > 128)},{int(red > 128)}")
        numbers.append(f"{start},{red * 5000.5},{2000 + green / 100}")
    (root / "tags.csv").write_text("\n".join(tags))
    (root / "numbers.csv").write_text("\n".join(numbers))
    return root


def test_tags_are_learned_from_a_table(tables, tmp_path):
    result = branchify.train(
        FACTORY, tables / "tags.csv", tmp_path, n=1, epochs=10, validate_every=10, balance="weights"
    )
    assert (
        result.model.class_names == ["blue", "red"] and ModelInfo.of(result.model).task.kind == "multilabel"
    )
    assert torch.equal(outputs_for(result, tables) > 0, result.evaluation.labels > 0)


def test_numbers_are_learned_and_given_in_their_own_units(tables, tmp_path):
    result = branchify.train(
        FACTORY, tables / "numbers.csv", tmp_path / "run", n=2, epochs=12, validate_every=12
    )
    predicted, true = outputs_for(result, tables), result.evaluation.labels
    assert true[:, 0].min() > 200_000 and true[:, 1].min() > 2000
    assert ((predicted - true).square().mean(0) < 0.15 * true.var(0)).all()
    again = branchify.train(tmp_path / "run", tables / "numbers.csv", tmp_path / "again", epochs=0)
    torch.testing.assert_close(outputs_for(again, tables), predicted)


def test_numbers_are_validated_in_full_precision(tables, tmp_path):
    result = train(tables / "numbers.csv", tmp_path, n=1, epochs=1, precision="bf16-mixed")
    torch.testing.assert_close(result.evaluation.logits, outputs_for(result, tables))


def test_a_trained_classifier_turns_to_numbers_without_a_step(tables, tmp_path):
    torch.save(tiny_net(10).state_dict(), tmp_path / "old.pt")
    result = train(tables / "numbers.csv", tmp_path / "run", checkpoint=tmp_path / "old.pt", n=1, epochs=0)
    assert result.evaluation.scores()["r2"] > 0.8


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    return make_masks(tmp_path_factory.mktemp("masks"), 36)


@pytest.mark.parametrize(("outputs", "auxiliary"), [(2, True), pytest.param(1, False, marks=pytest.mark.zoo)])
def test_masks_are_learned(outputs, auxiliary, masks, tmp_path):
    options = {"n": 2, "input_size": (3, 16, 16), "batch_size": 8, "lr": 0.02, "weight_decay": 0}
    source = UNet(outputs, auxiliary=auxiliary)
    before = branchify.train(source, masks, tmp_path / "a", epochs=0, **options).model
    result = branchify.train(
        source, masks, tmp_path / "b", epochs=8, validate_every=8, balance="weights", **options
    )
    assert not any(map(torch.equal, before.parameters(), result.model.parameters()))
    logits = branchify.core.outputs.main_output(outputs_for(result, masks))
    found = logits[:, 0] > 0 if outputs == 1 else logits.argmax(1) == 1
    files = (masks / name.replace("images", "masks") for name in result.evaluation.names)
    true = torch.stack([torch.tensor(np.array(Image.open(file))) == 1 for file in files])
    assert 2 * (found & true).sum() / (found.sum() + true.sum()) > 0.9


def test_masks_keep_the_values_that_were_learned(tmp_path):
    data = make_masks(tmp_path / "data", 4)
    (data / "classes.txt").write_text("soil\nleaf\n")

    def renumber(change):
        for file in data.glob("masks/*"):
            Image.fromarray(change(np.array(Image.open(file)))).save(file)

    renumber(lambda mask: mask + 1)
    train(data, tmp_path / "run", UNet(2, widths=(8, 16, 32)), epochs=0)
    model = branchify.load(tmp_path / "run/model.safetensors").eval()
    image = data / "images/0.png"
    classes = model(branchify.preprocess(model, image))[0].argmax(0)
    drawn = next(branchify.predict(model, image)).prediction
    assert set(np.unique(drawn)) <= {1, 2} and np.isin(drawn - 1, classes.unique()).all()


def test_masks_in_folders_of_any_name_with_their_own_void(tmp_path):
    data = make_masks(tmp_path / "data", 4)
    for file in data.glob("masks/*"):
        Image.fromarray(np.where(np.eye(16), 2, np.array(Image.open(file))).astype(np.uint8)).save(file)
    (data / "images").rename(data / "scans"), (data / "masks").rename(data / "drawn")
    options = {"images": "scans", "masks": "drawn", "ignore_index": 2, "epochs": 0, "workers": 1}
    info = ModelInfo.of(train(data, tmp_path / "run", UNet(2, widths=(8, 16, 32)), **options).model)
    assert (info.mask_values, info.ignored_value) == ((0, 1), 2)


def test_what_does_not_suit_the_task_is_refused(tables, masks, data, tmp_path):
    numbers, tags = tables / "numbers.csv", tables / "tags.csv"
    for labels, options, message in [
        (numbers, {"mix": "mixup"}, "no true number"),
        (numbers, {"label_smoothing": 0.1}, "no labels to smooth"),
        (numbers, {"balance": "weights"}, "no classes to balance"),
        (numbers, {"head": "linear"}, "leave out head"),
        (tags, {"balance": "sampling"}, "Use balance='weights'"),
        (numbers, {"snapshots": 2}, "Leave out snapshots"),
        (tags, {"model": nn.Sequential(tiny_net(2), nn.Softmax(1))}, "ends in a softmax"),
        (masks, {}, "answers for each image, and the data labels each pixel"),
        (masks, {"model": nn.Conv2d(3, 2, 2, 2)}, "masks of 16x16 for images of 32x32"),
        (data, {"model": UNet(3)}, "answers for each pixel"),
        (data, {"model": nn.Sequential(tiny_net(), TWICE_IN_TRAINING)}, "deep supervision"),
        (data, {"task": "regression"}, "class folders"),
    ]:
        with pytest.raises(BranchifyError, match=message):
            train(labels, tmp_path / "run", **options)
        assert not (tmp_path / "run").exists()
