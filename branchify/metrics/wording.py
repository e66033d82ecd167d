"""What each score is called, and how it is written."""

TITLES = {
    "accuracy": "Accuracy",
    "agreement": "Agreement",
    "balanced_accuracy": "Balanced accuracy",
    "mean_average_precision": "Mean average precision",
    "macro_f1": "Macro F1",
    "tag_accuracy": "Accuracy per tag",
    "rmse": "RMSE",
    "mae": "MAE",
    "mse": "MSE",
    "r2": "R2",
    "dice": "Dice",
    "foreground_dice": "Foreground Dice",
    "iou": "IoU",
    "image_dice": "Dice per image",
    "pixel_accuracy": "Pixel accuracy",
    "nll": "NLL",
    "image_nll": "NLL per image",
    "calibrated_nll": "Calibrated NLL",
    "ece": "ECE",
    "brier": "Brier score",
    "calibrated_brier": "Calibrated Brier score",
    "disagreement": "Disagreement",
    "cosine_similarity": "Cosine similarity",
    "pairwise_dice": "Dice between members",
    "spread": "Spread of members",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "average_precision": "Average precision",
    "support": "Support",
    "image": "Image",
    "label": "Label",
    "prediction": "Prediction",
    "confidence": "Confidence",
    "accept": "Accepted",
}
# Scores from 0 to 1, whose differences are given in points.
SHARES = ("accuracy", "tag_accuracy", "image_dice")


def in_a_sentence(score: str) -> str:
    title = TITLES[score]
    return title if title[:3].isupper() or title.startswith("Dice") else title[0].lower() + title[1:]


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4f}" if not value or 1e-3 <= abs(value) < 1e3 else f"{value:.4g}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def signed(score: str, value: float) -> str:
    return f"{100 * value:+.1f}" if score in SHARES else f"{value:+.3g}"
