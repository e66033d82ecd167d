"""A module in eval mode as a graph of tensor operations with a free batch size."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from branchify.engines.constant_reads import WithConstantReads
from branchify.engines.interface import Repacked, Tensors, tensors_in
from branchify.errors import BranchifyError, summarise

_PROBED = (*range(4, 66), 129, 257)


def batch_of(inputs: Tensors, size: int) -> Tensors:
    """The inputs' rows, repeated or cut short."""
    return tuple(x[torch.arange(size) % len(x)].contiguous() for x in inputs)


def capture(module: nn.Module, inputs: Tensors, repack: Callable[[Any], Any] = tensors_in) -> ExportedProgram:
    """Each input's first axis is the batch. The program gives the output's tensors as a flat tuple."""
    repacked = Repacked(module, repack)
    try:
        try:
            return _exported(repacked, inputs)
        except Exception:
            informed = WithConstantReads(repacked, [batch_of(inputs, size) for size in (1, 2, 3)])
            if not informed.knows_any():
                raise
            return _exported(informed, inputs)
    except Exception as error:
        raise BranchifyError(
            f"torch.export cannot follow the model at every batch size ({summarise(error)}). "
            "Python code in its forward must not read a tensor's values, loop over the batch, "
            "or assign to its weights, as a max-norm constraint does in eval mode."
        ) from error


def _exported(module: nn.Module, inputs: Tensors) -> ExportedProgram:
    # From a batch of one, torch.export would conclude that every batch is.
    pair = batch_of(inputs, 2)
    shapes = (tuple({0: Dim.DYNAMIC} for _ in inputs),)
    with torch.no_grad(), quietly(), redirect_stderr(io.StringIO()):  # a failed trace prints its graph
        return torch.export.export(module, pair, dynamic_shapes=shapes)


def doubtful_batch(program: ExportedProgram) -> int | None:
    """The first batch size at which the trace's assumptions fail.

    The model may take another path there, or torch merely another kernel. Only running it can tell.
    """
    names = program.graph_signature.user_inputs
    inputs = [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    lengths = [node.meta["val"].shape[0].node for node in inputs]
    symbols, known = {length.expr for length in lengths}, lengths[0].shape_env
    assumptions = {each.expr for each in chain(known.guards, *known.deferred_runtime_asserts.values())}
    on_batch = [expression for expression in assumptions if expression.free_symbols <= symbols]
    for size in _PROBED:
        if not all(expression.subs(dict.fromkeys(symbols, size)) for expression in on_batch):
            return size
    return None


@contextmanager
def ordinary_modes(device: torch.device) -> Iterator[None]:
    """Whatever the caller's inference mode and autocast, and leaving their generator alone."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """torch's exporters warn about their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
