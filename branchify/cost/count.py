"""Count a module's parameters, MACs and activations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from branchify._utils.checks import InputSize
from branchify._utils.dry_run import CallStack, RunFailed, dry_run
from branchify._utils.introspect import advice_on_input_size, format_size, taking_its_input_first
from branchify.cost.detectors import run_all_layers
from branchify.errors import BranchifyError
from branchify.nn.plan import Cost

aten = torch.ops.aten

_COUNTERS_MAY_DIFFER = 0.005


@dataclass(frozen=True)
class Count:
    """`entries` has each parameter by its path, then each operation, in order, by its module's."""

    total: Cost
    entries: tuple[tuple[str, Cost], ...]


def count(model: nn.Module, input_size: InputSize, role: str) -> Count:
    try:
        macs, torch_macs, operations = dry_run(taking_its_input_first(model), input_size, _count_operations)
    except RunFailed as failure:
        raise BranchifyError(
            f"The {role} does not run at input size {format_size(input_size)}: {failure}. "
            f"{advice_on_input_size(model)}"
        ) from failure.__cause__
    # ptflops leaves frozen parameters out, and they cost as much as any other.
    parameters = [(name, Cost(params=parameter.numel())) for name, parameter in model.named_parameters()]
    total = sum((cost for _, cost in parameters + operations), Cost())
    if not macs or not total.params:
        raise BranchifyError(
            f"The {role} counts as {total.params} parameters and {macs} MACs, which cannot be audited. "
            "Pass a floating-point model with conv or linear layers."
        )
    if abs(macs - torch_macs) > _COUNTERS_MAY_DIFFER * macs:
        raise BranchifyError(
            f"The counters disagree on the {role}: ptflops gives {macs:,} MACs and torch {torch_macs:,}. "
            "It uses an operation that only one of them knows; audit it without that operation."
        )
    return Count(Cost(total.params, macs, total.activations), (*parameters, *operations))


class _Harness(nn.Module):
    """Takes the place of the model in ptflops, which would print an exception and swallow it."""

    def __init__(self, run: Callable[[Tensor], object]) -> None:
        super().__init__()
        self.run = run
        self.error: Exception | None = None
        self.torch_counter = FlopCounterMode(display=False)

    def forward(self, image: Tensor) -> None:
        try:
            # Fused attention kernels are unknown to ptflops.
            with self.torch_counter, sdpa_kernel(SDPBackend.MATH):
                self.run(image)
        except Exception as error:
            self.error = error


def _formulas() -> dict[Any, Callable[[Any, Any], int]]:
    """ptflops' own, less the bias: adding one is not a multiply-accumulate, and torch does not count it."""
    from ptflops import aten_ops

    return {
        aten.convolution: lambda args, out: aten_ops.conv_flop((*args[:2], None, *args[3:]), out),
        aten.addmm: lambda args, out: aten_ops.matmul_flop(args[1:3], out),
        aten.baddbmm: lambda args, out: aten_ops.bmm_flop(args[1:3], out),
        aten.mm: aten_ops.matmul_flop,
        aten.bmm: aten_ops.bmm_flop,
    }


def _count_operations(model: nn.Module, image: Tensor) -> tuple[int | None, int, list[tuple[str, Cost]]]:
    from ptflops import get_model_complexity_info  # here, so that only the audit needs it

    stack, operations = CallStack(model), []

    def record(formula: Callable[[Any, Any], int], args: Any, outputs: Any) -> int:
        macs = formula(args, outputs)
        operations.append((stack.current, Cost(macs=macs, activations=outputs[0].numel())))
        return macs

    harness = _Harness(partial(run_all_layers, model))
    macs, _ = get_model_complexity_info(
        harness,
        tuple(image.shape[1:]),
        input_constructor=lambda _: image,
        custom_modules_hooks={
            operator: partial(record, formula) for operator, formula in _formulas().items()
        },
        backend="aten",
        as_strings=False,
        print_per_layer_stat=False,
    )
    if harness.error:
        raise harness.error
    return macs, harness.torch_counter.get_total_flops() // 2, operations
