"""Every kind of model through every verb. Each gives the right result, or says what it is and what to do."""

import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import branchify
from branchify import BranchifyError, stacking
from branchify.core.info import ModelInfo
from branchify.workflows.image_model import open_model
from tests.cli.conftest import command
from tests.evaluation.support import prepared
from tests.release import networks
from tests.training.support import COLOURS, make_folder

__all__ = ["command"]

RUN = Path(__file__).parent / "release/format2/divided"  # of an ensemble that tells the three colours apart
WITH_MEMBERS = {"ensemble", "stack", "predictor", "optimized", "optimized predictor", "int8", "run"}
CALIBRATED = {"predictor", "optimized predictor", "calibrated onnx", "run"}
ENGINES = {"optimized", "optimized predictor", "int8"}
MODULES = ["plain", "ensemble", "stack", "early exit", "predictor", *sorted(ENGINES)]
FILES = ["plain", "ensemble", "stack", "early exit", "predictor", "onnx", "calibrated onnx", "run"]


class Models:
    """Each is made when it is first asked for."""

    def __init__(self, home):
        self.home, self.ensemble = home, branchify.load(RUN / "model.safetensors")
        self.photos = make_folder(home / "val", 25, seed=5)
        self.files = sorted(self.photos.glob("*/*.png"))
        self.labels = torch.arange(75) // 25
        self.info = ModelInfo.of(self.ensemble).with_changes(held_out_from=None)
        self.info.attach_to(self.ensemble)
        self.images = prepared(self.files, self.info.preprocessing)
        self.module, self.file = cache(self._module), cache(self._file)

    def batches(self, seed):
        """Other inputs for each step that fits something."""
        noise = np.random.default_rng(seed).normal(0, 0.1, self.images.shape)
        return [(self.images + torch.from_numpy(noise).float(), self.labels)]

    def _module(self, kind):
        example = self.images[:2]
        return {
            "plain": self._plain,
            "ensemble": lambda: self.ensemble,
            "stack": self._stack,
            "early exit": lambda: branchify.early_exit(self.ensemble, self.batches(1), 0.2),
            "predictor": lambda: branchify.calibrate(self.ensemble, self.batches(2)),
            "optimized": lambda: branchify.optimize(self.ensemble, example, engine="torch"),
            "optimized predictor": lambda: branchify.optimize(
                self.module("predictor"), example, engine="torch"
            ),
            "int8": lambda: branchify.optimize(
                self.ensemble, example, engine="onnxruntime", int8=self._shuffled()
            ),
        }[kind]()

    def _shuffled(self):
        order = torch.randperm(75, generator=torch.Generator().manual_seed(0))
        return [(self.images[order], self.labels[order])]

    def _plain(self):
        model = networks.tiny()
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(40):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(self.images), self.labels).backward()
            optimizer.step()
        return ModelInfo(class_names=tuple(COLOURS), preprocessing=self.info.preprocessing).attach_to(
            model.eval()
        )

    def _stack(self):
        for scale in (1.0, 1.01):
            state = {k: v * scale if k.endswith("bias") else v for k, v in self.ensemble.state_dict().items()}
            save_file(state, self.home / f"member{scale}.safetensors")
        return stacking.stack(self.ensemble, sorted(self.home.glob("member*")))

    def _file(self, kind):
        if kind == "run":
            run = shutil.copytree(RUN, self.home / "run")
            branchify.save(self.module("predictor"), run / "predictor.safetensors")
            return run
        if kind.endswith("onnx"):
            model = self.module("predictor" if kind in CALIBRATED else "ensemble")
            branchify.export(model, file := self.home / f"{kind}.onnx")
        else:
            branchify.save(self.module(kind), file := self.home / f"{kind}.safetensors")
        return file

    def assert_right(self, model):
        output = model(self.images)
        assert (output.label if isinstance(output, tuple) else output.argmax(1)).equal(self.labels)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    torch.manual_seed(0)
    return Models(tmp_path_factory.mktemp("kinds"))


def predict(given, kind, models, out):
    rows = list(branchify.predict(given, models.photos))
    assert [row.prediction for row in rows] == [file.parent.name for file in models.files]
    assert {row.accept is not None for row in rows} == {kind in CALIBRATED}


def evaluate(given, kind, models, out):
    scores = branchify.evaluate(given, models.photos).to_dict()
    assert (scores["images"], scores["accuracy"]) == (75, 1)
    assert len(scores["member_accuracy"]) == (2 if kind in WITH_MEMBERS else 1)
    assert ("calibrated" in scores) == (kind in CALIBRATED)


def preprocess(model, kind, models, out):
    torch.testing.assert_close(branchify.preprocess(model, models.files), models.images)


def calibrate(model, kind, models, out):
    models.assert_right(branchify.calibrate(model, models.batches(3)))


def early_exit(model, kind, models, out):
    models.assert_right(branchify.early_exit(model, models.batches(4)))


def optimize(model, kind, models, out):
    models.assert_right(branchify.optimize(model, models.images[:2], engine="torch"))


def export(model, kind, models, out):
    branchify.export(model, out / "model.onnx")
    models.assert_right(open_model(out / "model.onnx"))


def save(model, kind, models, out):
    branchify.save(model, out / "model.safetensors")
    models.assert_right(branchify.load(out / "model.safetensors"))


def load(file, kind, models, out):
    models.assert_right(loaded := branchify.load(file))
    assert isinstance(loaded, branchify.Predictor) == (kind in CALIBRATED)


def transform(model, kind, models, out):
    models.assert_right(branchify.transform(model, n=1, init="inherit"))


def audit(model, kind, models, out):
    report = branchify.audit(networks.tiny(), model)
    assert report.input_size == (3, 16, 16)
    assert report.params_ratio == pytest.approx(2 if kind == "stack" else 1, rel=0.1)


def train(given, kind, models, out):
    data = make_folder(out / "data/train", 4, seed=7).parent
    make_folder(data / "val", 2, seed=8)
    models.assert_right(
        branchify.train(given, data, out / "run", epochs=0, n=1 if kind == "plain" else None).model
    )


def stack(model, kind, models, out):
    branchify.save(model, out / "member.safetensors")
    models.assert_right(stacking.stack(model, out / "member.safetensors"))


OPTIMIZED = dict.fromkeys(ENGINES, "optimized.*made (from|of)")
ONNX = dict.fromkeys(("onnx", "calibrated onnx"), "ONNX file.*Give the run")
# Each verb, with the kinds that it refuses and what it says of them.
OF_MODULES = {
    predict: {},
    evaluate: {},
    preprocess: {},
    calibrate: {"optimized predictor": "optimized.*calibrated already.*made from"},
    early_exit: {"predictor": "calibrated.*exits first"} | dict.fromkeys(ENGINES, "optimized.*exits first"),
    optimize: OPTIMIZED,
    export: OPTIMIZED,
    save: OPTIMIZED,
    transform: OPTIMIZED
    | {"predictor": "calibrated.*Transform its", "stack": "stack.*member"}
    | {"ensemble": "ensemble.*made from", "early exit": "early exit.*Transform its"},
    audit: OPTIMIZED,
    train: OPTIMIZED | {"stack": "stack.*distil"},
    stack: OPTIMIZED | {"stack": "a stack.*members"},
}
OF_FILES = {predict: {}, evaluate: {}, load: ONNX, train: ONNX | {"stack": "stack.*distil"}}
COMMANDS = {
    "calibrate {file} --data {photos} --out {out}/new{suffix}": {},
    "export {file} --out {out}/new.pt2": ONNX | {"early exit": r"early exit as \.onnx"},
    "audit {file} --tolerance 0.3": ONNX | {"stack": "a stack.*audit one"},
    "stack {file} {file} --out {out}/new{suffix}": ONNX | {"stack": "a stack.*members"},
}


def cells(table, kinds):
    return [
        pytest.param(
            verb, kind, refusals.get(kind), id=f"{getattr(verb, '__name__', verb).split()[0]}-{kind}"
        )
        for kind in kinds
        for verb, refusals in table.items()
    ]


def check(verb, given, kind, refusal, models, out):
    if refusal is None:
        return verb(given, kind, models, out)
    with pytest.raises(BranchifyError, match=refusal):
        return verb(given, kind, models, out)


@pytest.mark.parametrize(("verb", "kind", "refusal"), cells(OF_MODULES, MODULES))
def test_a_module(verb, kind, refusal, models, tmp_path):
    check(verb, models.module(kind), kind, refusal, models, tmp_path)


@pytest.mark.parametrize(("verb", "kind", "refusal"), cells(OF_FILES, FILES))
def test_a_path(verb, kind, refusal, models, tmp_path):
    check(verb, models.file(kind), kind, refusal, models, tmp_path)


@pytest.mark.parametrize(("line", "kind", "refusal"), cells(COMMANDS, FILES))
def test_a_command(line, kind, refusal, models, tmp_path, command):
    file = models.file(kind)
    places = {"file": file, "photos": models.photos, "out": tmp_path, "suffix": file.suffix or ".safetensors"}
    status, printed, error = command(*(word.format(**places) for word in line.split()))
    if refusal:
        assert status == 2 and re.search(refusal, error)
        return
    assert status == 0, error
    if line.startswith("audit"):
        assert "PASS" in printed and "3x16x16" in printed
    elif (written := next(tmp_path.glob("new.*"))).suffix == ".pt2":
        output = torch.export.load(written).module()(models.images)
        assert (output["label"] if kind in CALIBRATED else output.argmax(1)).equal(models.labels)
    else:
        models.assert_right(open_model(written))
