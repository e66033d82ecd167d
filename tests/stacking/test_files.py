"""Checkpoints as other trainers write them."""

import argparse
import datetime
import os
import shutil
import zipfile
from math import nan
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.utils import CheckpointSaver, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel

import branchify
from branchify import BranchifyError, stacking
from tests.stacking.support import batches, net, value_of, write


class Options:
    def __init__(self):
        self.rate = 0.1


def prefixed(prefix):
    return lambda state: {prefix + name: tensor for name, tensor in state.items()}


def converted(convert):
    return lambda state: {name: convert(t) if t.is_floating_point() else t for name, t in state.items()}


def saved_with(changes):
    return lambda path: torch.save(net().state_dict() | changes, path)


def with_a_flipped_bit(path):
    torch.save(net(3).state_dict(), path)
    threes = np.float32([3] * 32).tobytes()
    path.write_bytes(path.read_bytes().replace(threes, b"\1" + threes[1:]))


CLUTTER = {
    "args": argparse.Namespace(out=Path("runs"), when=datetime.datetime(2020, 1, 1)),
    "options": Options(),
    "best": np.float32(0.5),
    "history": np.arange(3),
    "random": np.random.get_state(),
}
SHAPES = {
    "bare": lambda state: state,
    **{
        key: lambda state, key=key: {key: state} for key in ("state_dict", "model", "model_state_dict", "net")
    },
    **{
        prefix: prefixed(prefix) for prefix in ("module.", "module._orig_mod.", "net._orig_mod.", "backbone.")
    },
    "extra keys": lambda state: {**state, "criterion.weight": torch.ones(3)},
    "half": lambda state: {name: t.half() if t.is_floating_point() else t for name, t in state.items()},
    "no counter": lambda state: {name: t for name, t in state.items() if t.is_floating_point()},
    "float8": converted(lambda tensor: tensor.to(torch.float8_e5m2)),
    "sparse": converted(torch.Tensor.to_sparse),
    "sparse rows": converted(lambda tensor: tensor.to_sparse_csr() if tensor.ndim == 2 else tensor),
    "quantized": converted(lambda tensor: torch.quantize_per_tensor(tensor, 0.25, 0, torch.qint8)),
    "cluttered": lambda state: {"model": state, **CLUTTER},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_usual_shape_of_file_gives_the_same_average(shape, tmp_path):
    result = stacking.average(net(), write(tmp_path, [net(1), net(2)], SHAPES[shape]))
    assert value_of(result) == 1.5 and result[0].weight.dtype == torch.float32


def test_wrappers_and_formats_may_be_mixed(tmp_path):
    torch.save(AveragedModel(net(1)).state_dict(), tmp_path / "1.pt")
    torch.save(torch.compile(nn.DataParallel(net(2)), backend="eager").state_dict(), tmp_path / "2.PTH")
    save_file(net(3).state_dict(), tmp_path / "3.safetensors")
    torch.save(net(6).state_dict(), tmp_path / "4.pt", _use_new_zipfile_serialization=False)
    for name in ("._1.pt", "log.txt"):
        (tmp_path / name).write_text("not a checkpoint")
    assert value_of(stacking.average(nn.DataParallel(net()), tmp_path)) == 3


def test_module_may_be_the_users_own_name(tmp_path):
    def own(value):
        return nn.ModuleDict({"module": net(value)})

    assert value_of(stacking.average(own(0), write(tmp_path, [own(1), own(2)], prefixed("module.")))) == 1.5


def test_a_file_saved_on_a_gpu_opens_without_one(tmp_path):
    (path,) = write(tmp_path, [net(2)])
    with zipfile.ZipFile(path) as on_cpu, zipfile.ZipFile(tmp_path / "gpu.pt", "w") as on_gpu:
        for name in on_cpu.namelist():
            on_gpu.writestr(name, on_cpu.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:7"))
    assert b"cuda:7" in (tmp_path / "gpu.pt").read_bytes()
    assert value_of(stacking.average(net(), tmp_path / "gpu.pt")) == 2


def test_a_timm_folder_counts_each_checkpoint_once_and_says_that_it_took_the_ema(tmp_path):
    model, ema = net(), ModelEmaV3(net())
    optimizer = torch.optim.AdamW(model.parameters())
    saver = CheckpointSaver(
        model, optimizer, argparse.Namespace(model="net"), ema, checkpoint_dir=str(tmp_path)
    )
    for epoch, value in enumerate((0, 3, 6)):
        model.load_state_dict(net(value).state_dict())
        ema.module.load_state_dict(net(10 + value).state_dict())
        saver.save_checkpoint(epoch, metric=epoch)
    assert len(list(tmp_path.iterdir())) == 5
    raw = stacking.average(net(), tmp_path, ema=False)
    assert value_of(raw) == 3 and raw[1].num_batches_tracked.dtype == torch.int64
    with pytest.warns(UserWarning, match="Using the EMA weights"):
        assert value_of(stacking.average(net(), tmp_path)) == 13
    assert value_of(stacking.average(net(), tmp_path, [0, 0, 1], ema=True)) == 16


def test_a_folder_is_read_in_the_order_of_training_and_without_copies(tmp_path):
    paths = write(tmp_path, [net(value) for value in range(11)])
    shutil.copy(paths[3], tmp_path / "best.pt")
    assert list(map(value_of, stacking.stack(net(), tmp_path).members)) == list(range(11))


def test_two_sets_of_weights_need_a_key(tmp_path):
    torch.save({"student": net(1).state_dict(), "teacher": net(2).state_dict()}, tmp_path / "both.pt")
    with pytest.raises(BranchifyError, match="'student' and 'teacher'"):
        stacking.average(net(), tmp_path)
    assert value_of(stacking.average(net(), tmp_path, key="teacher")) == 2


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_file_is_never_run(zipped, tmp_path):
    content = {"model": net().state_dict(), "extra": MakesAFolder(tmp_path / "made")}
    torch.save(content, tmp_path / "bad.pt", _use_new_zipfile_serialization=zipped)
    allowed = set(torch.serialization.get_safe_globals())
    with pytest.raises(BranchifyError, match=r"bad\.pt"):
        stacking.average(net(), tmp_path)
    assert not (tmp_path / "made").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


FAULTS = {
    "is cut short": lambda path: path.write_bytes(path.read_bytes()[:900]),
    "is of another architecture: its 3.weight": lambda path: torch.save(net(classes=5).state_dict(), path),
    "is of another architecture: it has 4.weight": lambda path: torch.save(
        net().append(nn.Linear(3, 3)).state_dict(), path
    ),
    "lacks the key 1.bias": lambda path: torch.save(
        {name: tensor for name, tensor in net().state_dict().items() if name != "1.bias"}, path
    ),
    "has NaN or infinity in 0.weight": lambda path: torch.save(net(nan).state_dict(), path),
    "holds no state dict": lambda path: torch.save(net(), path),
    "is damaged: .* does not match its checksum": with_a_flipped_bit,
    "has no values for 3.bias": saved_with({"3.bias": torch.empty(3, device="meta")}),
    "holds 3.bias as torch.int8": saved_with({"3.bias": torch.tensor([-90, 3, 127], dtype=torch.int8)}),
    "holds 3.bias as torch.complex64": saved_with({"3.bias": torch.ones(3) * 1j}),
    "holds float8 weights with scales": saved_with(
        {"3.weight": torch.ones(3, 8).to(torch.float8_e4m3fn), "3.weight_scale": torch.tensor(0.1)}
    ),
    "does not exist": Path.unlink,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_names_the_file_and_the_cause(cause, tmp_path):
    paths = write(tmp_path, [net(), net()])
    FAULTS[cause](paths[1])
    with pytest.raises(BranchifyError, match=f"epoch1.pt {cause}"):
        stacking.stack(net(), paths)


def test_a_file_saved_without_checksums_is_read(tmp_path, request):
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.serialization.set_crc32_options(False)
    assert value_of(stacking.average(net(), write(tmp_path, [net(1), net(2)]))) == 1.5


@pytest.mark.filterwarnings("ignore:.*(far apart|constant guess)")
def test_lazy_layers_take_their_shapes_from_the_files(tmp_path):
    lazy = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(3))
    model, x = net(), torch.randn(5, 4)
    paths = write(tmp_path, [model])
    torch.testing.assert_close(stacking.average(lazy, paths)(x), model(x))
    torch.testing.assert_close(stacking.stack(lazy, paths)(x), model(x).log_softmax(1))
    best = stacking.compare(lazy, paths, batches()).build()
    branchify.save(best, tmp_path / "best.safetensors")
    torch.testing.assert_close(branchify.load(tmp_path / "best.safetensors")(x), model(x))
    assert lazy[0].has_uninitialized_params()
    with pytest.raises(BranchifyError, match=r"epoch0\.pt"):
        stacking.average(lazy, write(tmp_path, [lazy]))


def test_complex_weights_are_averaged(tmp_path):
    def layer(value):
        return nn.ParameterDict({"weight": torch.full((2, 2), value)})

    assert (
        stacking.average(layer(0j), write(tmp_path, [layer(3 + 1j), layer(3 + 2j)]))["weight"] == 3 + 1.5j
    ).all()


def test_an_ensemble_of_other_widths_is_told_of_the_first_releases(ensemble, tmp_path):
    paths = write(tmp_path, [ensemble], lambda state: state | {"branches.0.fc.weight": torch.ones(10, 5)})
    with pytest.raises(BranchifyError, match=r'branches\.0\.fc\.weight is \(10, 5\).*widths="legacy"'):
        stacking.average(ensemble, paths)


def test_a_deeper_network_with_the_same_names_is_refused(tmp_path):
    def resnet(blocks):
        return timm.models.ResNet(timm.models.resnet.BasicBlock, (1, blocks, 1, 1), channels=(8, 8, 8, 8))

    with pytest.raises(BranchifyError, match=r"it has layer2\.1"):
        stacking.average(resnet(1), write(tmp_path, [resnet(2)]))


def test_recorded_losses_may_be_numbers_of_any_kind_but_not_nan(tmp_path):
    losses = iter([1, np.float32(2), torch.tensor(4.0, requires_grad=True), nan])
    paths = write(tmp_path, [net()] * 4, lambda state: {"model": state, "loss": next(losses)})
    assert stacking.recorded_losses(paths[:3]) == [1, 2, 4]
    with pytest.raises(BranchifyError, match=r"epoch3\.pt records a loss of nan"):
        stacking.recorded_losses(paths)
