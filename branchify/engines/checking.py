"""Compare an optimized or exported module with the one that it was made from."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from branchify.core.answer import Decision
from branchify.core.outputs import map_outputs
from branchify.engines.capture import batch_of, doubtful_batch
from branchify.engines.interface import Structure, Tensors, tensors_in
from branchify.errors import BranchifyError, summarise

Runner = Callable[..., Sequence[Tensor]]  # from a module's inputs to the tensors in its output

# The largest error allowed, as a share of the largest output.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.1}
# A few times what rounding does to a layer's output, as a share of its typical size.
_ROUNDING = {torch.float64: 2e-15, torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
_SHAKES = 4  # draws of noise; each is run with both signs
_LEAST_SCALE, _NOVELTY_SCALE = 1e-12, 10.0
_ADVICE = "Its forward must not depend on the batch size. If you chose a dtype, try a wider one."


class Reference:
    """A module in eval mode, with its outputs for the example and for batches of other sizes."""

    def __init__(self, module: nn.Module, example: Tensors) -> None:
        require_batches(example)
        self.module, self._example = module, example
        self._cases: list[tuple[Tensors, Tensors]] = []
        output = self._add_case(example)
        self.structure, self._least_scales = Structure(output), _least_scales(output)
        is_blank = bool((example[0] == example[0].flatten()[0]).all())
        for size in dict.fromkeys((1, 3, len(example[0]) if is_blank else 1)):
            self._add_noisy_case(size)

    def cover(self, program: ExportedProgram) -> None:
        """Check also at the first batch size that the program was not traced for."""
        if size := doubtful_batch(program):
            self._add_noisy_case(size)

    def _add_noisy_case(self, size: int) -> None:
        """Noise keeps a blank example from hiding faults."""
        self._add_case(tuple(map(_with_noise, batch_of(self._example, size))))

    def _add_case(self, inputs: Tensors) -> object:
        try:
            output = self.run(inputs)
        except Exception as error:
            described = " and ".join(
                f"{x.dtype} inputs of shape {tuple(x.shape[1:])} on {x.device}" for x in inputs
            )
            raise BranchifyError(
                f"The model does not run on {described} ({summarise(error)}). Give inputs that it takes."
            ) from error
        if not all(tensor.isfinite().all() for tensor in tensors_in(output)):
            raise BranchifyError("The model's output must have no NaN or infinity. Check it on the example.")
        self._cases.append((inputs, tensors_in(output)))
        return output

    @torch.no_grad()
    def run(self, inputs: Tensors) -> Any:
        return self.module(*(x.clone() for x in inputs))

    def check(self, run: Runner, tolerance: float, what: str) -> float:
        """The largest error, as a share of the largest value in that output. Too much is a BranchifyError."""
        self._require_repeatable(tolerance)
        errors = [0.0]
        for inputs, outputs in self._cases:
            place = f"The {what}, at a batch of {len(inputs[0])},"
            try:
                pairs = list(zip(run(*inputs), outputs, strict=True))
            except Exception as error:
                raise BranchifyError(f"{place} does not run ({summarise(error)}). {_ADVICE}") from error
            for index, (found, expected) in enumerate(pairs):
                if found.shape != expected.shape:
                    raise BranchifyError(
                        f"{place} gives shape {tuple(found.shape)} for {tuple(expected.shape)}. {_ADVICE}"
                    )
                shaken = partial(self._shaken, inputs, index)
                if expected.is_floating_point():
                    errors.append(
                        _check_numbers(found, expected, shaken, tolerance, place, self._least_scales[index])
                    )
                else:
                    _check_decisions(found, expected, shaken, tolerance, place)
        return max(errors)

    def _require_repeatable(self, tolerance: float) -> None:
        """A model's own randomness would pass for rounding, and excuse any error."""
        inputs, outputs = self._cases[0]
        again = tensors_in(self.run(inputs))
        if any(a.is_floating_point() and _gap(a, b) > tolerance for a, b in zip(again, outputs, strict=True)):
            raise BranchifyError(
                "In eval mode the model gives other outputs on each call, so nothing can be checked against "
                "it. Turn off what is random, such as a dropout without training=self.training."
            )

    def _shaken(self, inputs: Tensors, index: int, strength: float) -> Tensor:
        """One output from several runs, with noise added to the inputs and to what each layer gives."""
        layers = [module for module in self.module.modules() if list(module.parameters(recurse=False))]
        place, results = inputs[0].device if inputs[0].is_cuda else "cpu", []
        for seed in range(_SHAKES):
            for amount in (strength, -strength):
                shake = partial(_shake, amount, torch.Generator(place).manual_seed(seed))
                hooks = [layer.register_forward_hook(partial(_shake_output, shake)) for layer in layers]
                try:
                    results.append(tensors_in(self.run(tuple(map(shake, inputs))))[index])
                finally:
                    for hook in hooks:
                        hook.remove()
        return torch.stack(results)


def require_batches(example: Tensors) -> None:
    for x in example:
        if not isinstance(x, Tensor) or not x.ndim or not x.numel():
            found = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise BranchifyError(f"The example must be a tensor whose first axis is the batch; got {found}.")


def _with_noise(x: Tensor) -> Tensor:
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0))
    return x + noise.to(x) if x.is_floating_point() else x


def _shake(amount: float, generator: torch.Generator, x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x
    typical = float(_exact(x).square().mean().sqrt())
    return x + (amount * typical * torch.randn(x.shape, generator=generator, device=generator.device)).to(x)


def _shake_output(
    shake: Callable[[Tensor], Tensor], layer: nn.Module, inputs: object, output: object
) -> object:
    return map_outputs(shake, output)


def _least_scales(output: object) -> list[float]:
    """For each tensor. A novelty is in standard deviations from a mean, and may lie at 0 by chance."""
    parts = pytree.tree_leaves(output, lambda part: isinstance(part, Decision))
    novelties = {id(part.novelty) for part in parts if isinstance(part, Decision)}
    return [_NOVELTY_SCALE if id(tensor) in novelties else _LEAST_SCALE for tensor in tensors_in(output)]


def _gap(found: Tensor, expected: Tensor, least_scale: float = _LEAST_SCALE) -> float:
    if not expected.numel():
        return 0
    found, expected = _exact(found), _exact(expected)
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=least_scale))


def _exact(x: Tensor) -> Tensor:
    return (x if x.is_cuda else x.cpu()).double()  # a Mac's GPU has no float64


def _check_numbers(
    found: Tensor,
    expected: Tensor,
    shaken: Callable[[float], Tensor],
    tolerance: float,
    place: str,
    least_scale: float,
) -> float:
    """An output that magnifies the model's own rounding may differ by as much as that moves it."""
    gap = _gap(found, expected, least_scale)
    if gap <= tolerance or gap <= _gap(shaken(_ROUNDING[expected.dtype]), expected, least_scale):
        return gap
    raise BranchifyError(
        f"{place} differs from the model by {gap:.2g} of its largest output, above {tolerance:g}. {_ADVICE}"
    )


def _check_decisions(
    found: Tensor, expected: Tensor, shaken: Callable[[float], Tensor], tolerance: float, place: str
) -> None:
    """A label or flag may differ only at its threshold, where noise within the tolerance changes it too."""
    differs = found != expected
    if not differs.any():
        return
    is_settled = (shaken(tolerance) == expected).all(0)
    if wrong := int((differs & is_settled).sum()):
        raise BranchifyError(
            f"{place} differs from the model in {wrong:,} of {expected.numel():,} values of a "
            f"{expected.dtype} output. {_ADVICE}"
        )
