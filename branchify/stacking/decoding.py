"""Sparse, quantized and 8-bit tensors as the plain values that they stand for."""

from pathlib import Path

import torch
from torch import Tensor

from branchify.errors import BranchifyError, summarise
from branchify.stacking.matching import State

_CODES = (torch.int8, torch.uint8)  # in a weight's place these are quantized, with the scale kept elsewhere


def decoded(path: Path, found: State, slots: State, all_tensors: State) -> State:
    """`found` is the file's tensor for each of the model's `slots`, out of `all_tensors`."""
    for name, tensor in found.items():
        slot = slots[name]
        is_code = tensor.dtype in _CODES and slot.is_floating_point()
        if is_code or (tensor.is_complex() and not slot.is_complex()):
            raise BranchifyError(
                f"{path} holds {name} as {tensor.dtype}, and the model as {slot.dtype}. "
                "Convert it with the library that made it, and save that."
            )
    if any(map(_is_float8, found.values())):
        _refuse_scales(path, found, all_tensors)
    return {name: _plain(path, name, tensor) for name, tensor in found.items()}


def _is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def _refuse_scales(path: Path, found: State, all_tensors: State) -> None:
    """Each library has its own way to scale float8 weights, and without the scale they are wrong."""
    used = set(map(id, found.values()))
    for name, tensor in all_tensors.items():
        if id(tensor) not in used and "scale" in name.rpartition(".")[2] and "scaler" not in name:
            raise BranchifyError(
                f"{path} holds float8 weights with scales of their own, such as {name}. "
                "Dequantize it with the library that made it, and save that."
            )


def _plain(path: Path, name: str, tensor: Tensor) -> Tensor:
    try:
        if tensor.is_quantized:
            return tensor.dequantize()
        tensor = tensor.float() if _is_float8(tensor) else tensor
        return tensor if tensor.layout == torch.strided else tensor.to_dense()
    except RuntimeError as error:
        raise BranchifyError(
            f"{path} holds {name} in a form that cannot be read ({summarise(error)}). Save it in float32."
        ) from error
