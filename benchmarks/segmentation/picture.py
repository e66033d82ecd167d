"""Draw two test tiles with the branched network's mask and uncertainty: a typical one, and its worst."""

from pathlib import Path

import typer
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from benchmarks import record
from benchmarks.segmentation import tiles
from benchmarks.segmentation.__main__ import RESULTS, tile_dice
from benchmarks.segmentation.runs import Run
from branchify import metrics

PICTURE = Path(__file__).parents[2] / "docs" / "segmentation.png"
TISSUES = {"cmap": ListedColormap(["#000000", "#0072b2", "#f0e442"]), "vmin": 0, "vmax": 2}


def main(work: Path, file: Path = PICTURE) -> None:
    """WORK holds the benchmark's runs."""
    chosen = record.find(record.read(RESULTS), {"split": "test", "arm": "branched"})
    members, (scans, masks) = Run(work, "branched", chosen["lr"]).logits("test"), tiles.load("test")
    predicted, doubt = members.mean(0).argmax(1), metrics.uncertainty_map(members.softmax(2))
    dice = tile_dice(predicted, masks)
    columns = {
        "Scan": (scans[:, 0], {"cmap": "gray"}),
        "True mask": (masks, TISSUES),
        "Predicted mask": (predicted, TISSUES),
        "Wrong pixels": (predicted != masks, {"cmap": "gray"}),
        "Uncertainty": (doubt, {"cmap": "magma", "vmin": 0, "vmax": 1.1}),
    }
    shown = {"Median tile": dice.argsort()[len(dice) // 2], "Worst tile": dice.argmin()}

    figure = Figure(figsize=(9.6, 4), layout="constrained")
    grid = figure.subplots(len(shown), len(columns), subplot_kw={"xticks": [], "yticks": []})
    for row, (name, tile) in zip(grid, shown.items(), strict=True):
        row[0].set_ylabel(f"{name}, Dice {dice[tile]:.2f}")
        for axes, (values, style) in zip(row, columns.values(), strict=True):
            image = axes.imshow(values[tile], **style)
    for axes, title in zip(grid[0], columns, strict=True):
        axes.set_title(title)
    figure.colorbar(image, ax=grid, label="Entropy, nats", shrink=0.8, pad=0.01)
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    typer.run(main)
