"""Measure BatchNorm statistics anew, as averaged weights need."""

from collections.abc import Collection

from torch import nn

from branchify.core.batches import Batches, read_batches
from branchify.core.running import run_batch
from branchify.errors import BranchifyError


def batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    kind = nn.modules.batchnorm._BatchNorm
    return [module for module in model.modules() if isinstance(module, kind) and module.track_running_stats]


def refresh_norms(model: nn.Module, data: Batches, frozen: Collection[nn.Module] = ()) -> None:
    """Set every BatchNorm's statistics, in place, from one pass over shuffled training batches.

    Dropout stays off, and each batch counts by its size. If the pass fails, nothing is changed.
    Name as `frozen` the norms that kept fixed statistics in training: the weights have learned to need those.
    """
    if not (norms := [norm for norm in batch_norms(model) if norm not in frozen]):
        return
    modes = {module: module.training for module in model.modules()}
    momenta = {norm: norm.momentum for norm in norms}
    before = {buffer: buffer.clone() for norm in norms for buffer in norm.buffers(recurse=False)}
    try:
        model.eval()
        seen = 0
        for inputs, *_ in read_batches(data):
            if len(inputs) < 2:
                continue  # one sample has no variance
            seen += len(inputs)
            for norm in norms:
                norm.training, norm.momentum = True, len(inputs) / seen
            run_batch(model, inputs)
        if not seen:
            raise BranchifyError("The data to refresh the norms on is empty. Give batches of two or more.")
    except BaseException:
        for buffer, value in before.items():
            buffer.copy_(value)
        raise
    finally:
        for module, mode in modes.items():
            module.training = mode
        for norm, momentum in momenta.items():
            norm.momentum = momentum
