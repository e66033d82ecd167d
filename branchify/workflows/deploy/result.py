"""What `deploy` gives."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from branchify.report.deployment import summary_of
from branchify.workflows.deploy.choice import Candidate


@dataclass(frozen=True)
class Deployment:
    """`print` shows the summary, and `to_dict` gives what `branchify deploy --json` prints."""

    out: Path
    report: Path
    chosen: Candidate
    reason: str
    candidates: list[Candidate]  # the first is the user's own model
    skipped: dict[str, str]  # why each of the others does not apply
    images: dict[str, int]  # how many chose, calibrated and reported, and how many were left out
    follows: str | None  # without labels, the model whose answers stand in for them
    preprocessing: str
    timing: dict[str, Any]  # the engine, its threads, and the batch size
    calibration: dict[str, Any] | None  # what the file promises, if it is a classifier
    # The written file and the first model, on the images that report: scores, time, size and decisions.
    served: dict[str, Any]
    first_model: dict[str, Any]
    verdict: str | None  # on the difference between the two, with labels

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"out": str(self.out), "report": str(self.report)}

    def __str__(self) -> str:
        return summary_of(self.to_dict())
