"""Score the validation images, each process its share."""

from dataclasses import replace

import torch
from lightning.fabric import Fabric

from branchify.core.running import answers
from branchify.errors import BranchifyError
from branchify.metrics.evaluation import Evaluation
from branchify.metrics.observation import Observation, observe
from branchify.nn.ensemble import Ensemble
from branchify.workflows.train.setup.prepare import Setup


def validate(fabric: Fabric, model: Ensemble, setup: Setup, layout: torch.memory_format) -> Evaluation:
    """In full precision, as the saved model answers. Every process gets the whole evaluation."""
    processes, validation = fabric.world_size, setup.validation
    if processes > 1:
        for buffer in model.buffers():
            torch.distributed.broadcast(buffer, 0)
    batch_size, _ = setup.recipe.batches(len(setup.train))
    batches = list(torch.arange(len(setup.val)).split(max(batch_size // processes, 1)))
    inputs = (
        (setup.preprocessing.normalise(pixels.to(fabric.device)).contiguous(memory_format=layout), labels)
        for pixels, labels in setup.val.batches(batches[fabric.global_rank :: processes])
    )
    own: list[Observation] | BranchifyError
    try:
        answered = answers(model, inputs, setup.task) if fabric.global_rank < len(batches) else ()
        own = [observe(answer, batch.required_labels(), setup.task) for batch, answer in answered]
    except BranchifyError as error:
        own = error  # all processes must raise it, or the others would wait for this one
    # Not through DDP, nor Fabric's all_gather: both need every process to have the same number of images.
    gathered, shares = [own] * processes, []
    if processes > 1:
        torch.distributed.all_gather_object(gathered, own)
    for share in gathered:
        if isinstance(share, BranchifyError):
            raise share
        shares.append(share)
    parts = [shares[index % processes][index // processes] for index in range(len(batches))]
    names = [sample.name for sample in validation.samples]
    evaluation = Evaluation.of(validation.title, setup.dataset.classes, names, setup.task, parts)
    return replace(evaluation, left_out=validation.left_out)
