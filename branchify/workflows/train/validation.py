"""Score the held-out images, each process its share."""

import torch
from lightning.fabric import Fabric

from branchify.core.running import answer_to
from branchify.metrics.evaluation import Evaluation
from branchify.metrics.observation import observe
from branchify.nn.ensemble import Ensemble
from branchify.workflows.train.course import Course


def validate(fabric: Fabric, model: Ensemble, course: Course, layout: torch.memory_format) -> Evaluation:
    """Every process gets the whole evaluation. The model must be in eval mode."""
    dataset, processes = course.dataset, fabric.world_size
    if processes > 1:
        for buffer in model.buffers():
            torch.distributed.broadcast(buffer, 0)
    batch_size, _ = course.recipe.batches(len(course.train))
    batches = list(torch.arange(len(course.val)).split(max(batch_size // processes, 1)))
    # Not through DDP, nor Fabric's all_gather: both need every process to have the same number of images.
    own = []
    for pixels, labels in course.val.batches(batches[fabric.global_rank :: processes]):
        inputs = course.preprocessing.normalise(pixels.to(fabric.device)).contiguous(memory_format=layout)
        with fabric.autocast():
            own.append(observe(answer_to(model, inputs, course.task), labels, course.task))
    shares = [own] * processes
    if processes > 1:
        torch.distributed.all_gather_object(shares, own)
    parts = [shares[index % processes][index // processes] for index in range(len(batches))]
    names = tuple(sample.name for sample in dataset.splits[dataset.held_out])
    return Evaluation.of(dataset.held_out, dataset.classes, names, course.task, parts)
