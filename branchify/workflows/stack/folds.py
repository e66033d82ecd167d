"""Score members that learned different images, each on those that it has not seen."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from branchify._utils.text import Table
from branchify.core.running import answers
from branchify.metrics.evaluation import Evaluation
from branchify.metrics.observation import observe
from branchify.metrics.wording import TITLES, number
from branchify.stacking.comparison import Scores
from branchify.workflows.held_out import open_labelled, unseen_by
from branchify.workflows.image_model import ImageModel
from branchify.workflows.preprocessing import StatedPreprocessing
from branchify.workflows.stack.labelled_images import Data
from branchify.workflows.stack.members import Members


@dataclass(frozen=True)
class OutOfFold:
    members: dict[Path, Evaluation]
    pooled: Evaluation

    def to_dict(self) -> dict[str, Any]:
        return _row(self.pooled) | {"members": {str(file): _row(own) for file, own in self.members.items()}}

    def __str__(self) -> str:
        rows = {str(file): _row(own) for file, own in self.members.items()} | {"together": _row(self.pooled)}
        header = ["Out of fold", *(TITLES.get(name, "Images") for name in rows["together"])]
        cells = [[name, *map(number, row.values())] for name, row in rows.items()]
        return str(Table(header, cells, "Each member alone, on the images that it has not seen."))


def out_of_fold(members: Members, data: dict[Path, Data | None], batch_size: int) -> OutOfFold | None:
    """None unless the members record different images. Test images are kept for the candidates."""
    if len({info.learned_from for info in members.infos} - {None}) < 2:
        return None
    evaluations, everything, datasets = {}, [], {}
    for file, info in zip(members.files, members.infos, strict=True):
        if info.learned_from is None or (own := data[file]) is None:
            continue
        model = ImageModel.of(members.load(file), str(file), StatedPreprocessing(), None, "multiclass")
        if own.location not in datasets:
            datasets[own.location] = open_labelled(own.location, own.labels, model)
        dataset = datasets[own.location]
        model = model.for_labels_of(dataset)
        samples = [s for name in dataset.splits if name != "test" for s in unseen_by([info], dataset, name)]
        if samples:
            answered = answers(model.network, model.batches(samples, model.names, batch_size), model.task)
            parts = [
                observe(answer._replace(members=None), batch.required_labels(), model.task)
                for batch, answer in answered
            ]
            evaluations[file] = Evaluation.of("val", model.names, (), model.task, parts)
            everything += parts
    if not evaluations:
        return None
    return OutOfFold(evaluations, Evaluation.of("val", model.names, (), model.task, everything))


def _row(evaluation: Evaluation) -> dict[str, float]:
    return {"images": len(evaluation.labels)} | Scores.of(evaluation).measured()
