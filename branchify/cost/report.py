"""The result of an audit."""

from dataclasses import asdict
from typing import Any

from rich.console import RenderableType

from branchify._utils.pickling import stored
from branchify.cost import render
from branchify.cost.figures import CostPair, Figures, Row

Comparison = CostPair  # its name in the first release's pickles
__all__ = ["Comparison", "CostPair", "Report", "Row"]  # released pickles name them by this module


@stored
class Report(Figures):
    """Two models' costs for one input, and the ways to show them."""

    def to_dict(self) -> dict[str, Any]:
        """What `branchify audit --json` prints."""
        totals = {"params": self.params, "macs": self.macs, "activation_bytes": self.activation_bytes}
        return {
            "ok": self.ok,
            **{name: asdict(pair) | {"ratio": pair.ratio} for name, pair in totals.items()},
            "tolerance": self.tolerance,
            "input_size": list(self.input_size),
            "split": self.plan and self.plan.split,
            "groups": self.plan and list(self.plan.groups),
            "init": self.plan and self.plan.init,
            "branched_share": self.plan and self.plan.branched_share,
            "fit": self.plan and self.plan.fit and asdict(self.plan.fit),
            "stages": [
                {
                    "stage": row.stage,
                    "part": row.part,
                    "widths": sorted({layer.outputs for layer in row.layers}),
                    "groups": sorted({layer.groups for layer in row.layers}),
                    "params": row.cost.params,
                    "macs": row.cost.macs,
                    "activation_bytes": row.cost.activations * self.bytes_per_value,
                }
                for row in self.rows
            ],
            "deviations": [asdict(deviation) for deviation in self.plan.deviations] if self.plan else [],
        }

    def to_markdown(self) -> str:
        return render.sheet(self).markdown()

    def __rich__(self) -> RenderableType:
        return render.sheet(self).__rich__()

    def __str__(self) -> str:
        return str(render.sheet(self))

    def __repr__(self) -> str:
        return f"Report(ok={self.ok}, params_ratio={self.params_ratio:.4f}, macs_ratio={self.macs_ratio:.4f})"
