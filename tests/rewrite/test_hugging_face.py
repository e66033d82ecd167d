"""The CNNs of transformers, against the source, its image processors and its Trainer."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image

import branchify
from branchify import BranchifyError
from branchify.zoo.by_name import build_for_training
from branchify.zoo.hugging_face import preprocessing_of
from tests.support import assert_parity, assert_same_outputs, randomise_scales, with_quick

SIZE, NAMES = (3, 64, 64), {0: "cat", 1: "dog", 2: "eel"}
WIDTHS = {"hidden_sizes": [32, 64, 96, 192], "depths": [1, 1, 1, 2]}
CONFIGS = {
    "ResNet": WIDTHS | {"embedding_size": 16},
    "ConvNext": WIDTHS,
    "ConvNextV2": WIDTHS,
    "RegNet": WIDTHS | {"groups_width": 8},
    "MobileNetV1": {"depth_multiplier": 0.25},
    "MobileNetV2": {"depth_multiplier": 0.35},
    "EfficientNet": {"width_coefficient": 0.5, "depth_coefficient": 0.5, "hidden_dim": 640},
}


def classifier(family="ResNet", **options):
    config = getattr(hf, f"{family}Config")(**CONFIGS[family], **{"id2label": NAMES} | options)
    return hf.AutoModelForImageClassification.from_config(config)


@pytest.fixture
def folder(tmp_path):
    classifier().save_pretrained(tmp_path / "model")
    hf.ConvNextImageProcessor(size={"shortest_edge": 64}).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("family", with_quick(list(CONFIGS), "ResNet", "ConvNext"))
def test_a_classifier_is_called_as_its_source_is(family, tmp_path):
    source = randomise_scales(classifier(family)).eval()
    batch = {"pixel_values": torch.randn(3, 3, 64, 96), "labels": torch.tensor([2, -100, 1])}
    single, expected = branchify.transform(source, n=1, init="inherit", input_size=SIZE), source(**batch)
    assert type(single(**batch)) is type(expected)
    torch.testing.assert_close(dict(single(**batch)), dict(expected))
    torch.testing.assert_close(single(**batch, return_dict=False), source(**batch, return_dict=False))

    ensemble = branchify.transform(source, init="fresh", input_size=SIZE)
    assert_parity(source, ensemble, SIZE)
    assert ensemble.class_names == list(NAMES.values()) and ensemble.config.id2label == NAMES
    output = ensemble(**batch)
    torch.testing.assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits, batch["labels"]))
    torch.testing.assert_close(output.logits, ensemble(batch["pixel_values"], members=True).logits.mean(0))
    branchify.save(ensemble, tmp_path / "file")
    loaded = branchify.load(tmp_path / "file")(**batch)
    assert type(loaded) is type(expected)
    assert_same_outputs(dict(loaded), dict(output))
    ensemble.train()(**batch).loss.backward()
    assert all(parameter.grad is not None for parameter in ensemble.parameters())
    with pytest.raises(BranchifyError, match="without output_hidden_states"):
        ensemble(**batch, output_hidden_states=True)


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({}, torch.tensor([[0.0, 1, 1], [1, 0, 0]])),
        ({"problem_type": "regression"}, torch.tensor([[0.5, 1, -2], [1, 0, 3]])),
        ({"id2label": {0: "age"}}, torch.tensor([0.5, 3])),
    ],
)
def test_tags_and_numbers_get_the_sources_loss(options, labels):
    source, images = classifier(**options).eval(), torch.randn(2, *SIZE)
    single = branchify.transform(source, n=1, init="inherit", input_size=SIZE)
    torch.testing.assert_close(single(images, labels).loss, source(images, labels).loss)


def test_a_model_as_it_loads_is_fitted_and_trains_under_trainer(folder, tmp_path):
    source = hf.AutoModelForImageClassification.from_pretrained(folder)
    labels = torch.arange(24) % 3
    images = torch.randn(24, *SIZE) + 2 * torch.eye(3)[labels, :, None, None]
    rows = [
        {"pixel_values": image, "labels": label, "note": "unused"}
        for image, label in zip(images, labels, strict=True)
    ]
    ensemble = branchify.transform(source, data=[{"pixel_values": images}], split="resnet.encoder.stages.3")
    assert ensemble.preprocessing["input_size"] == SIZE and ensemble.preprocessing["crop_pct"] == 0.875

    settings = {"max_steps": 15, "save_steps": 15, "learning_rate": 3e-3, "use_cpu": True, "report_to": []}
    trainer = hf.Trainer(ensemble, hf.TrainingArguments(tmp_path / "run", **settings), train_dataset=rows)
    before = trainer.evaluate(rows)["eval_loss"]
    trainer.train()
    assert trainer.evaluate(rows)["eval_loss"] < before
    assert trainer.predict(rows).predictions.shape == (24, 3)
    trainer.train(resume_from_checkpoint=True)


def test_a_shared_classifier_is_written_by_safetensors(tmp_path):
    from safetensors.torch import load_file, save_file

    source = classifier(id2label={index: str(index) for index in range(300)})
    ensemble = branchify.transform(source, split="resnet.encoder.stages.3.layers.1", input_size=SIZE)
    assert ensemble.plan.tail
    save_file(ensemble.state_dict(), tmp_path / "weights")
    ensemble.load_state_dict(load_file(tmp_path / "weights"))


def test_a_backbone_gives_its_own_output_class():
    source = hf.ResNetBackbone(hf.ResNetConfig(**CONFIGS["ResNet"], out_indices=[2, 4])).eval()
    backbone, images = branchify.transform(source, input_size=SIZE), torch.randn(2, *SIZE)
    ours, theirs = backbone(pixel_values=images), source(images)
    assert type(ours) is type(theirs) and backbone.channels == source.channels
    assert_same_outputs(ours.feature_maps[0], theirs.feature_maps[0])
    assert ours.feature_maps[1].shape == theirs.feature_maps[1].shape


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {}),
        ("MobileNetV2", {}),
        ("EfficientNet", {"image_std": [0.4, 0.5, 0.6]}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False}),
    ],
)
def test_the_preprocessing_gives_the_image_processors_pixels(family, settings):
    processor = getattr(hf, f"{family}ImageProcessor")(**settings)
    coarse = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize((400, 300), Image.Resampling.BICUBIC)
    ours = timm.data.create_transform(**preprocessing_of(processor).timm_arguments())(image)
    theirs = processor(image, return_tensors="pt").pixel_values[0]
    assert (ours - theirs).abs().mean() < 0.02 * theirs.std()


def test_a_name_on_the_hub_is_a_model(folder, monkeypatch):
    """A cache that holds it stands in for the hub."""
    repository = folder.parent / "cache/models--someone--tiny"
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    theirs = hf.AutoModelForImageClassification.from_pretrained(folder).state_dict()
    folder.rename(repository / "snapshots" / ("0" * 40))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    model = build_for_training("someone/tiny", 5, None, pretrained=True)
    first = next(iter(theirs))
    assert torch.equal(model.state_dict()[first], theirs[first])
    assert model(torch.randn(2, *SIZE)).logits.shape == (2, 5) and model.preprocessing["input_size"] == SIZE
    data = Path(__file__).parents[1] / "release/format2/data"
    branchify.train("someone/tiny", data, out=folder.parent / "run", pretrained=True, epochs=1)
    assert {found.prediction for found in branchify.predict(folder.parent / "run", data)} <= {
        "red",
        "green",
        "blue",
    }
    with pytest.raises(BranchifyError, match="someone/else does not exist"):
        build_for_training("someone/else", 5, None, pretrained=True)
