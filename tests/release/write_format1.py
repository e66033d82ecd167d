"""How `format1/` was written, with commit d39fb15 first on the path. It is never written again."""

import contextlib
import json
import pickle
import shutil
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import timm
import torch
from safetensors.torch import save_file
from timm.models._efficientnet_builder import decode_arch_def
from torchvision.models import efficientnet, shufflenetv2

import branchify
from branchify import stacking
from tests.release import networks, surface
from tests.support import randomise_scales
from tests.training.support import make_folder

FIXTURES = Path(__file__).parent / "format1"
SIZE = (3, 32, 32)
RUN = {"groups": (1, 2), "epochs": 2, "batch_size": 4, "lr": 0.02, "snapshots": 2}


def sources():
    blocks = decode_arch_def([["ir_r1_k3_s2_e2_c8_se0.25"], ["ir_r2_k3_s2_e2_c16_se0.25"]])
    stages = [efficientnet.MBConvConfig(2, 3, 2, 8, 8, 1), efficientnet.MBConvConfig(2, 3, 2, 8, 16, 2)]
    narrow = {"dims": (4, 4, 8, 12), "depths": (1, 1, 1, 1), "kernel_sizes": 3, "drop_path_rate": 0.1}
    return {
        "timm_convnext": timm.create_model("convnext_tiny", num_classes=3, **narrow),
        "timm_efficientnet": timm.models.EfficientNet(blocks, 3, 16, stem_size=8, pad_type="same"),
        "torchvision_efficientnet": efficientnet.EfficientNet(stages, 0.2, num_classes=3, last_channel=16),
        "torchvision_shufflenet": shufflenetv2.ShuffleNetV2([1, 1, 2], [4, 8, 16, 32, 32], 3),
        "own": networks.OwnNet(),
    }


def write_models(images):
    outputs = {}

    def keep(name, model):
        outputs[name] = model.eval()(images)
        (torch.save if name.endswith(".pt") else branchify.save)(model, name)

    heads = {"own": "attention", "timm_convnext": "linear"}
    for name, source in sources().items():
        options = {"groups": (1, 2), "input_size": SIZE, "head": heads.get(name, "mean"), "seed": 0}
        ensemble = randomise_scales(branchify.transform(source, tolerance=0.2, **options))
        keep(f"{name}.safetensors", ensemble)
        if name in heads:
            keep(f"{name}.pt", ensemble)
    block = import_module("branchify.models.paper").PreActBlock(3, 4, 2, True)
    paper = torch.nn.Sequential(block, *networks.tiny()[3:5], torch.nn.Linear(4, 3))
    keep("paper_block.pt", randomise_scales(paper))

    Path("checkpoints").mkdir()
    for epoch in range(2):
        torch.save(randomise_scales(networks.tiny()).state_dict(), f"checkpoints/epoch{epoch}.pt")
    for name in ("stack.safetensors", "stack.pt"):
        keep(name, stacking.stack(networks.tiny(), "checkpoints", [1, 3]))
    return outputs


def write_runs(images):
    make_folder(Path("data/train"), 4)
    make_folder(Path("data/val"), 2, seed=1)
    result = branchify.train(surface.TINY, "data", "finished", **RUN)
    surface.printed_json("stack finished --pick stack-equal")
    folder = import_module("branchify.training.run_folder").RunFolder
    write = folder.write_checkpoint

    def write_and_stop(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(folder, "write_checkpoint", write_and_stop), contextlib.suppress(BaseException):
        branchify.train(surface.TINY, "data", "interrupted", **RUN)
    for file in Path().glob("*/run.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"data": "data"}, indent=2))
    files = (f"finished/{name}.safetensors" for name in ("model", "checkpoint", "stack"))
    outputs = {file: branchify.load(file).eval()(images) for file in files}
    return result, outputs | {"snapshots": stacking.average(result.model, "finished")(images)}


def write_pickles(result, images):
    batches = [(images, torch.tensor([0, 1]))] * 2
    values = {
        "result": result,
        "report": branchify.audit(networks.tiny(), result.model),
        "loss": branchify.SelfDistillationLoss(2.0, 0.5, label_smoothing=0.1),
        "outputs": stacking.run(networks.tiny(), "checkpoints", batches),
        "comparison": stacking.compare(networks.tiny(), "checkpoints", batches),
        "collector": stacking.Collector(networks.tiny(), "collected", 2),
    }
    Path("values.pickle").write_bytes(pickle.dumps(values))
    return {
        "evaluation": result.evaluation.to_dict(),
        "report": values["report"].to_dict(),
        "loss": values["loss"](result.evaluation.member_logits, result.evaluation.labels).item(),
        "comparison": values["comparison"].to_dict(),
    }


def write_surface():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
        keys = {
            name: sorted(surface.keys_of(surface.printed_json(c))) for name, c in surface.COMMANDS.items()
        }
    sections = {
        "signatures": surface.signatures(),
        "flags": surface.flags(),
        "json": keys,
    }
    for name, section in sections.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        Path(f"surface_{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    FIXTURES.mkdir()
    with contextlib.chdir(FIXTURES):
        torch.manual_seed(0)
        inputs = torch.randn(2, *SIZE)
        trained, of_runs = write_runs(inputs)
        expected = {"images": inputs} | write_models(inputs) | of_runs
        save_file({name: tensor.detach() for name, tensor in expected.items()}, "expected.safetensors")
        Path("values.json").write_text(json.dumps(write_pickles(trained, inputs)))
        write_surface()
