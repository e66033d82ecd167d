"""Compare a rewritten or exported model with the one that it was made from."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from branchify._utils.introspect import private_copy
from branchify.errors import BranchifyError, summarise
from branchify.inference.capture import TupleOutputs, batch_of

Checks = list[tuple[Tensor, tuple[Tensor, ...]]]


@torch.no_grad()
def expected_outputs(model: TupleOutputs, example: Tensor, noisy_sizes: Sequence[int] = (3,)) -> Checks:
    """For the example, one image and batches with noise, which keeps a blank example from hiding faults."""
    if not isinstance(example, Tensor) or example.ndim != 4 or not example.numel():
        found = f"shape {tuple(example.shape)}" if isinstance(example, Tensor) else type(example).__name__
        raise BranchifyError(
            f"The example must be a batch of images, (batch, channels, height, width); got {found}."
        )
    noisy = (_with_noise(batch_of(example, size)) for size in noisy_sizes)
    batches = {len(batch): batch for batch in (example[:1], example, *noisy)}.values()
    try:
        results = [model(batch.clone()) for batch in batches]
    except Exception as error:
        raise BranchifyError(
            f"The model does not run on {example.dtype} images of shape {tuple(example.shape[1:])} on "
            f"{example.device} ({summarise(error)}). Give images that it takes."
        ) from error
    outputs = [result if model.members else (result,) for result in results]
    if not all(isinstance(tensor, Tensor) for output in outputs for tensor in output):
        raise BranchifyError("The model must return one tensor. Wrap it in a module that picks one.")
    if not all(tensor.isfinite().all() for output in outputs for tensor in output):
        raise BranchifyError("The model's output must have no NaN or infinity. Check it on the example.")
    return list(zip(batches, outputs, strict=True))


def _with_noise(images: Tensor) -> Tensor:
    noise = torch.rand(images.shape, generator=torch.Generator().manual_seed(0))
    return images + noise.to(images) if images.is_floating_point() else images


@torch.no_grad()
def rounding_error(model: TupleOutputs, checks: Checks) -> float:
    """How far the model is from its own copy in float64, or 0 if that does not run."""
    try:
        exact = private_copy(model).double()
        results = [
            exact(x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)) for x, _ in checks
        ]
    except (RuntimeError, TypeError):
        return 0
    logits = (result[0] if model.members else result for result in results)
    return max(_gap(found[0], expected) for (_, found), expected in zip(checks, logits, strict=True))


def _gap(found: Tensor, expected: Tensor) -> float:
    largest = expected.double().abs().max().clamp(min=1e-12)
    return float((found.double() - expected.double()).abs().max() / largest)


def require_close(run: Callable[[], Tensor], expected: Tensor, tolerance: float, what: str) -> float:
    """The largest error as a share of the largest output."""
    advice = "Its forward must not depend on the batch size. If you chose a dtype, try a wider one."
    try:
        found = run()
    except Exception as error:
        raise BranchifyError(f"The {what} does not run ({summarise(error)}). {advice}") from error
    if found.shape != expected.shape:
        raise BranchifyError(
            f"The {what} gives shape {tuple(found.shape)} for {tuple(expected.shape)}. {advice}"
        )
    gap = _gap(found, expected)
    if not gap <= tolerance:
        raise BranchifyError(
            f"The {what} differs from the model by {gap:.2g} of its largest output, above {tolerance:g}. "
            f"{advice}"
        )
    return gap
