"""Compare a rewritten or exported model with the one that it was made from."""

from collections.abc import Callable

import torch
from torch import Tensor

from branchify.errors import BranchifyError, summarise
from branchify.inference.capture import Outputs, batch_of


@torch.no_grad()
def expected_outputs(model: Outputs, example: Tensor) -> list[tuple[Tensor, tuple[Tensor, ...]]]:
    """For the example, one image and three. Noise on the three keeps a blank example from hiding faults."""
    if not isinstance(example, Tensor) or example.ndim != 4 or not example.numel():
        found = f"shape {tuple(example.shape)}" if isinstance(example, Tensor) else type(example).__name__
        raise BranchifyError(
            f"The example must be a batch of images, (batch, channels, height, width); got {found}."
        )
    three = batch_of(example, 3)
    if three.is_floating_point():
        three += torch.rand(three.shape, generator=torch.Generator().manual_seed(0)).to(three)
    batches = {len(batch): batch for batch in (example[:1], example, three)}.values()
    try:
        results = [model(batch.clone()) for batch in batches]
    except Exception as error:
        raise BranchifyError(
            f"The model does not run on {example.dtype} images of shape {tuple(example.shape[1:])} on "
            f"{example.device} ({summarise(error)}). Give images that it takes."
        ) from error
    outputs = [result if model.members else (result,) for result in results]
    if not all(
        isinstance(tensor, Tensor) and tensor.isfinite().all() for output in outputs for tensor in output
    ):
        raise BranchifyError(
            "The model must return one tensor, with no NaN or infinity. Check it on the example."
        )
    return list(zip(batches, outputs, strict=True))


def require_close(run: Callable[[], Tensor], expected: Tensor, tolerance: float, what: str) -> float:
    """The largest error as a share of the largest output."""
    advice = "Use the model as it is, or if you chose a dtype, a wider one."
    try:
        found = run()
    except Exception as error:
        raise BranchifyError(f"The {what} does not run ({summarise(error)}). {advice}") from error
    if found.shape != expected.shape:
        raise BranchifyError(
            f"The {what} gives shape {tuple(found.shape)} for {tuple(expected.shape)}. {advice}"
        )
    gap = float(
        (found.double() - expected.double()).abs().max() / expected.double().abs().max().clamp(min=1e-12)
    )
    if not gap <= tolerance:
        raise BranchifyError(
            f"The {what} differs from the model by {gap:.2g} of its largest output, above {tolerance:g}. "
            f"{advice}"
        )
    return gap
