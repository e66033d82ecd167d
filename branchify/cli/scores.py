"""Evaluations side by side, as text."""

from collections.abc import Mapping

from branchify.evaluation.scoring import Evaluation

_LABELS = {
    "accuracy": "Accuracy",
    "nll": "NLL",
    "ece": "ECE",
    "brier": "Brier score",
    "disagreement": "Disagreement",
    "cosine_similarity": "Cosine similarity",
}


def print_scores(evaluations: Mapping[str, Evaluation]) -> None:
    columns = [evaluation.to_dict() for evaluation in evaluations.values()]
    first = columns[0]
    print(
        f"{first['images']:,} images ({first['split']})".ljust(24), *(f"{title:>9}" for title in evaluations)
    )
    for key in (key for key in _LABELS if key in first):
        print(f"{_LABELS[key]:24}", *(f"{column[key]:9.4f}" for column in columns if key in column))
    if len(first["member_accuracy"]) > 1:
        for index, accuracy in enumerate(first["member_accuracy"]):
            print(f"Accuracy of member {index}".ljust(24), f"{accuracy:9.4f}")
