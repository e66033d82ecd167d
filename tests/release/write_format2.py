"""How `format2/` was written, with commit 2e97b32 first on the path. It is never written again."""

import contextlib
import json
import pickle
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

import branchify
from branchify import stacking
from tests.release import networks, surface
from tests.support import UNet, randomise_scales
from tests.training.support import make_folder

FIXTURES = Path(__file__).parent / "format2"
SIZE = (3, 16, 16)
RUN = {"groups": (1, 2), "epochs": 2, "batch_size": 4, "lr": 0.02, "snapshots": 2}
BRANCHES = {"groups": (1, 2), "input_size": SIZE, "tolerance": 0.2, "seed": 0}


def write_runs():
    make_folder(Path("data/train"), 4)
    make_folder(Path("data/val"), 20, seed=1)
    make_folder(Path("unsplit"), 5, seed=2)
    result = branchify.train(surface.TINY, "data", "finished", **RUN)
    surface.printed_json("stack finished --pick stack-equal")
    branchify.train(surface.TINY, "unsplit", "divided", groups=(1, 2), epochs=20, batch_size=4, lr=0.02)
    folder = import_module("branchify.training.run_folder").RunFolder
    write = folder.write_checkpoint

    def write_and_stop(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(folder, "write_checkpoint", write_and_stop), contextlib.suppress(BaseException):
        branchify.train(surface.TINY, "data", "interrupted", **RUN)
    for file in Path().glob("*/run.json"):
        settings = json.loads(file.read_text())
        file.write_text(json.dumps(settings | {"data": Path(settings["data"]).name}, indent=2))
    for lock in Path().glob("*/.lock"):
        lock.unlink()
    return result


def write_models(trained):
    files = sorted(Path("data/val").glob("*/*.png"))
    batches = [(branchify.preprocess(trained, files), torch.arange(len(files)) // 20)]
    source, quick = randomise_scales(networks.tiny()).eval(), branchify.early_exit(trained, batches, 0.05)
    models = {
        "ensemble": branchify.transform(source, init="fit", data=batches, **BRANCHES),
        "predictor": branchify.calibrate(trained, batches, risk=0.3),
        "early_exit": quick,
        "calibrated_early_exit": branchify.calibrate(quick, batches, risk=0.3),
        "stack": stacking.stack(trained, "finished", [1, 3]),
        "segmenter": randomise_scales(branchify.transform(UNet(2, widths=(4, 8, 12)), **BRANCHES)),
    }
    for name, model in models.items():
        branchify.save(model.eval(), f"{name}.safetensors")
        torch.save(model, f"{name}.pt")
    torch.save(models["ensemble"].state_dict(), "fitted_state_dict.pth")
    models["fresh"] = randomise_scales(branchify.transform(networks.tiny(), **BRANCHES)).eval()
    torch.save(models["fresh"].state_dict(), "state_dict.pth")
    branchify.export(trained, "ensemble.onnx", members=True)
    for name in ("predictor", "early_exit"):
        branchify.export(models[name], f"{name}.onnx")
    for name in ("model", "best", "checkpoint", "predictor", "stack"):
        models[f"finished/{name}"] = branchify.load(f"finished/{name}.safetensors").eval()
    return models, batches


def outputs_of(models, images):
    for name, model in models.items():
        output = model(images)
        fields = output._asdict() if isinstance(output, tuple) else {"output": output}
        yield from ((f"{name}:{field}", tensor.detach().contiguous()) for field, tensor in fields.items())


def write_values(result, batches):
    evaluation = branchify.evaluate("finished", "data")
    values = {
        "result": result,
        "evaluation": evaluation,
        "report": branchify.audit(networks.tiny(), result.model),
        "loss": branchify.SelfDistillationLoss(2.0, 0.5, label_smoothing=0.1),
        "prediction": next(branchify.predict("finished", "data/val/red/0.png")),
        "decision": result.predictor(batches[0][0][:2]),
        "outputs": stacking.run(result.model, "finished", batches),
        "comparison": stacking.compare(result.model, "finished", batches),
    }
    documents = {name: values[name].to_dict() for name in ("evaluation", "report", "comparison")}
    Path("values.pickle").write_bytes(pickle.dumps(values))
    Path("values.json").write_text(
        json.dumps(documents | {"divided": branchify.evaluate("divided", "unsplit").names})
    )


def write_surface():
    for name, section in {"signatures": surface.signatures(), "flags": surface.flags()}.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        Path(f"surface_{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    FIXTURES.mkdir()
    with contextlib.chdir(FIXTURES):
        torch.manual_seed(0)
        run = write_runs()
        written, validation = write_models(branchify.load("divided/model.safetensors"))
        inputs = validation[0][0][::10].contiguous()
        save_file({"images": inputs, **dict(outputs_of(written, inputs))}, "expected.safetensors")
        write_values(run, validation)
        write_surface()
