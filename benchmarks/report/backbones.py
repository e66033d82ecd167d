"""What other libraries' models keep."""

from benchmarks import backbones, record
from benchmarks.report.pages import measured_on, table


def kept() -> str:
    rows = record.read(backbones.RESULTS)
    lines = [
        [
            f"`{row['model']}`",
            f"{row['metric']} on {row['scored']:,}",
            f"{row['inputs']:,}",
            f"`{row['split']}`",
        ]
        + [f"{row[key]:.0%}" for key in ("branched_share", "explained_variance")]
        + [f"{100 * row[key]:.1f}" for key in ("source", "fitted", "inherited")]
        for row in rows
    ]
    header = ["Model", "Score, images", "Images to fit", "Split", "Branched", "Variance explained"]
    notes = f"Measured with {measured_on(rows)}."
    return f"{table([*header, 'Source', 'Fitted', 'Inherited, not fitted'], lines)}\n\n{notes}"
