"""Starting from weights that the user has trained."""

import json
import warnings
from argparse import Namespace

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import branchify
from branchify import BranchifyError
from branchify.core.info import ModelInfo
from tests.support import same_weights, small_net
from tests.training.support import COLOURS, FACTORY, make_folder, on_a_cpu, tiny_net, train

HALVES = {"input_size": (3, 16, 16), "mean": (0.5,) * 3, "std": (0.5,) * 3}
AS_IT_IS = {"epochs": 0, "n": 1, "init": "inherit"}


def inputs(data, names, **preprocessing):
    prepare = timm.data.create_transform(**{"crop_pct": 1.0, "interpolation": "bilinear"} | preprocessing)
    return torch.stack([prepare(Image.open(data / name)) for name in names])


def assert_scored_as(result, model, data, **preprocessing):
    expected = model.eval()(inputs(data, result.evaluation.names, **preprocessing))
    torch.testing.assert_close(result.evaluation.logits, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, train(data, folder, epochs=6, n=2, snapshots=2, validate_every=6)


WRITERS = {
    "state.pt": torch.save,
    "state.safetensors": save_file,
    "lightning.ckpt": lambda state, path: torch.save(
        {"state_dict": {f"net.{k}": v for k, v in state.items()}, "hyper_parameters": Namespace(lr=1)}, path
    ),
}


@on_a_cpu
@pytest.mark.parametrize("name", WRITERS)
def test_no_epochs_convert_and_score_the_checkpoint(name, data, tmp_path):
    trained = tiny_net()
    WRITERS[name](trained.state_dict(), tmp_path / name)
    result = train(data, tmp_path / "run", checkpoint=tmp_path / name, mean=[0.5], std=[0.5], **AS_IT_IS)
    assert_scored_as(result, trained, data, **HALVES)
    assert same_weights(branchify.load(tmp_path / "run/model.safetensors"), result.model)
    assert result.best_epoch is None


def test_with_enough_images_the_branches_are_fitted_and_predict_as_the_checkpoint(tmp_path):
    data = make_folder(tmp_path / "data", 40)
    trained = tiny_net().train()
    images = inputs(data, [f"{name}/{index}.png" for name in COLOURS for index in range(8)], **HALVES)
    for _ in range(30):  # the norms learn the images' statistics
        trained(images)
    torch.save(trained.state_dict(), tmp_path / "old.pt")
    start = {"checkpoint": tmp_path / "old.pt", "mean": [0.5], "std": [0.5], "epochs": 0, "n": 2}
    fitted, inherited = (
        nn.functional.mse_loss(
            train(data, tmp_path / name, **start, init=init).model(images), trained.eval()(images)
        )
        for name, init in {"default": None, "inherited": "inherit"}.items()
    )
    assert json.loads((tmp_path / "default/run.json").read_text())["init"] == "fit"
    assert fitted < inherited / 10


def test_a_trained_module_is_kept_without_being_told(data, tmp_path):
    trained, labels = tiny_net(), torch.arange(3).repeat_interleave(4)
    images = inputs(data, [f"train/{name}/{index}.png" for name in COLOURS for index in range(4)], **HALVES)
    optimizer = torch.optim.Adam(trained.parameters(), 0.01)
    for _ in range(40):
        nn.functional.cross_entropy(trained(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_scored_as(
        train(data, tmp_path / "plain", trained, epochs=0, n=1, **HALVES), trained, data, **HALVES
    )
    branched = train(data, tmp_path / "branched", trained, epochs=0, n=2, compare=True, **HALVES)
    assert branched.evaluation.scores()["accuracy"] == branched.plain_evaluation.scores()["accuracy"] == 1


def test_the_averaged_or_the_raw_weights_can_be_chosen(data, tmp_path):
    raw, averaged = tiny_net(), tiny_net()
    torch.save(
        {"state_dict": raw.state_dict(), "state_dict_ema": averaged.state_dict()}, tmp_path / "last.pt"
    )
    for ema, model in ((False, raw), (True, averaged)):
        result = train(data, tmp_path / str(ema), checkpoint=tmp_path / "last.pt", ema=ema, **AS_IT_IS)
        assert torch.equal(result.model.trunk.stage1[0].weight, model.stage1[0].weight)


@pytest.mark.parametrize("saved_whole", [False, True])
def test_other_classes_get_a_last_layer_that_is_fitted_at_once(saved_whole, data, tmp_path):
    trained, file = tiny_net(10), tmp_path / "old.safetensors"
    branchify.save(trained, file) if saved_whole else save_file(trained.state_dict(), file)
    result = train(data, tmp_path / "run", checkpoint=file, **AS_IT_IS)
    assert torch.equal(result.model.trunk.stage1[0].weight, trained.stage1[0].weight)
    assert result.model.num_classes == 3 and result.evaluation.scores()["accuracy"] == 1


def test_a_library_model_takes_its_channels_from_the_checkpoint(data, tmp_path):
    trained = timm.create_model("test_resnet", in_chans=1, num_classes=3)
    torch.save(trained.state_dict(), tmp_path / "grey.pt")
    model = train(data, tmp_path / "run", "test_resnet", checkpoint=tmp_path / "grey.pt", **AS_IT_IS).model
    assert model.preprocessing["input_size"] == (1, 160, 160)
    assert torch.equal(model.trunk.conv1.get_submodule("0").weight, trained.conv1[0].weight)


def test_a_run_goes_on_from_its_folder_its_file_or_a_snapshot(finished, data, tmp_path):
    folder, first = finished
    *_, snapshot = sorted((folder / "snapshots").iterdir())
    starts = [{"model": folder}, {"checkpoint": folder}, {"checkpoint": snapshot}, {"model": first.model}]
    for index, start in enumerate(starts):
        again = train(data, tmp_path / str(index), epochs=0, **start).model
        assert same_weights(again, first.model) and again.preprocessing == first.model.preprocessing
    further = train(data, tmp_path / "further", checkpoint=folder, epochs=1, lr=1e-3)
    assert not same_weights(further.model, first.model) and further.evaluation.scores()["accuracy"] == 1
    assert json.loads((tmp_path / "further/run.json").read_text())["recipe"] == "finetune"


@on_a_cpu
def test_known_classes_keep_their_outputs_in_their_new_places(finished, tmp_path):
    folder, first = finished
    fewer = make_folder(tmp_path / "data", 4, {"Red": COLOURS["red"], "green": COLOURS["green"]})
    model, images = (
        train(fewer, tmp_path / "run", checkpoint=folder, epochs=0).model,
        torch.randn(2, 3, 16, 16),
    )
    assert model.class_names == ["Red", "green"]
    torch.testing.assert_close(model(images), first.model(images)[:, [2, 1]])


def test_as_many_classes_under_other_names_are_new_classes(finished, tmp_path):
    renamed = make_folder(tmp_path / "data", 10, dict(zip("cab", COLOURS.values(), strict=True)))
    assert (
        train(renamed, tmp_path / "run", checkpoint=finished[0], epochs=0).evaluation.scores()["accuracy"]
        == 1
    )


def test_a_start_that_cannot_work_is_refused_and_leaves_no_run(finished, data, tmp_path):
    folder, first = finished
    torch.save(small_net(classes=3).state_dict(), tmp_path / "wider.pt")
    torch.save(tiny_net().state_dict() | {"fc.bias": torch.full((3,), torch.nan)}, tmp_path / "nan.pt")
    branchify.save(branchify.stacking.stack(first.model, folder), tmp_path / "stack.safetensors")
    for options, message in [
        ({"checkpoint": tmp_path / "none.pt"}, "does not exist"),
        ({"checkpoint": tmp_path / "wider.pt"}, "another architecture"),
        ({"checkpoint": tmp_path / "nan.pt"}, "NaN or infinity in fc.bias"),
        ({"checkpoint": tmp_path / "stack.safetensors"}, "is a stack"),
        ({"checkpoint": folder, "n": 3}, "keeps its branches. Leave out n="),
        ({"checkpoint": folder, "compare": True}, "no plain one"),
    ]:
        with pytest.raises(BranchifyError, match=message):
            train(data, tmp_path / "run", **options)
        assert not (tmp_path / "run").exists()
    with pytest.raises(BranchifyError, match="which it starts from"):
        train(data, folder, checkpoint=folder, overwrite=True)


def test_resuming_needs_the_same_checkpoint(data, tmp_path):
    file = tmp_path / "start.pt"
    torch.save(tiny_net().state_dict(), file)
    train(data, tmp_path / "run", FACTORY, checkpoint=file, **AS_IT_IS)
    torch.save(tiny_net().state_dict(), file)
    with pytest.raises(BranchifyError, match="checkpoint was"):
        train(data, tmp_path / "run", FACTORY, checkpoint=file, resume=True, **AS_IT_IS)


@on_a_cpu
@pytest.mark.parametrize("kept_in", ["preprocessing", "pretrained_cfg"])
def test_a_trained_model_keeps_its_own_preprocessing(kept_in, tmp_path):
    data, trained = make_folder(tmp_path / "data", 3), nn.Sequential(*tiny_net())
    own = {"input_size": (3, 8, 24), "mean": (0.2,) * 3, "std": (0.7,) * 3}
    own |= {"crop_pct": 0.8, "interpolation": "bicubic", "crop_mode": "squash"}
    setattr(trained, kept_in, own)
    branchify.save(trained, tmp_path / "trained.safetensors")
    result = train(data, tmp_path / "run", tmp_path / "trained.safetensors", pretrained=True, **AS_IT_IS)
    assert ModelInfo.of(result.model).preprocessing.timm_arguments() == own
    assert_scored_as(result, trained, data, **own)


@on_a_cpu
def test_a_checkpoint_from_timm_keeps_its_numbering_and_its_crop(tmp_path):
    data = make_folder(tmp_path / "data", 8, dict(zip(("9", "10", "b"), COLOURS.values(), strict=True)))
    trained = tiny_net().eval()
    torch.save(trained.state_dict(), tmp_path / "old.pt")
    given = HALVES | {"crop_pct": 0.8}
    result = train(
        data, tmp_path / "run", checkpoint=tmp_path / "old.pt", class_order="timm", **given, **AS_IT_IS
    )
    index_of = timm.data.ImageDataset(str(data)).reader.class_to_idx
    outputs = trained(inputs(data, result.evaluation.names, **given))
    expected = outputs[:, [index_of[name] for name in result.model.class_names]]
    torch.testing.assert_close(result.evaluation.logits, expected, atol=1e-4, rtol=1e-4)


def test_thresholds_are_left_behind_with_the_start(finished, data, tmp_path):
    model, images, labels = finished[1].model, torch.randn(64, 3, 16, 16), torch.arange(64) % 3
    with warnings.catch_warnings(action="ignore"):
        quick = branchify.early_exit(model, [(images, labels)])
        predictor = branchify.calibrate(model, [(images, labels)])
    for name, start in {"quick": quick, "predictor": predictor}.items():
        branchify.save(start, file := tmp_path / f"{name}.safetensors")
        again = train(data, tmp_path / name, None, checkpoint=file, epochs=0).model
        assert same_weights(again, model) and ModelInfo.of(again).calibration is None


def test_a_trained_module_of_other_classes_gets_a_new_last_layer(data, tmp_path):
    trained = tiny_net(10)
    result = train(data, tmp_path, trained, pretrained=True, **AS_IT_IS)
    assert result.evaluation.scores()["accuracy"] == 1 and trained.fc.out_features == 10


def test_a_class_order_that_is_in_doubt_is_asked_for(tmp_path):
    data = make_folder(tmp_path / "data", 4, dict(zip(("9", "10", "b"), COLOURS.values(), strict=True)))
    with pytest.raises(BranchifyError, match="class_order="):
        train(data, tmp_path / "run", tiny_net(), pretrained=True, **AS_IT_IS)


@on_a_cpu
def test_one_logit_is_turned_round_with_its_two_classes(tmp_path):
    data = make_folder(tmp_path / "data", 8, {"Yes": COLOURS["red"], "no": COLOURS["blue"]})
    trained = tiny_net(1).eval()
    torch.save(trained.state_dict(), tmp_path / "old.pt")
    start = {"checkpoint": tmp_path / "old.pt", "class_order": "timm"}
    model = train(data, tmp_path / "run", tiny_net(1), **start, **HALVES, **AS_IT_IS).model
    images = inputs(data, ["Yes/0.png", "no/0.png"], **HALVES)
    assert model.class_names == ["Yes", "no"]
    torch.testing.assert_close(model(images).sigmoid(), 1 - trained(images).sigmoid())
